"""Annotations for GitHub Actions, which show a finding on its line in the pull request."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pytest_modelhealth.report.entries import Entry, worst_first
from pytest_modelhealth.report.findings import finding_lines
from pytest_modelhealth.report.text import Style, layer_name

_STYLE = Style(width=120)


def error_commands(entries: Sequence[Entry], root: Path, workspace: Path) -> Iterator[str]:
    """A finding with no line in the repository goes on the line of its test."""
    for entry in worst_first(entry for entry in entries if entry.is_bad):
        own_place = _place(entry.location, root, workspace)
        for finding in entry.findings:
            place = _place(finding.location, root, workspace) or own_place
            title = f"{finding.kind} in {layer_name(finding.layer)}"
            yield _command(place, title, [*finding_lines(finding, _STYLE), f"In {entry.nodeid}"])
        if entry.error:
            yield _command(own_place, entry.nodeid, entry.error.splitlines())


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
