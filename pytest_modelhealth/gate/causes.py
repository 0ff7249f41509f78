"""One cause of a difference between two models, and which measures it can have moved."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import lineage, parent_of
from pytest_modelhealth.dump.records import Node
from pytest_modelhealth.gate.comparison import Comparison
from pytest_modelhealth.gate.profile import Bands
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
    GRADIENT = "clipping, accumulation, zero_grad() or a scale of the gradients changed."
    DATA = "the order, the augmentation or the seeding of the data changed, or it has no seed."
    MODE = "a call of train() or eval() was added or lost."
    FORWARD = "the model changed in a way that only its real weights or its state bring out."
    BUFFER = "a momentum, or when the model is in train mode, changed."
    COPY = "the decay or the formula of a moving average, or of a target network, changed."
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
    by_value: bool = False
    step: int | None = None  # of a difference by value in the real steps
    location: str | None = None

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


# These begin in the layer that is named. The rest may begin anywhere from its place on.
_LOCAL = (Change.INIT, Change.INSIDE, Change.BETWEEN, Change.RESIZED, Change.ADDED)
_OF_OPTIMIZER = (Change.RATE, Change.STEP)
_OF_GRADIENTS = (Change.BACKWARD, Change.BEHIND)
_ALIKE = 0.05  # half of the narrowest band


class Symptoms:
    """`nodes` hold the data flow of the new model. Without it, a layer feeds all later ones."""

    def __init__(self, comparison: Comparison, nodes: Mapping[str, Node]) -> None:
        self._comparison, self._nodes = comparison, nodes
        self._names = [layer.name for layer in comparison.new.layers]
        self._consumers: dict[str, set[str]] = defaultdict(set)
        for node in nodes.values():
            for source in node.inputs:
                self._consumers[source].add(node.name)

    def of(self, cause: Cause, is_allowed: Callable[[str], bool]) -> set[Shift]:
        """`is_allowed` tells the layers in which drift is waived."""
        shifts = self._comparison.shifts

        def within(*phases: str) -> set[Shift]:
            return {shift for shift in shifts if shift.measure.phase in phases}

        found = within("later") | ({cause.shift} if cause.shift else set())
        if cause.change in _OF_OPTIMIZER:
            steps = within("rate", "update")
            return found | {s for s in steps if is_allowed("optimizer") or is_allowed(s.subject)}
        if cause.change in _OF_GRADIENTS:
            gradients = within("backward")
            found |= {s for s in gradients if s.layer and self._feeds(s.layer.name, cause)}
            found |= {s for s in gradients if is_allowed(s.subject)}
        elif cause.place is not None:
            behind = self._behind(cause)
            found |= {s for s in within("forward", "size") if s.layer and s.layer.name in behind}
            found |= within("loss", "backward")
        else:
            own = within("rate", "backward", "update")
            found |= {s for s in own if s.layer and s.layer.name == cause.layer}
        # An update follows from gradients and weights, so it cannot move further than they did.
        most = max((abs(s.change) for s in found & within("backward", "init")), default=0.0)
        return found | {s for s in within("update") if abs(s.change) <= s.limit + most}

    def _behind(self, cause: Cause) -> set[str]:
        """The layers whose forward pass the cause can change."""
        starts = [cause.layer, *filter(None, [cause.successor])]
        if cause.change in _LOCAL and all(map(self._is_traced, starts)):
            return self._fed_by(starts, self._absorbing if cause.change is Change.RESIZED else ())
        return set(self._names[cause.place :])

    @cached_property
    def _absorbing(self) -> set[str]:
        """Layers that take in a new width and give out what they did: a hidden width ends there."""
        old = {layer.name: layer.bands for layer in self._comparison.old.layers}
        return {
            layer.name
            for layer in self._comparison.new.layers
            if layer.name in old
            and not _is_alike(old[layer.name], layer.bands, "input_size")
            and all(_is_alike(old[layer.name], layer.bands, k) for k in ("output_size", "output"))
        }

    def _feeds(self, layer: str, cause: Cause) -> bool:
        """Whether the layer's gradient can pass through the place of the cause."""
        if not (self._is_traced(layer) and self._is_traced(cause.layer)):
            return True
        # The cause is named where a gradient moved most. It may lie anywhere behind that, or
        # where siblings meet, as queries and keys do.
        if parent_of(layer) and parent_of(layer) == parent_of(cause.layer):
            return True
        return cause.layer in self._fed_by([layer]) or layer in self._fed_by([cause.layer])

    def _is_traced(self, name: str) -> bool:
        node = self._nodes.get(name)
        return bool(self._consumers and node and node.is_leaf and node.calls)

    def _fed_by(self, starts: Iterable[str], ends: Collection[str] = ()) -> set[str]:
        reached: set[str] = set()
        waiting = list(starts)
        while waiting:
            # A container may stand in the flow for the layers inside it.
            for name in set(lineage(waiting.pop())) - reached:
                reached.add(name)
                waiting += () if name in ends else self._consumers.get(name, ())
        return reached


def _is_alike(old: Bands, new: Bands, key: str) -> bool:
    if key not in old or key not in new:
        return False
    return abs(new[key].mean - old[key].mean) < _ALIKE + old[key].spread / 2
