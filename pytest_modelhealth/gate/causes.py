"""One cause of a difference between two models, with the rows that show it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.gate.shifts import Shift


class Row(NamedTuple):
    """A line of the before-and-after table."""

    layer: str
    measure: str
    before: str
    after: str
    change: str = ""
    allowed: str = ""


class Change(Enum):
    """The sorts of cause, the most telling first. Each value is the hint that a finding shows."""

    FROZEN = "requires_grad was changed, perhaps for an experiment."
    SHARED = "one module stands in several places, as after [Block()] * n."
    TIED = "an assignment such as head.weight = embedding.weight was added or lost."
    CALLS = "a call was added or lost, as in a bad merge."
    RESIZED = "a width, a kernel size or a vocabulary changed."
    REMOVED = "a layer or a parameter was deleted, or is no longer registered."
    ADDED = "a layer or a parameter was added."
    INIT = "its initialisation changed."
    RATE = "a learning rate or a parameter group changed."
    INSIDE = "what this layer computes has changed."
    BETWEEN = "a residual, an activation, a scale or a dropout between the two changed."
    REORDERED = "the layers run in another order, or the data changed."
    LOSS = "a term, a weight or the reduction of the loss changed."
    BACKWARD = "a scale, a detach or a term of the loss changed what flows back to it."
    BEHIND = "a scale or a detach around this layer changed what flows back past it."
    STEP = "the optimizer, its schedule, weight decay or clipping changed."
    LATER = "something that only training brings out has changed."


@dataclass(eq=False)
class Cause:
    kind: str  # "structure" or "drift"
    layer: str
    message: str
    change: Change  # causes of one sort are reported as one
    rows: list[Row] = field(default_factory=list)
    place: int | None = None  # in the running order, from where it changes the forward pass
    successor: str | None = None  # set where the change lies between `layer` and this one
    evidence: dict[str, float] = field(default_factory=dict)
    shift: Shift | None = None  # the measure that showed it
    is_late: bool = False  # it shows only in the last step

    def finding(self) -> Finding:
        return Finding(self.kind, self.layer, message=self.message)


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
