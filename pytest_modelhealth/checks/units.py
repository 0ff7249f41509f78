"""Units that are dead, saturated or identical, and outputs that ignore the input."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pytest_modelhealth.checks.evidence import Evidence, skip
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import common_ancestor, is_under, parent_of

DEAD = 0.9
FEWEST_ROWS = 8
# With fewer units, all can fall on the off side by chance. Then they must be off by a margin.
MANY_UNITS, MARGIN = 24, 2.0
SATURATED = 0.6
FEWEST_VALUES = 16
SYMMETRIC = 0.5
COLLAPSED = 3e-5
SUDDEN_COLLAPSE = 0.02


def dead(evidence: Evidence) -> Iterator[Finding]:
    for site in evidence.probes("units"):
        if site["family"] != "dead" or site["share"] <= DEAD:
            continue
        if site["peak_mean"] == 0:
            continue  # its input is all zeros, so the cause lies earlier
        units, layer = site["units"], _layer(evidence, site)
        off = round(site["share"] * units)
        message = f"{off} of {units} {site['function']} units are off for every input"
        by_a_margin = site["peak_mean"] < -MARGIN * site["peak_spread"] and units > 3
        has_data = site["count"] >= FEWEST_ROWS and not evidence.poor_batch
        finding = evidence.finding(
            "dead-units",
            layer,
            message,
            "a negative bias, or weights whose sign opposes that of their inputs.",
            location=site["location"],
            share=site["share"],
            limit=DEAD,
            units=units,
            rows=site["count"],
        )
        if has_data and (units >= MANY_UNITS or by_a_margin):
            yield finding
        elif has_data:
            yield replace(finding, level="note", message=f"{message}, as so few can be by chance")
        else:
            yield replace(finding, level="note", message=f"{message} of this small batch")
            few = f"{site['count']:.0f} rows are too few to judge {layer or 'the model'}"
            yield skip("dead-units", evidence.poor_batch or few)


def saturated(evidence: Evidence) -> Iterator[Finding]:
    kind = "saturated-units"
    for site in evidence.probes("units"):
        if site["family"] == "dead" or site["share"] <= SATURATED:
            continue
        is_softmax = site["family"] == "one-hot"
        layer = site["layer"] if is_softmax else _layer(evidence, site)
        message = (
            f"{site['function']} is one-hot in {site['share']:.0%} of its rows"
            if is_softmax
            else f"{site['function']} is saturated for {site['share']:.0%} of its inputs"
        )
        if site["count"] < FEWEST_VALUES / (2 if is_softmax else 1):
            yield skip(
                kind, f"{site['count']:.0f} values are too few to judge {layer or 'the model'}"
            )
        elif site["share_at_unit_scale"] <= SATURATED:
            yield evidence.note(kind, layer, f"{message}, only because its input is large")
        else:
            yield evidence.finding(
                kind,
                layer,
                message,
                "the scores are too large, as when the factor 1/sqrt(d) is missing or inverted."
                if is_softmax
                else "its inputs are not normalised, or its weights or bias are too large.",
                location=site["location"],
                share=site["share"],
                limit=SATURATED,
            )


def _layer(evidence: Evidence, site: dict[str, Any]) -> str:
    """The activation's own module. For a plain call, the layer that feeds it, if there is one."""
    layer, sources = str(site["layer"]), site["sources"]
    node = evidence.nodes.get(layer)
    if node and not node.is_leaf and len(sources) == 1 and is_under(sources[0], layer):
        return str(sources[0])
    return layer


def symmetric(evidence: Evidence) -> Iterator[Finding]:
    if not evidence.poor_batch:
        yield from _cloned_layers(evidence)
    for probe in evidence.probes("symmetry"):
        if probe["copies"] > SYMMETRIC * probe["active"]:
            name = probe["parameter"]
            owner = evidence.module_of(name)
            yield evidence.finding(
                "symmetric-init",
                parent_of(name) if owner and owner.is_leaf and owner.name else name,
                f"{probe['copies']} of {probe['units']} units are copies and get equal gradients",
                "its weights and those of the next layer start at a constant, or are broadcast.",
                share=probe["copies"] / probe["active"],
                limit=SYMMETRIC,
            )


def _cloned_layers(evidence: Evidence) -> Iterator[Finding]:
    """Separate layers that start as copies and get the same gradients in every step."""
    by_start = defaultdict(list)
    for one in evidence.trainable:
        start = tuple(evidence.first(name, one.name, "weight") for name in ("norm", "mean"))
        if len(one.shape) > 1 and start[0] > 0 and evidence.ever_nonzero(one.name, "grad"):
            by_start[(*one.shape, *start)].append(one.name)
    reported: set[str] = set()
    for first, *others in by_start.values():
        clones = [name for name in others if _learn_alike(evidence, first, name)]
        if clones and (layer := common_ancestor([first, *clones])) not in reported:
            reported.add(layer)
            yield evidence.finding(
                "symmetric-init",
                layer or parent_of(clones[0]),
                f"{first} and {clones[0]} start as copies and get equal gradients",
                "parallel layers were made with deepcopy, or under one seed, and not drawn again.",
                copies=len(clones) + 1,
            )


def _learn_alike(evidence: Evidence, first: str, second: str) -> bool:
    return all(
        math.isclose(one, other, rel_tol=1e-5)
        for name in ("norm", "abs_mean", "min", "max")
        for one, other in zip(
            evidence.series(name, first, "grad"), evidence.series(name, second, "grad"), strict=True
        )
    )


def _is_collapsed(probe: dict[str, Any]) -> bool:
    """A start that training has left behind counts only if the samples cancelled exactly."""
    return bool(probe["spread"] < COLLAPSED and (not probe.get("at_start") or probe["cancels"]))


def collapsed(evidence: Evidence) -> Iterator[Finding]:
    probes = [probe for probe in evidence.probes("collapse") if _is_collapsed(probe)]
    for probe in [one for one in probes if not one.get("at_start")] or probes:
        operation = probe["operation"]
        yield evidence.finding(
            "collapsed-output",
            probe["layer"],
            "the prediction is the same for every sample"
            + (f"; the samples last differ before {operation}" if operation else ""),
            "a norm or softmax over an axis of size 1, a factor of zero, or a faded signal."
            if operation
            else "the output does not depend on the input at all.",
            step=evidence.indices[0 if probe.get("at_start") else -1],
            location=probe["location"],
            spread=probe["spread"],
            limit=COLLAPSED,
            sudden=probe["spread_before"] > SUDDEN_COLLAPSE,
            ignores_input=not operation,
        )
