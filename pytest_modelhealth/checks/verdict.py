"""Sorts what the checks gave into findings, notes and skipped kinds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pytest_modelhealth.checks.causes import Causes
from pytest_modelhealth.checks.waivers import apply_waivers
from pytest_modelhealth.dump.finding import CHECK_KINDS, GATE_KINDS, Finding, Verdict
from pytest_modelhealth.dump.records import Header


def verdict_of(results: Sequence[Finding], header: Header) -> Verdict:
    skipped: dict[str, str] = {}
    for result in results:
        if result.level == "skipped":
            skipped.setdefault(result.kind, result.message)
    causes = Causes(header)
    folded = causes.fold([result for result in results if result.level != "skipped"])
    # A waiver counts as unneeded only where its check really ran. The gate applies its own.
    wanted = CHECK_KINDS if header.run.checks is None else header.run.checks
    found = {one.kind for one in folded if one.level == "finding"}
    waivers = [
        waiver
        for waiver in header.run.allow
        if (kind := waiver["kind"]) in found
        or (kind not in (*GATE_KINDS, *skipped) and (kind in wanted or kind not in CHECK_KINDS))
    ]
    findings, waived = apply_waivers(
        [one for one in folded if one.level == "finding"], waivers, header
    )
    notes = causes.gather_repeats([one for one in folded if one.level == "note"])
    return Verdict(
        tuple(with_source(one, header) for one in causes.gather_repeats(findings)),
        tuple(with_source(one, header) for one in (*waived, *notes)),
        skipped,
    )


def with_source(finding: Finding, header: Header) -> Finding:
    return replace(finding, source=finding.source or header.sources.get(finding.location or ""))
