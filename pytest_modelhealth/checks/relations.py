"""How two findings stand to each other in the model, for a check to say if one explains another."""

from __future__ import annotations

import re
from dataclasses import dataclass

from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import common_ancestor, is_under, lineage, parent_of

# The keys of `Finding.evidence` by which a check tells others what sort of finding it made.
ZERO = "zero"  # gradients are zero, rather than absent
ZERO_INPUT = "zero_input"  # the layer that blocks them is fed only zeros
STARVED = "parameters"  # how many get none
ROUNDED = "rounded"  # an update is too small for its dtype
SUDDEN = "sudden"  # the samples become alike in one call
IGNORES_INPUT = "ignores_input"
RELOADED = "reloaded"  # it is a fresh model that differs
SIGNAL_FADES = "signal_fades"  # not just the gradient

OF_UNITS = ("dead-units", "saturated-units")
OF_SIGNAL = ("collapsed-output", "vanishing-gradient")
OF_TRAINING = ("initial-loss", "unstable-step")


@dataclass(frozen=True)
class Pair:
    run: Evidence
    cause: Finding
    effect: Finding

    def effect_is(self, *kinds: str, having: str | None = None) -> bool:
        return self.effect.kind in kinds and bool(not having or self.effect.evidence.get(having))

    @property
    def has_zero_gradient(self) -> bool:
        return self.effect_is("no-gradient", having=ZERO)

    @property
    def rounds_away(self) -> bool:
        return self.effect_is("not-updated", having=ROUNDED)

    @property
    def breaks_later(self) -> bool:
        return self.effect_is("nonfinite") and (self.effect.step or 0) > (self.cause.step or 0)

    @property
    def is_after(self) -> bool:
        return self.run.start_of(self.effect.layer) >= self.run.start_of(self.cause.layer)

    @property
    def is_near(self) -> bool:
        """Whether the two share a line, nest, or sit in layers that feed each other."""
        first, second = self.cause, self.effect
        if first.layer == second.layer:
            return True
        if first.location and first.location == second.location:
            # One line serves every block of a stack, so it must also be the same block.
            shared = len(common_ancestor([first.layer, second.layer]))
            if re.match(r"\.?\d+\.", max(first.layer, second.layer, key=len)[shared:]):
                return False
            return self.is_connected
        pairs = (first.layer, second.layer), (second.layer, first.layer)
        return any((b and is_under(a, b)) or self._feeds(a, b) for a, b in pairs)

    @property
    def is_linked(self) -> bool:
        """The cause feeds the effect, or they lie side by side, as a gated unit's halves do."""
        return self._feeds(self.cause.layer, self.effect.layer) or self._are_side_by_side()

    @property
    def is_connected(self) -> bool:
        """Whether data or gradients pass from one to the other. Two towers are not connected."""
        one, other = (self._ran(finding.layer) for finding in (self.cause, self.effect))
        if is_under(one, other) or is_under(other, one) or self._are_side_by_side():
            return True
        return self.run.reaches(one, other) or self.run.reaches(other, one)

    def _ran(self, path: str) -> str:
        """The nearest module that was called. For the loss and the optimizer, the root."""
        nodes = (self.run.nodes.get(one) for one in lineage(path))
        return next((node.name for node in nodes if node and node.entered is not None), "")

    def _are_side_by_side(self) -> bool:
        one, other = (self.run.nodes.get(found.layer) for found in (self.cause, self.effect))
        if one is None or other is None or one.inputs != other.inputs:
            return False
        return parent_of(one.name) == parent_of(other.name)

    def _feeds(self, first: str, second: str) -> bool:
        """Directly, or through layers with no parameters."""
        nodes = self.run.nodes
        waiting = list(nodes[second].inputs) if second in nodes else []
        for _ in range(4):
            if any(first and is_under(name, first) for name in waiting):
                return True
            waiting = [
                n for name in waiting if not nodes[name].parameters for n in nodes[name].inputs
            ]
        return False


def merges_by_itself(collapse: Finding, vanishing: Finding) -> bool:
    """Whether the samples merge for a reason of their own, not because the signal has faded."""
    is_inside = bool(collapse.layer) and is_under(vanishing.layer, collapse.layer)
    return is_inside or not vanishing.evidence.get(SIGNAL_FADES)
