"""One cause of a difference between two models, with the rows that show it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_modelhealth.gate.shifts import Shift


class Row(NamedTuple):
    """A line of the before-and-after table."""

    layer: str
    measure: str
    before: str
    after: str
    change: str = ""
    allowed: str = ""


@dataclass(eq=False)
class Cause:
    kind: str  # "structure" or "drift"
    layer: str
    message: str
    hint: str  # causes with the same hint are reported as one
    rows: list[Row] = field(default_factory=list)
    place: int | None = None  # in the running order, from where it changes the forward pass
    successor: str | None = None  # set where the change lies between `layer` and this one
    evidence: dict[str, float] = field(default_factory=dict)
    is_late: bool = False  # it shows only in the last step


def row_of(shift: Shift) -> Row:
    before, after = values_of(shift)
    if not shift.measure.is_ratio:
        change, allowed = f"{after - before:+.2g}", f"{shift.limit:.2g}"
    else:
        change = _factor(after / before) if before else ""
        allowed = _factor(math.exp(min(shift.limit, 99)))
    return Row(shift.subject, shift.measure.title, f"{before:.3g}", f"{after:.3g}", change, allowed)


def values_of(shift: Shift) -> tuple[float, float]:
    """The typical value before and after."""
    before, after = map(shift.measure.unscaled, (shift.before.mean, shift.after.mean))
    return (before, after) if shift.measure.is_ratio else (round(before, 3), round(after, 3))


def evidence_of(shift: Shift) -> dict[str, float]:
    before, after = values_of(shift)
    numbers = {"before": before, "after": after, "bands": shift.excess}
    return {name: float(f"{value:.3g}") for name, value in numbers.items()}


def _factor(ratio: float) -> str:
    return f"x{ratio:.3g}"
