"""A few numbers that stand for an array. Unlike statistics, they see order and sign."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from pytest_modelhealth.compare.canonical import noise
from pytest_modelhealth.compare.distances import MASK
from pytest_modelhealth.compare.traces import Array, Sketch

PROJECTIONS = 4
_WIDTH = 1024


def sketch(array: Array) -> Sketch:
    """The shape plays no part. Masks and NaN count by their places alone."""
    flat = array.ravel()
    flat = flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat
    width = max(min(flat.size, _WIDTH), 1)
    padded = np.empty(-(-flat.size // width) * width)
    padded[: flat.size], padded[flat.size :] = flat, 0.0
    if not (squares := float(np.vdot(padded, padded))) < MASK**2:
        padded[~(np.abs(padded) < MASK)] = -1.0
        squares = float(np.vdot(padded, padded))
    rows = padded.reshape(-1, width)
    # Each projection is a product of two short random vectors, to save drawing a long one.
    sums = _vectors("rows", len(rows)).dot(rows.dot(_vectors("columns", width).T)).diagonal()
    root = math.sqrt(max(flat.size, 1))
    return Sketch(flat.size, math.sqrt(squares) / root, tuple([x / root for x in sums.tolist()]))


@lru_cache(maxsize=128)
def _vectors(key: str, length: int) -> Array:
    """One in each row. Entries keep clear of zero, so that each value counts in each projection."""
    values = noise(key, length * PROJECTIONS).reshape(length, PROJECTIONS).astype(np.float64)
    return np.ascontiguousarray((np.sign(values) * (0.75 + np.abs(values) / 4)).T)
