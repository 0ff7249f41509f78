"""Takes the statistics of tensors as they pass, by the cheapest route that is safe for each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import RLock
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pytest_modelhealth.adapters import kernel, private
from pytest_modelhealth.adapters.devices import current_stream, on_stream
from pytest_modelhealth.adapters.tensors.fused import checked_reducer
from pytest_modelhealth.adapters.tensors.reductions import (
    DEVICE_PIECE,
    HOST_PIECE,
    Mode,
    Reading,
    device_reducer,
    host_reducer,
)
from pytest_modelhealth.adapters.tensors.unpacking import (
    PLAIN,
    change,
    dense_floats,
    flat_reals,
    has_values,
    in_memory_order,
    is_sparse,
    local,
    pieces,
    unpack,
)
from pytest_modelhealth.dump.statistics import COUNT, MAX, MIN, WIDTH, ZEROS, Rows, empty_rows, pool

NOTHING = -1  # the index of a tensor that has no values to measure

_EMPTY_ROW = empty_rows(1)
_EXPORT = getattr(Tensor, "__dlpack_c_exchange_api__", private.to_dlpack)


class Meter:
    """Collects one row of statistics a tensor, laid out as in `dump.statistics`.

    Values are read during the call, so the tensor may be overwritten afterwards. Each `add`
    function returns the row's index in the next `read()`, or NOTHING:

    - `add(tensor)`.
    - `add_copy(tensor, into)` also copies it to `into`, which is `torch.empty_like(local(tensor))`.
    - `add_difference(tensor, before)`, which is exactly zero where nothing changed.

    `as_device` treats CPU tensors like those of an accelerator: nothing is fetched before `read`.
    """

    def __init__(self, *, as_device: bool = False) -> None:
        self._as_device = as_device
        self._kernel = None if as_device else kernel.load()
        self._lock = RLock()  # backward passes run one thread a device
        self._rows = bytearray()
        # A tensor measured in pieces gets an empty row above, and `read` pools the pieces into it.
        self._piece_rows = bytearray()
        self._piece_owners: list[int] = []
        self._reducers: dict[tuple[Any, torch.device, Any], Any] = {}  # by class, device and stream
        self._may_fuse = not kernel.is_switched_off()
        self._postponed: dict[tuple[Any, Mode], list[Reading]] | None = None
        self.add = self._kernel_or("MEASURE", partial(self._guarded, "measure", self._add_any))
        self.add_copy = self._kernel_or("COPY", partial(self._guarded, "copy", self._copy_any))
        self.add_difference = self._kernel_or(
            "SUBTRACT", partial(self._guarded, "subtract", self._subtract_any)
        )
        self._subtract_part = self._kernel_or("SUBTRACT", lambda *_: NOTHING)
        self._add_piece = self._kernel_or("MEASURE", lambda _: NOTHING, self._piece_rows)

    def add_row(self, row: Rows) -> int:
        """Take over a row from an earlier read."""
        self._rows += row.tobytes()
        return len(self._rows) // row.nbytes - 1

    @contextmanager
    def together(self) -> Iterator[None]:
        """An accelerator's tensors are read as this block ends, many in one launch."""
        with self._lock:
            postponed = self._postponed = defaultdict(list)
            try:
                yield
            finally:
                self._postponed = None
                for (reducer, mode), readings in postponed.items():
                    reducer.add_together(mode, readings)

    def read(self) -> Rows:
        """The rows added since the last read."""
        with self._lock, private.DisableFuncTorch():
            rows = _drained(self._rows)
            found = [(self._piece_owners, _drained(self._piece_rows))]
            for (_, _, stream), reducer in self._reducers.items():
                with on_stream(stream):
                    found.append(reducer.read())
            self._piece_owners, self._reducers = [], {}
        owners = [owner for some, _ in found for owner in some]
        if not owners:
            return rows
        groups = np.concatenate([np.arange(len(rows)), owners])
        return pool(np.concatenate([rows, *(table for _, table in found)]), groups, len(rows))

    def _kernel_or(
        self, mode: str, otherwise: Callable[..., int], rows: bytearray | None = None
    ) -> Callable[..., int]:
        """The kernel itself is called, since a Python frame costs as much as a small tensor."""
        if self._kernel is None:
            return otherwise
        rows = self._rows if rows is None else rows
        return self._kernel.bind(getattr(self._kernel, mode), rows, PLAIN, _EXPORT, otherwise)

    def _guarded(self, mode: Mode, method: Callable[..., int], *tensors: Tensor) -> int:
        shards = [local(tensor) for tensor in tensors]
        if not all(map(has_values, shards)):
            return NOTHING
        # Inside torch.func.grad, any operation would otherwise return a wrapped tensor.
        with self._lock, private.DisableFuncTorch():
            dense = None if self._on_host(shards[0]) else dense_floats(*shards)
            if dense and (index := self._add_whole(mode, dense)) != NOTHING:
                return index
            return method(*shards)

    def _add_whole(self, mode: Mode, tensors: tuple[Tensor, ...], index: int = NOTHING) -> int:
        """Have the accelerator read dense floats as they lie, if that saves it any launches."""
        first = tensors[0]
        fused = checked_reducer(first.device, first.dtype, mode) if self._may_fuse else None
        if not fused and self._postponed is None:
            return NOTHING
        reducer = self._reducer(first, fused)
        reading = Reading(self.add_row(_EMPTY_ROW) if index == NOTHING else index, tensors)
        if self._postponed is None:
            reducer.add_together(mode, [reading])
        else:
            self._postponed[reducer, mode].append(reading)
        return reading.owner

    def _add_any(self, tensor: Tensor) -> int:
        parts, implicit_zeros = unpack(tensor)
        if not parts:
            return NOTHING
        index = self._add_pieces(piece for part in parts for (piece,) in self._cut(part))
        if implicit_zeros:
            row = empty_rows(1)
            row[0, [COUNT, ZEROS, MIN, MAX]] = implicit_zeros, implicit_zeros, 0, 0
            self._piece_rows += row.tobytes()
            self._piece_owners.append(index)
        return index

    def _copy_any(self, tensor: Tensor, into: Tensor) -> int:
        with torch.no_grad():
            into.copy_(tensor)
        return self._add_any(tensor)

    def _subtract_any(self, tensor: Tensor, before: Tensor) -> int:
        if is_sparse(tensor):
            return self._add_any(tensor.detach().to_sparse_coo() - before.to_sparse_coo())
        now, then = unpack(tensor).parts, unpack(before).parts
        if not now or [part.shape for part in now] != [part.shape for part in then]:
            return NOTHING
        pairs = list(zip(now, then, strict=True))
        if len(pairs) == 1 and (index := self._subtract_part(*pairs[0])) != NOTHING:
            return index
        cut = (piece for pair in pairs for piece in self._cut(*pair))
        return self._add_pieces(change(*piece, on_host=self._on_host(tensor)) for piece in cut)

    def _cut(self, *parts: Tensor) -> Iterator[tuple[Tensor, ...]]:
        if parts[0].numel():
            limit = HOST_PIECE if self._on_host(parts[0]) else DEVICE_PIECE
            yield from pieces(limit, *in_memory_order(*parts))

    def _add_pieces(self, found: Iterable[Tensor]) -> int:
        index = self.add_row(_EMPTY_ROW)
        for vector in map(flat_reals, found):
            if self._add_piece(vector) != NOTHING:
                self._piece_owners.append(index)
            elif self._on_host(vector) or self._add_whole("measure", (vector,), index) == NOTHING:
                self._reducer(vector).add(index, vector)
        return index

    def _reducer(self, tensor: Tensor, fused: Any = None) -> Any:
        """Each stream has its own, so that nothing is read before it has been computed."""
        key = fused, (device := tensor.device), current_stream(device)
        if key not in self._reducers:
            make = host_reducer if self._on_host(tensor) else device_reducer
            self._reducers[key] = fused(device) if fused else make()
        return self._reducers[key]

    def _on_host(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and not self._as_device


def _drained(rows: bytearray) -> Rows:
    table = np.frombuffer(rows.copy()).reshape(-1, WIDTH)
    rows.clear()
    return table
