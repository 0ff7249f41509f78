"""Units that are off for every input."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pytest_modelhealth.checks import relations
from pytest_modelhealth.checks.check import ScaleCheck
from pytest_modelhealth.checks.evidence import Evidence, skip
from pytest_modelhealth.checks.relations import OF_SIGNAL, Pair
from pytest_modelhealth.checks.signals import (
    activation_layer,
)
from pytest_modelhealth.dump.facts import Units
from pytest_modelhealth.dump.finding import Finding

DEAD = 0.9
FEWEST_ROWS = 8
# With fewer units, all can fall on the off side by chance. Then they must be off by a margin.
MANY_UNITS, MARGIN = 24, 2.0
# Training makes healthy units sparse, so a small batch then leaves more of them off.
DEAD_LATER, MANY_ROWS = 0.98, 32


@dataclass(frozen=True, kw_only=True)
class TrainedUnits(Units):
    """The same after the last step, measured only if its statistics raise doubt."""

    table = "trained_units"


class DeadUnits(ScaleCheck):
    kind, order, needs = "dead-units", 80, (Units,)
    summary = "Nearly all units of a ReLU, GELU or SiLU are off for every input."
    notes_explain = True

    def judge(self, run: Evidence) -> Iterator[Finding]:
        dead = set()
        for site in filter(_is_off, run.facts(Units)):
            dead.add((site.layer, site.location))
            yield from self._at_start(run, site)
        for site in filter(_is_off, run.facts(TrainedUnits)):
            has_data = site.count >= (FEWEST_ROWS if site.share > DEAD_LATER else MANY_ROWS)
            is_new = (site.layer, site.location) not in dead
            if is_new and has_data and site.units >= MANY_UNITS and not run.poor_batch:
                hint = "an update pushed them off: a rate that is too high, or large raw inputs."
                yield self._finding(run, site, hint, step=run.indices[-1])

    def _at_start(self, run: Evidence, site: Units) -> Iterator[Finding]:
        hint = "a negative bias, or weights whose sign opposes that of their inputs."
        finding = self._finding(run, site, hint, step=run.indices[0])
        by_a_margin = site.peak_mean < -MARGIN * site.peak_spread and site.units > 3
        if site.count < FEWEST_ROWS or run.poor_batch:
            yield replace(finding, level="note", message=f"{finding.message} of this small batch")
            few = f"{site.count:.0f} rows are too few to judge {finding.layer or 'the model'}"
            yield skip(self.kind, run.poor_batch or few)
        elif site.units >= MANY_UNITS or by_a_margin:
            yield finding
        else:
            message = f"{finding.message}, as so few can be by chance"
            yield replace(finding, level="note", message=message)

    def _finding(self, run: Evidence, site: Units, hint: str, step: int) -> Finding:
        off = round(site.share * site.units)
        return run.finding(
            self.kind,
            activation_layer(run, site),
            f"{off} of {site.units} {site.function} units are off for every input",
            hint,
            step=step,
            location=site.location,
            share=site.share,
            limit=DEAD,
            units=site.units,
            rows=site.count,
        )

    def explains(self, pair: Pair) -> bool:
        facts = pair.effect.evidence
        is_fed_zeros = pair.is_after and bool(facts.get(relations.ZERO_INPUT))
        starves = pair.has_zero_gradient and (pair.is_near or is_fed_zeros)
        if pair.cause.level == "note":  # a few that are off by chance excuse only their neighbours
            return starves and facts.get(relations.STARVED, 0) <= 4
        return starves or pair.effect_is(*OF_SIGNAL)


def _is_off(site: Units) -> bool:
    """Where the input is all zeros, the cause lies earlier."""
    return site.family == "dead" and site.share > DEAD and site.peak_mean != 0
