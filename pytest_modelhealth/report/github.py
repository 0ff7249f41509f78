"""Annotations for GitHub Actions, which show a finding on its line in the pull request."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from pytest_modelhealth.checks import GATE_KINDS
from pytest_modelhealth.report.entries import ACCEPT_BY_TRAILER, Entry, worst_first
from pytest_modelhealth.report.findings import finding_lines
from pytest_modelhealth.report.text import Style, layer_name

_STYLE = Style(width=120)
_MOST = 10  # GitHub shows no more errors of one step
_MOST_FOLDED = 40


class _Annotation(NamedTuple):
    place: dict[str, str]
    title: str
    lines: list[str]
    brief: str = ""  # where it has no room of its own


def error_commands(entries: Sequence[Entry], root: Path, workspace: Path) -> list[str]:
    """Each test's first finding comes before any test's second. The last lists what has no room."""
    tests = (_annotations(entry, root, workspace) for entry in worst_first(entries) if entry.is_bad)
    found = [one for row in zip_longest(*tests) for one in row if one]
    if len(found) > _MOST:
        rest = found[_MOST - 1 :]
        lines = [one.brief for one in rest[:_MOST_FOLDED]]
        lines.append("The job summary has the details.")
        found[_MOST - 1 :] = [_Annotation({}, f"{len(rest):,} more failures", lines)]
    return [_command(one.place, one.title, one.lines) for one in found]


def _annotations(entry: Entry, root: Path, workspace: Path) -> Iterator[_Annotation]:
    """A finding with no line in the repository goes on the line of its test."""
    own_place = _place(entry.location, root, workspace)
    trailer = entry.gate.get("trailer") if entry.gate else None
    for finding in entry.findings:
        place = _place(finding.location, root, workspace) or own_place
        lines = [*finding_lines(finding, _STYLE), f"In {entry.nodeid}"]
        lines += [ACCEPT_BY_TRAILER, trailer] if trailer and finding.kind in GATE_KINDS else []
        title = f"{finding.kind} in {layer_name(finding.layer)}"
        yield _Annotation(place, title, lines, f"{entry.nodeid}: {title}")
    if entry.error:
        lines = entry.error.splitlines()
        yield _Annotation(own_place, entry.nodeid, lines, f"{entry.nodeid}: {lines[0]}")


def _place(location: str | None, root: Path, workspace: Path) -> dict[str, str]:
    file, _, line = (location or "").rpartition(":")
    path = Path(os.path.realpath(root / file))
    top = os.path.realpath(workspace)
    if not line.isdecimal() or not path.is_relative_to(top) or "site-packages" in path.parts:
        return {}
    return {"file": path.relative_to(top).as_posix(), "line": line}


def _command(place: dict[str, str], title: str, lines: list[str]) -> str:
    fields = (
        f"{name}={_escaped(value).replace(':', '%3A').replace(',', '%2C')}"
        for name, value in {**place, "title": title}.items()
    )
    return f"::error {','.join(fields)}::{_escaped(chr(10).join(lines))}"


def _escaped(text: str) -> str:
    return _STYLE.plain(text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A"))
