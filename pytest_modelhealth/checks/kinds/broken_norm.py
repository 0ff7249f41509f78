"""A normalisation layer that does not give what it promises."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pytest_modelhealth.checks import relations
from pytest_modelhealth.checks.check import Check
from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.checks.relations import Pair
from pytest_modelhealth.dump.facts import Fact, Site
from pytest_modelhealth.dump.finding import Finding

KIND = "broken-norm"
_FAULTS = {
    "power": (
        "its output's size goes with its input's to the power {:.2g}, where a norm's is constant",
        "it multiplies where it should divide, or a square or a root is missing.",
    ),
    "size": (
        "its output has a size of {:.2g}, where its gain promises another",
        "a sum in place of a mean, a gain that gets 1 added, or a width passed as eps.",
    ),
    "guard": (
        "an input with no variance gives a finite output, but NaN or Inf gradients",
        "add eps under the root, not after it: the root's slope at 0 is infinite.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class NormFault(Site, Fact):
    table = "norm_faults"
    fault: str  # one of _FAULTS
    value: float = 0.0


class BrokenNorm(Check):
    kind, order = KIND, 45
    summary = "A normalisation layer gives the wrong scale, or its epsilon does not protect it."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        for fact in run.facts(NormFault):
            message, hint = _FAULTS[fact.fault]
            message = message.format(fact.value)
            yield run.finding(KIND, fact.layer, message, hint, location=fact.location)

    def explains(self, pair: Pair) -> bool:
        return pair.effect_is("exploding", *relations.OF_SIGNAL, *relations.OF_TRAINING)
