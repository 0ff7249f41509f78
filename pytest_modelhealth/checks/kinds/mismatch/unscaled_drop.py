"""Hand-written dropout or stochastic depth that leaves eval mode with more than training had."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pytest_modelhealth.checks.check import Check
from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.checks.kinds.eval_nondeterminism import Randomness
from pytest_modelhealth.checks.kinds.mismatch import KIND
from pytest_modelhealth.dump.facts import Fact, Site
from pytest_modelhealth.dump.finding import Finding


@dataclass(frozen=True, kw_only=True)
class UnscaledDrop(Site, Fact):
    table = "unscaled_drops"


class Drop(Check):
    kind, order = KIND, 197
    summary = "Values are dropped at random in training, and neither mode makes up for it."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        drop_in_eval_too = {fact.layer for fact in run.facts(Randomness)}
        for fact in (one for one in run.facts(UnscaledDrop) if one.layer not in drop_in_eval_too):
            yield run.finding(
                KIND,
                fact.layer,
                "training drops values at random and rescales none, so eval mode gives more",
                "divide by the share that is kept in training, or multiply by it in eval mode.",
                location=fact.location,
            )
