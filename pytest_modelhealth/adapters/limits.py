"""Where activation functions are off or flat, and where a weight counts as silent."""

from __future__ import annotations

import math
from collections.abc import Sequence

# Below this input, the function and its slope are zero or nearly so.
OFF_BELOW = {"relu": 0.0, "hardswish": -3.0, "gelu": -3.0, "silu": -7.0, "mish": -7.0}
# Beyond this input, the function is within 0.5% of its range from a limit.
FLAT_BEYOND = {"tanh": 2.65, "sigmoid": 5.3, "hardsigmoid": 3.0}
ONE_HOT = 0.99
LARGEST_DORMANT = 1e-3


def is_dormant(low: float, high: float) -> bool:
    """Whether a parameter's range is that of a zero-initialised factor or a layer scale."""
    return bool(low == high and abs(high) <= LARGEST_DORMANT)


def peak_facts(peaks: Sequence[float]) -> dict[str, float]:
    """Fields of `Units`, from each unit's largest input less the point where it is off."""
    mean = sum(peaks) / len(peaks)
    return {
        "share": sum(peak <= 0 for peak in peaks) / len(peaks),
        "peak_mean": mean,
        "peak_spread": math.sqrt(sum((peak - mean) * (peak - mean) for peak in peaks) / len(peaks)),
    }
