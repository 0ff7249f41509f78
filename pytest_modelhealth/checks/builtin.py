"""The built-in checks, behind the same hook as a user's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from pytest_modelhealth.checks import (
    collapse,
    dependence,
    initial_loss,
    loops,
    losses,
    ranks,
    scales,
    stability,
    symmetry,
    units,
    unregistered,
)
from pytest_modelhealth.checks.evidence import Evidence, skip
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.ranks import whole
from pytest_modelhealth.dump.records import Record
from pytest_modelhealth.hookspecs import hookimpl

if TYPE_CHECKING:
    from pytest_modelhealth.dump.analyzer import DumpAnalyzer

Check = Callable[[Evidence], Iterator[Finding]]
# These need a first step with real numbers in it.
_OF_NUMBERS: dict[str, Check] = {
    "not-updated": loops.not_updated,
    "vanishing-gradient": scales.vanishing,
    "exploding": scales.exploding,
    "dead-units": units.dead,
    "saturated-units": units.saturated,
    "symmetric-init": symmetry.check,
    "collapsed-output": collapse.check,
    "unstable-step": stability.check,
    "initial-loss": initial_loss.check,
}
_OF_STRUCTURE: tuple[Check, ...] = (
    loops.no_gradient,
    loops.uncleared,
    unregistered.check,
    losses.misuse,
    dependence.leaks,
    dependence.nondeterminism,
)


@hookimpl
def pytest_modelhealth_check(dump: DumpAnalyzer) -> list[Finding]:
    record = whole(dump)
    wanted = record.header.run.checks
    if wanted == []:
        return []
    results = _results(Evidence(record), dump._records)
    return [result for result in results if wanted is None or result.kind in wanted]


def _results(evidence: Evidence, records: Sequence[Record]) -> Iterator[Finding]:
    broken = list(ranks.nonfinite_by_rank(evidence, records))
    yield from broken
    yield from ranks.divergence(evidence, records)
    is_void = any(one.step == evidence.indices[0] and one.layer != "optimizer" for one in broken)
    for kind, check in _OF_NUMBERS.items():
        if is_void:
            yield skip(kind, "the run has NaN or Inf in it")
        elif evidence.probes("magnified") and kind not in ("not-updated", "symmetric-init"):
            yield skip(kind, "the inputs were made large on purpose")
        else:
            yield from check(evidence)
    for check in _OF_STRUCTURE:
        yield from check(evidence)
    for kind, reason in evidence.header.skipped.items():
        yield skip(kind, reason)
