"""The `watch=` option: watchpoint hits as findings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from pytest_modelhealth.dump.analyzer import DumpAnalyzer
from pytest_modelhealth.dump.evaluation import check_watchpoint
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import parent_of
from pytest_modelhealth.dump.ranks import whole
from pytest_modelhealth.dump.watchpoints import (
    NO_PREVIOUS_STEP,
    Watchpoint,
    WatchpointHit,
    as_watchpoints,
    table,
)
from pytest_modelhealth.errors import ModelHealthError


def watch_findings(dump: DumpAnalyzer, watchpoints: Iterable[Watchpoint]) -> list[Finding]:
    """One finding for each rule and layer. A tensor with no step to compare with is a note."""
    findings = []
    for watchpoint in as_watchpoints(watchpoints):
        # Merged ranks, so that one threshold serves a run of any size.
        outcome = check_watchpoint(DumpAnalyzer._of([whole(dump)]), watchpoint, False)
        if not outcome.checked:
            raise ModelHealthError(
                f"{watchpoint!r} compares a step with the one before, and none of its tensors "
                "was recorded in two steps in a row. Use steps=2 or more."
            )
        by_layer: dict[str, list[WatchpointHit]] = defaultdict(list)
        unchecked: list[WatchpointHit] = []
        for hit in outcome.hits:
            is_unchecked = hit.error_code == NO_PREVIOUS_STEP
            (unchecked if is_unchecked else by_layer[_layer(hit)]).append(hit)
        findings += [_finding(layer, hits) for layer, hits in by_layer.items()]
        if unchecked:
            message = _message(unchecked)
            findings.append(
                Finding("watchpoint", _layer(unchecked[0]), message=message, level="note")
            )
    return findings


def _layer(hit: WatchpointHit) -> str:
    node = hit.tensor.node
    return parent_of(node.name) if node.is_call else hit.tensor._about.owner


def _message(hits: list[WatchpointHit]) -> str:
    first = hits[0]
    headline = f"{first.watchpoint.name} on {first.tensor.name}: {first._outcome()}"
    return "\n".join([headline, *table(hits)])


def _finding(layer: str, hits: list[WatchpointHit]) -> Finding:
    first = hits[0]
    header, node = first.tensor._view.record.header, first.tensor.node._about
    evidence = {"hits": float(len(hits)), **first.get_threshold()}
    for threshold, value in (first.get_hit_detail() or {}).items():
        evidence[threshold.rpartition("_")[0]] = value
    return Finding(
        "watchpoint",
        layer,
        first.tensor.iteration,
        _message(hits),
        hint=f"the tensor is outside what watch=[{first.watchpoint!r}] accepts.",
        location=node.location,
        evidence=evidence,
        source=header.sources.get(node.location or ""),
    )
