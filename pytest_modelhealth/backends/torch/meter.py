"""Takes the statistics of tensors as they pass, by the cheapest route that is safe for each."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from threading import RLock

import numpy as np
import torch
from torch import Tensor
from torch._C import _is_tracing

from pytest_modelhealth.backends import kernel
from pytest_modelhealth.backends.torch.reductions import Reducer, device_reducer, host_reducer
from pytest_modelhealth.backends.torch.unpacking import (
    change,
    flat_reals,
    has_values,
    in_memory_order,
    is_sparse,
    local,
    pieces,
    unpack,
)
from pytest_modelhealth.dump.statistics import COUNT, MAX, MIN, WIDTH, ZEROS, Rows, empty_rows, pool

__all__ = ["NOTHING", "Meter", "Pairs", "local"]

NOTHING = -1  # the index of a tensor that has no values to measure

_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_EMPTY_ROW = empty_rows(1).tobytes()
_KERNEL_PIECE = 1 << 17
_FORM: list[Callable[[Tensor], object]] = [
    Tensor.data_ptr,
    Tensor.numel,
    Tensor.stride,
    attrgetter("dtype"),
]
Arguments = tuple[int, int, int, int]  # for the kernel: a type, a count and two addresses


def _has_no_gaps(tensor: Tensor) -> bool:
    """Whether the strides are a permutation of contiguous ones, as after a transpose."""
    covered = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != covered:
            return False
        covered *= size
    return True


def _address(tensor: Tensor) -> int:
    """Where the values lie side by side in main memory, or 0 if they do not."""
    try:
        if (
            type(tensor) in _PLAIN
            and tensor.is_cpu
            and (tensor.is_contiguous() or _has_no_gaps(tensor))
            and not (tensor.is_nested or tensor.is_neg() or _is_tracing())
        ):
            address, offset = tensor.data_ptr(), tensor.storage_offset()
            # A view of freed storage has its offset for an address.
            return 0 if offset and address == offset * tensor.itemsize else address
    except RuntimeError:  # sparse, MKL-DNN and functorch tensors have no such memory
        pass
    return 0


class Pairs:
    """Tensors, such as a model's weights, each with a place for its copy. It serves many steps."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self.copies = [torch.empty_like(local(tensor)) for tensor in tensors]
        self.is_plain = all(type(one) in _PLAIN and one.layout == torch.strided for one in tensors)
        self.form: list[list[object]] = []
        self.plan: list[Arguments] = []


