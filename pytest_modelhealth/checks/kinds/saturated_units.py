"""Bounded functions whose values sit at a limit."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_modelhealth.checks import relations
from pytest_modelhealth.checks.check import ScaleCheck
from pytest_modelhealth.checks.evidence import Evidence, skip
from pytest_modelhealth.checks.relations import Pair
from pytest_modelhealth.checks.signals import (
    activation_layer,
)
from pytest_modelhealth.dump.facts import Units
from pytest_modelhealth.dump.finding import Finding

SATURATED = 0.6
FEWEST_VALUES = 16


class SaturatedUnits(ScaleCheck):
    kind, order, needs = "saturated-units", 110, (Units,)
    summary = "Most values of a tanh or sigmoid sit at a limit, or a softmax is one-hot."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        for site in run.facts(Units):
            if site.family != "dead" and site.share > SATURATED:
                yield self._of_site(run, site)

    def _of_site(self, run: Evidence, site: Units) -> Finding:
        if site.family == "one-hot":
            layer, fewest = site.layer, FEWEST_VALUES / 2
            message = f"{site.function} is one-hot in {site.share:.0%} of its rows"
            hint = "the scores are too large, as when the factor 1/sqrt(d) is missing or inverted."
        else:
            layer, fewest = activation_layer(run, site), FEWEST_VALUES
            message = f"{site.function} is saturated for {site.share:.0%} of its inputs"
            hint = "its inputs are not normalised, or its weights or bias are too large."
        if site.count < fewest:
            where = layer or "the model"
            return skip(self.kind, f"{site.count:.0f} values are too few to judge {where}")
        if site.is_surrogate:
            return run.note(
                self.kind, layer, f"{message}, as it only lends a step its slope", surrogate=1
            )
        if site.share_at_unit_scale <= SATURATED:
            return run.note(self.kind, layer, f"{message}, only because its input is large")
        return run.finding(
            self.kind,
            layer,
            message,
            hint,
            location=site.location,
            share=site.share,
            limit=SATURATED,
        )

    def explains(self, pair: Pair) -> bool:
        if pair.effect_is("vanishing-gradient"):
            return pair.is_near and not pair.effect.evidence.get(relations.SIGNAL_FADES)
        return pair.effect_is("collapsed-output") or (pair.has_zero_gradient and pair.is_near)
