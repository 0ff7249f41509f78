"""Units, and whole layers, that are copies of each other and stay so."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import common_ancestor, parent_of

SYMMETRIC = 0.5


def check(evidence: Evidence) -> Iterator[Finding]:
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