class Meter:
    """Collects one row of statistics a tensor, laid out as in `dump.statistics`.

    Values are read during the call, so the tensor may be overwritten afterwards. Each `add`
    method returns the row's index in the next `read()`, or NOTHING.

    `as_device` treats CPU tensors like those of an accelerator: nothing is fetched before `read`.
    """

    def __init__(self, *, as_device: bool = False) -> None:
        self._as_device = as_device
        self._kernel = None if as_device else kernel.load()
        self._types: dict[torch.dtype, int] = {}
        if self._kernel:
            self._types = {
                torch.float32: self._kernel.FLOAT32,
                torch.bfloat16: self._kernel.BFLOAT16,
                torch.float64: self._kernel.FLOAT64,
            }
        self._lock = RLock()  # backward passes run one thread a device
        self._reset()

    def _reset(self) -> None:
        self._rows = bytearray()
        # A tensor measured in pieces gets an empty row above, and `read` pools the pieces into it.
        self._piece_rows = bytearray()
        self._piece_owners: list[int] = []
        self._reducers: dict[torch.device, Reducer] = {}

    def add(self, tensor: Tensor) -> int:
        code = self._types.get(tensor.dtype)
        if self._kernel and code is not None and (address := _address(tensor)):
            return self._kernel.measure(self._rows, code, tensor.numel(), address)
        return self._guarded(self._add_any, tensor)

    def add_copy(self, tensor: Tensor, into: Tensor) -> int:
        """Measure `tensor` and copy it to `into`, which is `torch.empty_like(local(tensor))`."""
        if self._kernel and (pair := self._kernel_pair(tensor, into)):
            return self._kernel.copy(self._rows, *pair)
        return self._guarded(self._copy_any, tensor, into)

    def add_difference(self, tensor: Tensor, before: Tensor) -> int:
        """Measure `tensor - before`, which is exactly zero where nothing changed."""
        if self._kernel and (pair := self._kernel_pair(tensor, before)):
            return self._kernel.subtract(self._rows, *pair)
        return self._guarded(self._subtract_any, tensor, before)

    def add_copies(self, pairs: Pairs) -> list[int]:
        """`add_copy` for each pair."""
        if self._kernel and (plan := self._plan(pairs)):
            return [self._kernel.copy(self._rows, *arguments) for arguments in plan]
        return list(map(self.add_copy, pairs.tensors, pairs.copies))

    def add_differences(self, pairs: Pairs) -> list[int]:
        """`add_difference` for each pair."""
        if self._kernel and (plan := self._plan(pairs)):
            return [self._kernel.subtract(self._rows, *arguments) for arguments in plan]
        return list(map(self.add_difference, pairs.tensors, pairs.copies))

    def _plan(self, pairs: Pairs) -> list[Arguments]:
        """The kernel's arguments for every pair, worked out again only if a tensor has moved."""
        if not pairs.is_plain:
            return []
        form = [list(map(read, pairs.tensors)) for read in _FORM]
        if form != pairs.form:
            plan = list(map(self._kernel_pair, pairs.tensors, pairs.copies))
            pairs.form, pairs.plan = form, [one for one in plan if one] if all(plan) else []
        return pairs.plan

    def read(self) -> Rows:
        """The rows added since the last read."""
        with self._lock, torch._C._DisableFuncTorch():
            rows = np.frombuffer(self._rows).reshape(-1, WIDTH)
            found = [(self._piece_owners, np.frombuffer(self._piece_rows).reshape(-1, WIDTH))]
            found += [reducer.read() for reducer in self._reducers.values()]
            self._reset()
        owners = [owner for some, _ in found for owner in some]
        if not owners:
            return rows
        groups = np.concatenate([np.arange(len(rows)), owners])
        return pool(np.concatenate([rows, *(table for _, table in found)]), groups, len(rows))

    def _kernel_pair(self, first: Tensor, second: Tensor) -> Arguments | None:
        """The kernel's arguments, if it can walk the two tensors side by side."""
        dtype = first.dtype
        if dtype in self._types and second.dtype is dtype:
            one, other = _address(first), _address(second)
            if one and other and first.shape == second.shape and first.stride() == second.stride():
                return self._types[dtype], first.numel(), one, other
        return None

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
        if self._kernel and len(pairs) == 1 and (arguments := self._kernel_pair(*pairs[0])):
            return self._kernel.subtract(self._rows, *arguments)
        cut = (piece for pair in pairs for piece in self._cut(*pair))
        return self._add_pieces(change(*piece, on_host=self._on_host(tensor)) for piece in cut)

    def _cut(self, *parts: Tensor) -> Iterator[tuple[Tensor, ...]]:
        if parts[0].numel():
            reducer = self._reducer(parts[0])
            yield from pieces(reducer.limit if reducer else _KERNEL_PIECE, *in_memory_order(*parts))

    def _add_pieces(self, found: Iterable[Tensor]) -> int:
        self._rows += _EMPTY_ROW
        index = len(self._rows) // len(_EMPTY_ROW) - 1
        for vector in map(flat_reals, found):
            if reducer := self._reducer(vector):
                reducer.add(index, vector)
            elif self._kernel:
                code = self._types[vector.dtype]
                self._kernel.measure(self._piece_rows, code, vector.numel(), vector.data_ptr())
                self._piece_owners.append(index)
        return index

    def _reducer(self, tensor: Tensor) -> Reducer | None:
        """The reducer for the tensor's device, or None where the kernel does the work."""
        if self._kernel and tensor.is_cpu:
            return None
        device = tensor.device
        if device not in self._reducers:
            self._reducers[device] = host_reducer() if self._on_host(tensor) else device_reducer()
        return self._reducers[device]

    def _on_host(self, tensor: Tensor) -> bool:
        return tensor.is_cpu and not self._as_device
