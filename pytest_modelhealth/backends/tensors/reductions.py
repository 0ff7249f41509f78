"""Rows of statistics from torch operations, for other devices and for installs with no kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from math import inf

import numpy as np
import torch
from torch import Tensor

from pytest_modelhealth.dump.statistics import ABS_SUM, SQUARE_SUM, SUM, WIDTH, Rows

_SCALE = WIDTH  # one more column: the sums are those of the values divided by it
_SMALLEST_SAFE = 1e-15  # smaller values lose their squares to underflow in float32


def reduce_anywhere(matrix: Tensor) -> Tensor:
    """One row of statistics for each row of values, without ever waiting for the device.

    Scaling by the largest magnitude keeps float32 sums in range, so no float64 is needed.
    """
    low = matrix.nan_to_num(inf, inf, inf).amin(1)
    high = matrix.nan_to_num(-inf, -inf, -inf).amax(1)
    scale = torch.maximum(-low, high).clamp_min(torch.finfo(matrix.dtype).tiny)
    masks = torch.stack([matrix.isnan(), matrix == inf, matrix == -inf, matrix == 0])
    counts = masks.sum(2, dtype=matrix.dtype)
    scaled = matrix.nan_to_num(0, 0, 0).div_(scale[:, None])
    sums = scaled.sum(1), scaled.abs_().sum(1), scaled.mul_(scaled).sum(1)
    return torch.stack([torch.full_like(low, matrix.shape[1]), *counts, low, high, *sums, scale], 1)


def reduce_on_host(matrix: Tensor) -> Tensor:
    """The same rows in fewer passes, by assuming ordinary values and checking afterwards."""
    scratch = matrix * matrix
    square_sum = scratch.sum(1)
    abs_sum = torch.abs(matrix, out=scratch).sum(1)
    size = matrix.shape[1]
    ordinary = all(
        squares < inf and (total == 0 or total > size * _SMALLEST_SAFE)
        for total, squares in zip(abs_sum.tolist(), square_sum.tolist(), strict=True)
    )
    if not ordinary:
        return reduce_anywhere(matrix)
    none = torch.zeros_like(abs_sum)
    counts = none + size, none, none, none, size - scratch.sign_().sum(1)
    sums = matrix.sum(1), abs_sum, square_sum
    # aminmax is fast only over a whole tensor.
    whole = len(matrix) == 1
    extremes = matrix[0].aminmax(keepdim=True) if whole else (matrix.amin(1), matrix.amax(1))
    return torch.stack([*counts, *extremes, *sums, none + 1], 1)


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
        with np.errstate(over="ignore"):
            for column in (SUM, ABS_SUM, SQUARE_SUM, SQUARE_SUM):
                table[:, column] *= table[:, _SCALE]
        return self._owners, table[:, :WIDTH]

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
