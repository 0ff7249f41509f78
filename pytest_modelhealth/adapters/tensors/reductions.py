"""Rows of statistics from torch's own operations, where no kernel of ours can read a tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import inf
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.tensors.unpacking import change, pieces, widened
from pytest_modelhealth.dump.statistics import (
    ABS_SUM,
    COUNT,
    LEAST_SPREAD,
    SPREAD,
    SQUARE_SUM,
    SUM,
    WIDTH,
    Rows,
    needs_spread,
)

# The reductions end in two columns of their own. Their values were divided by the scale, and their
# sum and square sum are those of the deviations from the centre.
_CENTRE, _SCALE = SPREAD, WIDTH
_SMALLEST_SAFE = 1e-11  # the deviations of smaller values lose their squares in float32
HOST_PIECE = 1 << 17  # the temporaries stay in the cache
DEVICE_PIECE = 1 << 24  # float32 counts exactly up to this

# Of two tensors, "copy" also copies the first into the second. "subtract" takes the second off.
Mode = Literal["measure", "copy", "subtract"]


class Reading(NamedTuple):
    owner: int
    tensors: tuple[Tensor, ...]  # contiguous floats of one shape and dtype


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
        self._limit = limit  # the most values to reduce at once
        self._reduce = reduce
        self._waiting: dict[tuple[int, torch.dtype], list[tuple[int, Tensor]]] = defaultdict(list)
        self._waiting_values = 0
        self._owners: list[int] = []
        self._results: list[Tensor] = []

    def add(self, owner: int, vector: Tensor) -> None:
        size = vector.numel()
        if size > self._limit // 8:
            self._owners.append(owner)
            self._results.append(self._reduce(vector[None]))
            return
        self._waiting[size, vector.dtype].append((owner, vector.clone()))
        self._waiting_values += size
        if self._waiting_values >= self._limit:
            self._reduce_waiting()

    def add_together(self, mode: Mode, readings: Sequence[Reading]) -> None:
        """With multi-tensor operations: one copy for all, and one reduction for equal sizes."""
        if mode == "copy":
            sources, targets = zip(*(reading.tensors for reading in readings), strict=True)
            private.foreach_copy(targets, sources)
        groups = defaultdict(list)
        for owner, tensors in readings:
            read = tensors if mode == "subtract" else tensors[:1]
            for piece in pieces(self._limit, *(tensor.view(-1) for tensor in read)):
                groups[len(piece[0]), piece[0].dtype].append((owner, *piece))
        for (size, _), group in groups.items():
            for start in range(0, len(group), step := self._limit // size):
                owners, *sides = zip(*group[start : start + step], strict=True)
                now, *before = map(torch.stack, sides)
                matrix = change(now, before[0], on_host=False) if before else widened(now)
                self._owners.extend(owners)
                self._results.append(self._reduce(matrix))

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
    return Reducer(reduce_on_host, HOST_PIECE)


def device_reducer() -> Reducer:
    return Reducer(reduce_anywhere, DEVICE_PIECE)
