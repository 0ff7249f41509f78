"""Trainable tensors that the optimizer cannot see."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_modelhealth.checks import relations
from pytest_modelhealth.checks.check import Check
from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.checks.relations import Pair
from pytest_modelhealth.dump.facts import Fact
from pytest_modelhealth.dump.finding import Finding

_HELD = {
    "torch": "a plain list or dict in place of nn.ModuleList or nn.ModuleDict, or a tensor that is "
    "not an nn.Parameter, as after Parameter(...).to(...).",
    "thinc": "a layer is called, but is missing from Model(..., layers=[...]).",
}
_BUILT = "a layer is built inside forward, so it is new and random on every call."


@dataclass(frozen=True, kw_only=True)
class UnregisteredTensor(Fact):
    table = "strays"
    about = "which tensors the first pass uses"
    layer: str
    location: str | None
    holder: str | None  # the attribute that it hides under
    size: int


class Unregistered(Check):
    kind, order, needs = "unregistered", 10, (UnregisteredTensor,)
    summary = "The model uses trainable values that are not among its parameters."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        listing = "model.walk()" if run.info.backend == "thinc" else "model.parameters()"
        groups = defaultdict(list)
        for fact in run.facts(UnregisteredTensor):
            groups[fact.holder or fact.layer, bool(fact.holder)].append(fact)
        for (layer, is_held), facts in groups.items():
            values = sum(fact.size for fact in facts)
            yield run.finding(
                self.kind,
                layer,
                f"{values:,} trainable values are used but are not in {listing}",
                _HELD if is_held else _BUILT,
                location=facts[0].location,
                tensors=len(facts),
                values=values,
            )

    def explains(self, pair: Pair) -> bool:
        is_lost = pair.effect_is("mismatch", having=relations.RELOADED)
        is_untrained = pair.effect_is("eval-nondeterminism", "no-gradient", "not-updated")
        return (is_lost or is_untrained) and pair.is_near
