"""Trainable tensors that the optimizer cannot see."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.dump.finding import Finding

_HELD = (
    "a plain list or dict in place of nn.ModuleList or nn.ModuleDict, or a tensor that is "
    "not an nn.Parameter, as after Parameter(...).to(...)."
)
_HELD_IN_THINC = "a layer is called, but is missing from Model(..., layers=[...])."
_BUILT = "a layer is built inside forward, so it is new and random on every call."


def check(evidence: Evidence) -> Iterator[Finding]:
    listing = evidence.worded("model.parameters()", thinc="model.walk()")
    groups = defaultdict(list)
    for stray in evidence.probes("strays"):
        groups[stray["holder"] or stray["layer"], bool(stray["holder"])].append(stray)
    for (layer, is_held), strays in groups.items():
        values = sum(stray["size"] for stray in strays)
        yield evidence.finding(
            "unregistered",
            layer,
            f"{values:,} trainable values are used but are not in {listing}",
            evidence.worded(_HELD, thinc=_HELD_IN_THINC) if is_held else _BUILT,
            location=strays[0]["location"],
            tensors=len(strays),
            values=values,
        )
