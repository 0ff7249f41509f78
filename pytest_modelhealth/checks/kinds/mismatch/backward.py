"""A backward pass that is not the derivative of its forward pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pytest_modelhealth.checks.check import Check
from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.checks.kinds.mismatch import KIND
from pytest_modelhealth.compare.culprits import ROUNDINGS
from pytest_modelhealth.dump.facts import Fact, Site
from pytest_modelhealth.dump.finding import Finding

APPROXIMATE = 0.02  # a solver's adjoint, or the slope of a near-equal curve, may be this far off


@dataclass(frozen=True, kw_only=True)
class WrongGradient(Site, Fact):
    table = "wrong_gradients"
    argument: int | None = None  # of a Function's `apply`. None for a checkpoint.
    distance: float
    rounding: float


class Backward(Check):
    kind, order = KIND, 196
    summary = "A hand-written backward pass, or a checkpoint, gives a wrong gradient."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        for fact in run.facts(WrongGradient):
            if fact.argument is None:
                message = "the gradients with this checkpoint differ from those without it"
                hint = "the second run sees other values: a loop variable, state or a random draw."
            else:
                message = (
                    f"{fact.operation}.backward gives argument {fact.argument + 1} a gradient "
                    "that differs from finite differences"
                )
                hint = "a missing term or factor, or an incoming gradient that is not applied."
            if fact.distance > (limit := APPROXIMATE + ROUNDINGS * fact.rounding):
                yield run.finding(
                    KIND,
                    fact.layer,
                    f"{message} by {fact.distance:.0%}",
                    hint,
                    location=fact.location,
                    distance=fact.distance,
                    limit=limit,
                )
