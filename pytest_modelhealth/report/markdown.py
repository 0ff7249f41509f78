"""The report as a pull-request comment. All of the user's text is in code, where it stays text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.report.changes import HEADINGS
from pytest_modelhealth.report.entries import (
    ACCEPT,
    NOT_COMPARED,
    PARTLY_COMPARED,
    Entry,
    GateResult,
    detail_of,
    tally,
    worst_first,
)
from pytest_modelhealth.report.findings import headline, waiver
from pytest_modelhealth.report.summary import describe, gate_line
from pytest_modelhealth.report.text import Style, counted, layer_name

_MOST_CHARACTERS = 60_000  # GitHub refuses a comment of more than 65,536
_LONGEST_TEXT = 2_000
_TESTS, _FINDINGS, _NOTES, _ROWS = 50, 8, 6, 15
_STYLE = Style(ascii=False)


def markdown_report(entries: Sequence[Entry]) -> str:
    ordered = worst_first(entries)
    blocks = [f"## Model health: {tally(entries)}", _overview(ordered)]
    sections = [section for entry in ordered if (section := _section(entry))]
    room = _MOST_CHARACTERS - sum(map(len, blocks))
    for index, section in enumerate(sections):
        room -= len(section) + 2
        if room < 0:
            left = counted(len(sections) - index, "more test")
            blocks.append(
                f"The details of {left} are left out. The HTML and JSON reports have all."
            )
            break
        blocks.append(section)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _overview(entries: Sequence[Entry]) -> str:
    rows = [
        [
            _code(entry.nodeid, 200),
            f"**{entry.outcome}**" if entry.is_bad else entry.outcome,
            entry.gate["status"] if entry.gate else "off",
            next(
                (f"{one.kind} in {_code(layer_name(one.layer), 200)}" for one in entry.findings), ""
            ),
        ]
        for entry in entries[:_TESTS]
    ]
    rest = len(entries) - len(rows)
    table = _table(("test", "outcome", "gate", "first finding"), rows) if rows else ""
    return table + (f"\n\nAnd {counted(rest, 'more test')}." if rest else "")


def _section(entry: Entry) -> str:
    """Nothing for a test that passed with nothing to add."""
    findings, remarks = entry.findings, _remarks(entry)
    accepted = entry.gate["accepted"] if entry.gate else []
    if not (entry.is_bad or findings or remarks or accepted):
        return ""
    blocks = [f"### {_code(entry.nodeid)}"]
    if entry.result:
        blocks.append(_text(describe(entry.result)))
    blocks += [block for finding in findings[:_FINDINGS] for block in _finding(finding)]
    if rest := len(findings[_FINDINGS:]):
        blocks.append(f"And {counted(rest, 'more finding')}.")
    if accepted:
        blocks.append("\n".join(f"- Accepted: {_text(one)}" for one in accepted[:_ROWS]))
    if rest := len(accepted[_ROWS:]):
        blocks.append(f"And {counted(rest, 'more change')}.")
    if entry.gate and entry.gate["changes"]:
        blocks += _changes(entry.gate)
    if entry.error:
        blocks.append(_fenced(entry.error))
    if remarks:
        items = "\n".join(f"- {remark}" for remark in remarks)
        blocks.append(f"<details><summary>Notes</summary>\n\n{items}\n\n</details>")
    return "\n\n".join(blocks)


def _finding(finding: Finding) -> Iterable[str]:
    clause = finding.message.partition("\n")[0]
    yield f"**{_text(finding.kind)}** in {_code(layer_name(finding.layer))}: {_text(clause)}"
    if detail := detail_of(finding):
        yield _fenced(detail)
    if finding.location:
        yield _fenced(f"# {finding.location}\n{finding.source or ''}".rstrip(), "python")
    cause = f"Likely cause: {_text(finding.hint)} " if finding.hint else ""
    yield f"{cause}If intended: {_code(waiver(finding))}"


def _changes(gate: GateResult) -> Iterable[str]:
    shown = gate["changes"][:_ROWS]
    yield _table(HEADINGS, [[_code(layer_name(x), 200), *map(_text, rest)] for x, *rest in shown])
    if rest := len(gate["changes"]) - len(shown) + gate["changes_left_out"]:
        yield f"{counted(rest, 'more row')} changed."
    yield f"To accept the change, run `{ACCEPT}` and commit {_code(gate['baseline'])}."


def _remarks(entry: Entry) -> list[str]:
    if not entry.result:
        return []
    remarks = [headline(note) for note in entry.notes[:_NOTES]]
    if rest := len(entry.notes[_NOTES:]):
        remarks.append(f"And {counted(rest, 'more note')}.")
    remarks += [f"Not checked: {kind}: {why}" for kind, why in entry.result["skipped"].items()]
    if entry.gate and entry.gate["status"] in (NOT_COMPARED, PARTLY_COMPARED):
        remarks.append(gate_line(entry.gate))
    return list(map(_text, remarks))


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    # A table is cut at its bars first, even at those inside code.
    cells = ([re.sub(r"(\\*)\|", r"\1\1\\|", cell) for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _one_line(text: str, longest: int) -> str:
    text = _STYLE.plain(text).replace("\n", "\\n")
    return text if len(text) <= longest else f"{text[: longest // 2]}...{text[-longest // 2 :]}"


def _text(text: str) -> str:
    """A sentence that may quote names. Each word that Markdown or GitHub could act on is code."""

    def defuse(run: re.Match[str]) -> str:
        return _code(run[0])

    active = r"\S*(?:[\\`*_\[\]<>|~@#$&]|:\w+:|://|www\.)\S*"
    return re.sub(rf"{active}(?: +{active})*", defuse, _one_line(text, _LONGEST_TEXT))


def _code(text: str, longest: int = _LONGEST_TEXT) -> str:
    text = _one_line(text, longest)
    ticks = "`" * (_longest_ticks(text) + 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"{ticks}{text}{ticks}"


def _fenced(text: str, language: str = "text") -> str:
    text = _STYLE.plain(text[: 2 * _LONGEST_TEXT])
    fence = "`" * max(3, _longest_ticks(text) + 1)
    return f"{fence}{language}\n{text}\n{fence}"


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
