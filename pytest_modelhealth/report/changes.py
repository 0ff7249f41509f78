"""The gate's causes as findings, each with its before-and-after table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.checks.verdict import with_source
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import common_ancestor, is_under, lineage, parent_of
from pytest_modelhealth.dump.records import Record
from pytest_modelhealth.gate.causes import Cause, Change, Row
from pytest_modelhealth.report import text
from pytest_modelhealth.report.text import Style, counted

HEADINGS = ("layer", "measure", "before", "after", "change", "allowed")
_ROWS = 10
_SYMPTOMS = 50


def findings_of(causes: Sequence[Cause], record: Record | None, style: Style) -> list[Finding]:
    """One finding for all causes of a sort. The `record` of the new code gives source lines."""
    evidence = Evidence(record) if record else None
    sorts: dict[Change, list[Cause]] = {}
    for cause in causes:
        sorts.setdefault(cause.change, []).append(cause)
    return [_finding(alike, evidence, style) for alike in sorts.values()]


def rows_of(causes: Sequence[Cause]) -> list[Row]:
    """Each cause's own row comes before any that only follows from one."""
    own = [row for cause in causes for row in cause.rows[:1]]
    return list(dict.fromkeys(own + [row for cause in causes for row in cause.rows]))


def change_table(rows: Sequence[Row], style: Style) -> list[str]:
    shown = rows[: style.cap(_ROWS)]
    columns = max(column for row in shown for column, cell in enumerate(row) if cell)
    cells = [text.Row(row.layer, row[1 : columns + 1]) for row in shown]
    lines = text.Grid(HEADINGS[1 : columns + 1], cells, style).lines()
    if rest := len(rows) - len(shown):
        lines.append(f"  {counted(rest, 'more row')} changed; {style.see_all}.")
    return lines


def _finding(alike: list[Cause], evidence: Evidence | None, style: Style) -> Finding:
    cause, *rest = alike
    headline = cause.message + (f"; likewise {counted(len(rest), 'more layer')}" if rest else "")
    table = change_table(rows_of(alike), replace(style, width=100))
    finding = Finding(
        cause.kind,
        cause.layer,
        message="\n".join([headline, *table]),
        hint=cause.change.value,
        evidence=cause.evidence,
        symptoms=tuple(one.finding() for one in rest[:_SYMPTOMS]),
    )
    if evidence is None:
        return finding
    step = evidence.indices[-1 if cause.is_late else 0] if cause.kind == "drift" else None
    location = cause.location or evidence.location_of(_site(cause, evidence))
    step = cause.step if cause.by_value else step
    return with_source(replace(finding, step=step, location=location), evidence.header)


def _site(cause: Cause, evidence: Evidence) -> str:
    """For a change between two layers, the last call that the user's code around both made."""
    if cause.successor is None:
        return cause.layer
    around, nodes = common_ancestor([cause.layer, cause.successor]), evidence.nodes
    for path in reversed(list(lineage(cause.layer))):
        if path != around and is_under(path, around):
            both = nodes.get(parent_of(path)), nodes.get(path)
            if all(node and node.definition for node in both):
                return path
    return cause.layer
