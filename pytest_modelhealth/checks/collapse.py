"""A prediction that ignores the input."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.dump.finding import Finding

COLLAPSED = 3e-5
ABOVE_ROUNDING = 3e-7
SUDDEN_COLLAPSE = 0.02


def _is_collapsed(probe: dict[str, Any]) -> bool:
    """A start that training has left behind counts only if the samples cancelled exactly."""
    is_sudden = probe["spread_before"] > SUDDEN_COLLAPSE
    if is_sudden and probe.get("on_offset") and probe["spread"] > ABOVE_ROUNDING:
        return False  # the samples still differ, beside a bias that dwarfs them
    return bool(probe["spread"] < COLLAPSED and (not probe.get("at_start") or probe["cancels"]))


def check(evidence: Evidence) -> Iterator[Finding]:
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
