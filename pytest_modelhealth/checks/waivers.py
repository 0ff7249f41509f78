"""`Allow`: findings that the user has accepted."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pytest_modelhealth.checks import Allow
from pytest_modelhealth.dump.finding import Finding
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
    paths = ("loss", "optimizer", *header.nodes, *header.parameters)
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
