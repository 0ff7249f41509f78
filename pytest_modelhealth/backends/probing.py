"""What the probes of every backend share: their log in the header, and what they look for."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from pytest_modelhealth.dump.records import Header
from pytest_modelhealth.errors import ModelHealthError, first_line

# Below this input, the function and its slope are zero or nearly so.
OFF_BELOW = {"relu": 0.0, "hardswish": -3.0, "gelu": -3.0, "silu": -7.0, "mish": -7.0}
# Beyond this input, the function is within 0.5% of its range from a limit.
FLAT_BEYOND = {"tanh": 2.65, "sigmoid": 5.3, "hardsigmoid": 3.0}
ONE_HOT = 0.99
# A probe looks closer past these. The checks that judge its numbers are stricter.
ROUNDING = 2e-5
DOUBTFUL_SPREAD = 1e-3
LARGEST_DORMANT = 1e-3


def is_dormant(low: float, high: float) -> bool:
    """Whether a parameter's range is that of a zero-initialised factor or a layer scale."""
    return bool(low == high and abs(high) <= LARGEST_DORMANT)


def chance_level(loss: Mapping[str, Any]) -> float | None:
    """What a model that knows nothing would score, for an entry of the "losses" probe."""
    if "value" not in loss:
        return None
    return float(loss["chance"]) if "chance" in loss else max(float(loss["target_square"]), 1.0)


def peak_facts(peaks: Sequence[float]) -> dict[str, float]:
    """For the "units" probe, from each unit's largest input less the point where it is off."""
    mean = sum(peaks) / len(peaks)
    return {
        "share": sum(peak <= 0 for peak in peaks) / len(peaks),
        "peak_mean": mean,
        "peak_spread": math.sqrt(sum((peak - mean) * (peak - mean) for peak in peaks) / len(peaks)),
    }


class CannotProbe(Exception):
    """This model or batch does not allow the probe. The message says why."""


class ProbeLog:
    def __init__(self, header: Header) -> None:
        self.header = header
        self.seed = header.run.seed or 0

    def wants(self, *kinds: str) -> bool:
        checks = self.header.run.checks
        return checks is None or any(kind in checks for kind in kinds)

    def note(self, probe: str, **facts: Any) -> None:
        self.header.probes.setdefault(probe, []).append(facts)
        self.header.revision += 1

    def skip(self, reason: str, *kinds: str) -> None:
        for kind in kinds:
            self.header.skipped.setdefault(kind, reason)
        self.header.revision += 1

    @contextmanager
    def measuring(self, *kinds: str) -> Iterator[None]:
        """A probe that fails never fails the run: its kinds are skipped, with the reason."""
        try:
            yield
        except ModelHealthError:
            raise
        except CannotProbe as reason:
            self.skip(str(reason), *kinds)
        except Exception as error:
            self.skip(f"its probe raised {type(error).__name__}: {first_line(error):.160}", *kinds)
