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
    flat = np.ravel(array)
    flat = flat.view(flat.real.dtype) if np.iscomplexobj(flat) else flat
    width = max(min(flat.size, _WIDTH), 1)
    padded = np.zeros(-(-flat.size // width) * width)
    padded[: flat.size] = flat
    if not (squares := float(np.vdot(padded, padded))) < MASK**2:
        padded[~(np.abs(padded) < MASK)] = -1.0
        squares = float(np.vdot(padded, padded))
    rows = padded.reshape(-1, width)
    # Each projection is a product of two short random vectors, to save drawing a long one.
    left = _vectors("rows", 1 << len(rows).bit_length())[: len(rows)]
    sums = (rows @ _vectors("columns", _WIDTH)[:width] * left).sum(axis=0)
    root = math.sqrt(max(flat.size, 1))
    return Sketch(flat.size, math.sqrt(squares) / root, tuple((sums / root).tolist()))


@lru_cache(maxsize=32)
def _vectors(key: str, length: int) -> Array:
    """Entries keep clear of zero, so that each value counts in each projection."""
    values = noise(key, length * PROJECTIONS).reshape(length, PROJECTIONS).astype(np.float64)
    return np.asarray(np.sign(values) * (0.75 + np.abs(values) / 4))
