"""Units that are dead or saturated."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pytest_modelhealth.checks.evidence import Evidence, skip
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import is_under

DEAD = 0.9
FEWEST_ROWS = 8
# With fewer units, all can fall on the off side by chance. Then they must be off by a margin.
MANY_UNITS, MARGIN = 24, 2.0
SATURATED = 0.6
FEWEST_VALUES = 16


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
