"""Takes the statistics of tensors as they pass, by the cheapest route that is safe for each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import inf
from threading import RLock

import numpy as np
import torch
from torch import Tensor

from pytest_modelhealth.adapters import kernel
from pytest_modelhealth.adapters.tensors.unpacking import (
    PLAIN,
    change,
    flat_reals,
    has_values,
    in_memory_order,
    is_sparse,
    local,
    pieces,
    unpack,
)
from pytest_modelhealth.dump.statistics import (
    ABS_SUM,
    COUNT,
    LEAST_SPREAD,
    MAX,
    MIN,
    SPREAD,
    SQUARE_SUM,
    SUM,
    WIDTH,
    ZEROS,
    Rows,
    empty_rows,
    needs_spread,
    pool,
)

# The reductions end in two columns of their own. Their values were divided by the scale, and their
# sum and square sum are those of the deviations from the centre.
_CENTRE, _SCALE = SPREAD, WIDTH
_SMALLEST_SAFE = 1e-11  # the deviations of smaller values lose their squares in float32
NOTHING = -1  # the index of a tensor that has no values to measure

_EMPTY_ROW = empty_rows(1)
_KERNEL_PIECE = 1 << 17
_EXPORT = getattr(Tensor, "__dlpack_c_exchange_api__", torch._C._to_dlpack)


def reduce_anywhere(matrix: Tensor) -> Tensor:
    """One row of statistics for each row of values, without ever waiting for the device.

    Scaling by a power of two is exact and keeps float32 sums in range, so no float64 is needed.
    """
    low = matrix.nan_to_num(inf, inf, inf).amin(1)
    high = matrix.nan_to_num(-inf, -inf, -inf).amax(1)
    largest = torch.maximum(-low, high).clamp_min(4 * torch.finfo(matrix.dtype).tiny)
    scale = largest.log2_().floor_().sub_(1).exp2_()
    masks = torch.stack([matrix.isnan(), matrix == inf, matrix == -inf, matrix == 0])
    counts = masks.sum(2, dtype=matrix.dtype)
    scaled = matrix.nan_to_num(0, 0, 0).div_(scale[:, None])
    abs_sum, centre = scaled.abs().sum(1), scaled.mean(1)
    sums = scaled.sub_(centre[:, None]).sum(1), abs_sum, scaled.mul_(scaled).sum(1)
    size = torch.full_like(low, matrix.shape[1])
    return torch.stack([size, *counts, low, high, *sums, centre, scale], 1)


def reduce_on_host(matrix: Tensor) -> Tensor:
    """The same rows in fewer passes, by assuming ordinary values and checking afterwards."""
    scratch = matrix * matrix
    total, square_sum = matrix.sum(1), scratch.sum(1)
    abs_sum = torch.abs(matrix, out=scratch).sum(1)
    size = matrix.shape[1]
    found = list(zip(total.tolist(), abs_sum.tolist(), square_sum.tolist(), strict=True))
    if not all(sq < inf and (ab == 0 or ab > size * _SMALLEST_SAFE) for _, ab, sq in found):
        return reduce_anywhere(matrix)
    centre = none = torch.zeros_like(abs_sum)
    counts = none + size, none, none, none, size - scratch.sign_().sum(1)
    if any(one * (one / size) > (1 - LEAST_SPREAD) * squares for one, _, squares in found):
        centre = total / size
        total = torch.sub(matrix, centre[:, None], out=scratch).sum(1)
        square_sum = scratch.mul_(scratch).sum(1)
    # aminmax is fast only over a whole tensor.
    whole = len(matrix) == 1
    extremes = matrix[0].aminmax(keepdim=True) if whole else (matrix.amin(1), matrix.amax(1))
    return torch.stack([*counts, *extremes, total, abs_sum, square_sum, centre, none + 1], 1)


def _as_rows(table: Rows) -> Rows:
    """Undo the centring and the scaling, in float64."""
    count, total, squares, centre, scale = table[:, [COUNT, SUM, SQUARE_SUM, _CENTRE, _SCALE]].T
    rows = table[:, :WIDTH]
    with np.errstate(over="ignore"):
        rows[:, SUM] = (total + count * centre) * scale
        rows[:, ABS_SUM] *= scale
        rows[:, SQUARE_SUM] = (squares + centre * (2 * total + count * centre)) * scale * scale
        spread = (squares - total * (total / count)) * scale * scale
    rows[:, SPREAD] = np.where(needs_spread(rows), spread, 0)
    return rows


class Reducer:
    """Measures vectors on one device, and keeps the results there until `read`.

    A torch call costs more than the arithmetic of a small vector, so small ones are copied
    aside and reduced together.
    """

    def __init__(self, reduce: Callable[[Tensor], Tensor], limit: int) -> None:
        self.limit = limit  # the most values to reduce at once
        self._reduce = reduce
        self._waiting: dict[tuple[int, torch.dtype], list[tuple[int, Tensor]]] = defaultdict(list)
        self._waiting_values = 0
        self._owners: list[int] = []
        self._results: list[Tensor] = []

    def add(self, owner: int, vector: Tensor) -> None:
        size = vector.numel()
        if size > self.limit // 8:
            self._owners.append(owner)
            self._results.append(self._reduce(vector[None]))
            return
        self._waiting[size, vector.dtype].append((owner, vector.clone()))
        self._waiting_values += size
        if self._waiting_values >= self.limit:
            self._reduce_waiting()

    def read(self) -> tuple[list[int], Rows]:
        """Each vector's owner and row, fetched in one transfer."""
        self._reduce_waiting()
        table = np.from_dlpack(torch.cat(self._results).cpu()).astype(np.float64)
        return self._owners, _as_rows(table)

    def _reduce_waiting(self) -> None:
        for group in self._waiting.values():
            owners, vectors = zip(*group, strict=True)
            self._owners.extend(owners)
            self._results.append(self._reduce(torch.stack(vectors)))
        self._waiting.clear()
        self._waiting_values = 0


