"""Sorts what the checks gave into findings, notes and skipped kinds.

One bug is one finding: its cause comes first, with what follows from it as its symptoms.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pytest_modelhealth.checks import CHECK_KINDS, GATE_KINDS, Allow
from pytest_modelhealth.checks.evidence import Evidence, unnumbered
from pytest_modelhealth.checks.registry import all_checks
from pytest_modelhealth.checks.relations import Pair
from pytest_modelhealth.dump.finding import Finding, Verdict
from pytest_modelhealth.dump.names import covers, entries, is_exclusion, selects
from pytest_modelhealth.dump.records import Header

Waiver = Mapping[str, Any]  # kind, layers (a list of globs) and reason, as a dump holds them


def describe_waivers(allows: Iterable[Allow], header: Header) -> list[dict[str, Any]]:
    """Waivers as plain data. A class or a regex becomes the paths that it picks."""

    def globs(selector: Any) -> list[str]:
        if isinstance(selector, str):
            return [selector]
        if isinstance(selector, list | tuple | set | frozenset):
            found = sorted({glob for one in selector for glob in globs(one)})
            # Exclusions with nothing left beside them would mean everything else.
            is_emptied = all(map(is_exclusion, found)) and not all(
                map(is_exclusion, entries(selector))
            )
            return [] if is_emptied else found
        paths = [
            name for name, node in header.nodes.items() if selects(selector, name, node.classes)
        ]
        return paths + [name for name in header.parameters if selects(selector, name)]

    return [{"kind": one.kind, "layers": globs(one.layers), "reason": one.reason} for one in allows]


def apply_waivers(
    findings: Sequence[Finding], waivers: Sequence[Waiver], header: Header | None = None
) -> tuple[list[Finding], list[Finding]]:
    """The findings that stand, and a note for each one waived and each waiver not needed."""
    standing, notes, used = [], [], set()
    for finding in findings:
        covering = _covering(finding, waivers)
        used.update(covering)
        if covering:
            message = f"allowed ({waivers[covering[0]]['reason']}): {finding.message}"
            notes.append(replace(finding, level="note", message=message))
        else:
            standing.append(finding)
    for index, waiver in enumerate(waivers):
        if index not in used:
            layers = ", ".join(waiver["layers"]) or "no layer"
            is_astray = header is not None and _matches_nothing(waiver, header)
            state = "matches no layer" if is_astray else "is no longer needed"
            message = f"the Allow for {layers} {state} ({waiver['reason']})"
            layer = "" if layers == "**" else next(iter(waiver["layers"]), "")
            notes.append(Finding(waiver["kind"], layer, message=message, level="note"))
    return standing, notes


def is_covered(finding: Finding, waivers: Sequence[Waiver]) -> bool:
    return bool(_covering(finding, waivers))


def _matches_nothing(waiver: Waiver, header: Header) -> bool:
    paths = ("data", "loss", "optimizer", *header.nodes, *header.parameters)
    return not any(selects(waiver["layers"], path) for path in paths)


def _covering(finding: Finding, waivers: Sequence[Waiver]) -> list[int]:
    """A finding that lists the layers it starves is also covered once all of those are."""

    def over(layer: str) -> list[int]:
        return [
            index
            for index, waiver in enumerate(waivers)
            if waiver["kind"] == finding.kind and covers(waiver["layers"], layer)
        ]

    victims = [over(one.layer) for one in finding.symptoms if one.kind == finding.kind]
    return over(finding.layer) or [i for one in victims for i in one if all(victims)]


def verdict_of(results: Sequence[Finding], run: Evidence) -> Verdict:
    header = run.header
    skipped: dict[str, str] = {}
    for result in results:
        if result.level == "skipped":
            skipped.setdefault(result.kind, result.message)
    folded = _fold([result for result in results if result.level != "skipped"], run)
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
    notes = _gather_repeats([one for one in folded if one.level == "note"], header)
    return Verdict(
        tuple(with_source(one, header) for one in _gather_repeats(findings, header)),
        tuple(with_source(one, header) for one in (*waived, *notes)),
        skipped,
    )


def with_source(finding: Finding, header: Header) -> Finding:
    return replace(finding, source=finding.source or header.sources.get(finding.location or ""))


def _fold(results: Sequence[Finding], run: Evidence) -> list[Finding]:
    """Each result with its symptoms under it, root causes first."""
    checks = {check.kind: check for check in reversed(all_checks())}  # a kind's first one ranks it

    def rank(one: Finding) -> tuple[float, float]:
        if one.kind not in checks:
            return math.inf, 0
        return checks[one.kind].order, run.start_of(one.layer)

    ordered = sorted(results, key=rank)
    cause_of: dict[int, Finding] = {}

    def root(one: Finding) -> Finding:
        while id(one) in cause_of:
            one = cause_of[id(one)]
        return one

    def explains(cause: Finding, effect: Finding) -> bool:
        pair, own = Pair(run, cause, effect), (c for c in all_checks() if c.kind == cause.kind)
        own = (check for check in own if cause.level == "finding" or check.notes_explain)
        is_new = root(cause) is not effect
        return is_new and any(check.explains(pair) for check in own) and pair.is_connected

    for effect in reversed([one for one in ordered if one.level == "finding"]):
        if cause := next((one for one in ordered if explains(one, effect)), None):
            cause_of[id(effect)] = cause
    # Whoever allows a cause has not thereby allowed the run to break.
    for one in ordered:
        if one.kind == "nonfinite" and is_covered(root(one), run.info.allow):
            cause_of.pop(id(one), None)
    symptoms: dict[int, list[Finding]] = defaultdict(list)
    for one in ordered:
        if id(one) in cause_of:
            symptoms[id(root(one))] += _flattened(one)
    return [
        checks[one.kind].with_symptoms(one, symptoms[id(one)]) if id(one) in symptoms else one
        for one in ordered
        if id(one) not in cause_of
    ]


def _gather_repeats(results: Sequence[Finding], header: Header) -> list[Finding]:
    """One line of code that fails in all of its layers, or in three or more, is one bug."""
    groups: dict[object, list[Finding]] = defaultdict(list)
    for index, one in enumerate(results):
        sort = one.kind, unnumbered(one.layer), one.location, frozenset(one.evidence)
        groups[sort if one.kind in CHECK_KINDS else index].append(one)
    if len(groups) == len(results):
        return list(results)
    instances = Counter(map(unnumbered, (*header.nodes, *header.parameters)))
    gathered = []
    for first, *rest in groups.values():
        if rest and len(rest) + 1 >= min(3, instances[unnumbered(first.layer)]):
            message = f"{first.message} (and in {len(rest)} more like it)"
            symptoms = (*first.symptoms, *(one for other in rest for one in _flattened(other)))
            gathered.append(replace(first, message=message, symptoms=symptoms))
        else:
            gathered += [first, *rest]
    return gathered


def _flattened(finding: Finding) -> list[Finding]:
    return [replace(finding, symptoms=()), *finding.symptoms]
