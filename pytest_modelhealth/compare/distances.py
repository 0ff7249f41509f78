"""How far apart two arrays are, as a whole or within a region."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from pytest_modelhealth.compare.traces import Array, Sketch

Distance = Callable[[Array, Array], float | None]  # None: it cannot be told
Readings = Callable[[Array], Iterator[tuple[Hashable, Array]]]
MASK = 1e8  # a larger magnitude stands for "never", not for a quantity


def change(first: Array, second: Array) -> float | None:
    """The largest difference over the RMS. Masks and NaN count only where they moved."""
    if first.shape != second.shape or not first.size:
        return None
    if np.array_equal(first, second):
        return 0.0
    first, second = as_real(first), as_real(second)
    ordinary = np.abs(first) < MASK
    if not np.array_equal(ordinary, np.abs(second) < MASK):
        return 1.0
    if not ordinary.any():
        return 0.0
    first, second = first[ordinary], second[ordinary]
    scale = math.sqrt(max(np.square(first).mean(), np.square(second).mean()))
    return float(np.abs(first - second).max() / max(scale, 1e-300))


def spread(first: Array, second: Array) -> float:
    """The norm of the difference over that of the first, leaving out masks and NaN."""
    if first.shape != second.shape:
        return 1.0
    first, second = as_real(first), as_real(second)
    ordinary = (np.abs(first) < MASK) & (np.abs(second) < MASK)
    if not ordinary.any():
        return 1.0
    first, second = first[ordinary], second[ordinary]
    return math.sqrt(np.square(first - second).sum() / max(np.square(first).sum(), 1e-300))


def apart(first: Array, second: Array) -> float | None:
    """The RMS of the difference over the larger RMS. Masks and NaN count only where they moved."""
    if first.size != second.size or not first.size:
        return None
    first, second = np.ravel(first), np.ravel(second)
    if np.array_equal(first, second):
        return 0.0
    dtype = np.result_type(first, second, np.float64)
    first, second = first.astype(dtype), second.astype(dtype)
    ordinary = np.abs(first) < MASK
    if not np.array_equal(ordinary, np.abs(second) < MASK):
        return 1.0
    first, second = first[ordinary], second[ordinary]
    sizes = [float(np.linalg.norm(one)) for one in (first - second, first, second)]
    return sizes[0] / max(*sizes[1:], 1e-300)


def sketches_apart(first: Sketch, second: Sketch) -> float | None:
    """An estimate of `apart`."""
    if first.size != second.size or not first.size:
        return None
    gap = math.dist(first.projections, second.projections) / math.sqrt(len(first.projections))
    return max(gap, abs(first.rms - second.rms)) / max(first.rms, second.rms, 1e-300)


def as_real(array: Array) -> Array:
    return np.asarray(np.abs(array) if np.iscomplexobj(array) else array, np.float64)


@dataclass(frozen=True)
class Region:
    """Some samples or positions of any array, in each way that its axes can be read."""

    readings: Readings
    moved_to: Readings | None = None  # where they lie in the second array, if not in their place

    def change(self, first: Array, second: Array, measure: Distance = change) -> float | None:
        """An array is innocent if any reading finds it so."""
        others = dict((self.moved_to or self.readings)(second))
        pairs = (_overlap(part, others[key]) for key, part in self.readings(first) if key in others)
        return min((size for pair in pairs if (size := measure(*pair)) is not None), default=None)

    def fits(self, array: Array) -> bool:
        return next(self.readings(array), None) is not None

    def restored(self, first: Array, second: Array) -> Array:
        """The second array with the first's values in the region, by its likeliest reading."""
        places = np.arange(first.size).reshape(first.shape)
        result = second.copy()
        if first.shape == second.shape and self.fits(places):
            inside = next(self.readings(places))[1].ravel()
            result.flat[inside] = first.flat[inside]
        return result


def _overlap(first: Array, second: Array) -> tuple[Array, Array]:
    """An output that is padded to the longest sample may be shorter for another batch."""
    window = tuple(slice(min(sizes)) for sizes in zip(first.shape, second.shape, strict=False))
    return np.asarray(first[window]), np.asarray(second[window])