def host_reducer() -> Reducer:
    return Reducer(reduce_on_host, 1 << 17)  # the temporaries stay in the cache


def device_reducer() -> Reducer:
    return Reducer(reduce_anywhere, 1 << 22)  # float32 counts exactly up to 2**24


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
        self._reducers: dict[torch.device, Reducer] = {}
        self.add = self._kernel_or("MEASURE", partial(self._guarded, self._add_any))
        self.add_copy = self._kernel_or("COPY", partial(self._guarded, self._copy_any))
        self.add_difference = self._kernel_or(
            "SUBTRACT", partial(self._guarded, self._subtract_any)
        )
        self._subtract_part = self._kernel_or("SUBTRACT", lambda *_: NOTHING)
        self._add_piece = self._kernel_or("MEASURE", lambda _: NOTHING, self._piece_rows)

    def add_row(self, row: Rows) -> int:
        """Take over a row from an earlier read."""
        self._rows += row.tobytes()
        return len(self._rows) // row.nbytes - 1

    def read(self) -> Rows:
        """The rows added since the last read."""
        with self._lock, torch._C._DisableFuncTorch():
            rows = _drained(self._rows)
            found = [(self._piece_owners, _drained(self._piece_rows))]
            found += [reducer.read() for reducer in self._reducers.values()]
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

    def _guarded(self, method: Callable[..., int], *tensors: Tensor) -> int:
        shards = [local(tensor) for tensor in tensors]
        if not all(map(has_values, shards)):
            return NOTHING
        # Inside torch.func.grad, any operation would otherwise return a wrapped tensor.
        with self._lock, torch._C._DisableFuncTorch():
            return method(*shards)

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
            is_for_kernel = self._kernel and parts[0].is_cpu
            limit = _KERNEL_PIECE if is_for_kernel else self._reducer(parts[0]).limit
            yield from pieces(limit, *in_memory_order(*parts))

    def _add_pieces(self, found: Iterable[Tensor]) -> int:
        index = self.add_row(_EMPTY_ROW)
        for vector in map(flat_reals, found):
            if self._add_piece(vector) == NOTHING:
                self._reducer(vector).add(index, vector)
            else:
                self._piece_owners.append(index)
        return index

    def _reducer(self, tensor: Tensor) -> Reducer:
        device = tensor.device
        if device not in self._reducers:
            self._reducers[device] = host_reducer() if self._on_host(tensor) else device_reducer()
        return self._reducers[device]

    def _on_host(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and not self._as_device


def _drained(rows: bytearray) -> Rows:
    table = np.frombuffer(rows.copy()).reshape(-1, WIDTH)
    rows.clear()
    return table
