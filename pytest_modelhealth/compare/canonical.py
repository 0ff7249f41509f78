"""Numbers that are the same on every machine and in every version, for both sides to share."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

import numpy as np

from pytest_modelhealth.compare.traces import Array

# Far more than another order of summation does in float32, so it tips any tie that this could.
_LEAST_NUDGE = 2.0**-17


def noise(key: str, count: int) -> Array:
    """Uniform, with mean 0 and variance 1. numpy fixes Philox's raw stream, but no distribution."""
    raw = np.random.Philox(key=zlib.crc32(key.encode())).random_raw((count + 1) // 2)
    values = raw.view(np.int32)[:count].astype(np.float32)
    values *= np.float32(math.sqrt(3) / 2**31)
    return values


def canonical(name: str, shape: Sequence[int]) -> Array:
    """Values for a parameter that open every path, also one that starts at zero."""
    values = noise(name, math.prod(shape)).reshape(shape)
    lengths = [length for length in shape if length > 1]
    if len(lengths) > 1:
        values /= np.float32(math.sqrt(math.prod(lengths[1:])))
        return values
    return np.asarray(0.7 + 0.3 * values)


def nudges(name: str, shape: Sequence[int], epsilon: float) -> Array:
    """Relative changes as small as rounding is, in a dtype of that `epsilon`."""
    signs = np.sign(noise(f"nudge {name}", math.prod(shape))).reshape(shape)
    return np.asarray(signs * max(epsilon, _LEAST_NUDGE))
