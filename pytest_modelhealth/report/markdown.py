"""The report as a pull-request comment. All of the user's text is in code, where it stays text."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from functools import partial

from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.report.changes import HEADINGS
from pytest_modelhealth.report.entries import (
    ACCEPT,
    ACCEPT_BY_TRAILER,
    NOT_COMPARED,
    PARTLY_COMPARED,
    Entry,
    GateResult,
    detail_of,
    tally,
    worst_first,
)
from pytest_modelhealth.report.findings import headline, waiver
from pytest_modelhealth.report.summary import (
    common_skips,
    comparison_of,
    describe,
    gate_line,
    skip_sentences,
)
from pytest_modelhealth.report.text import Style, counted, layer_name

_MOST_CHARACTERS = 60_000  # GitHub refuses a comment of more than 65,536
_LONGEST_TEXT = 2_000
_TESTS, _FINDINGS, _NOTES, _ROWS = 50, 8, 6, 15
_STYLE = Style(ascii=False)


def markdown_report(entries: Sequence[Entry], remarks: Sequence[str] = ()) -> str:
    ordered = worst_first(entries)
    blocks = [f"## Model health: {tally(entries)}", _overview(ordered), *map(_text, remarks)]
    common = common_skips(entry.result for entry in entries if entry.result)
    ending = _folded("Not checked", list(map(_text, skip_sentences(common)[:_ROWS])))
    sections = [section for entry in ordered if (section := _section(entry, common))]
    room = _MOST_CHARACTERS - sum(map(len, [*blocks, ending]))
    for index, section in enumerate(sections):
        room -= len(section) + 2
        if room < 0:
            left = counted(len(sections) - index, "more test")
            blocks.append(
                f"The details of {left} are left out. The HTML and JSON reports have all."
            )
            break
        blocks.append(section)
    return "\n\n".join(filter(None, [*blocks, ending])) + "\n"


def _overview(entries: Sequence[Entry]) -> str:
    rows = [
        [
            _code(entry.nodeid, 200),
            f"**{entry.outcome}**" if entry.is_bad else entry.outcome,
            comparison_of(entry.gate, partial(_code, longest=200)) if entry.gate else "off",
            next(
                (f"{one.kind} in {_code(layer_name(one.layer), 200)}" for one in entry.findings), ""
            ),
        ]
        for entry in entries[:_TESTS]
    ]
    rest = len(entries) - len(rows)
    table = _table(("test", "outcome", "gate", "first finding"), rows) if rows else ""
    return table + (f"\n\nAnd {counted(rest, 'more test')}." if rest else "")


def _section(entry: Entry, said: Collection[tuple[str, str]]) -> str:
    """Nothing for a test that passed with nothing to add."""
    findings, remarks = entry.findings, _remarks(entry, said)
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
    if entry.gate and entry.gate["status"] == "failed":
        blocks.append(_advice(entry.gate))
    if entry.error:
        blocks.append(_fenced(entry.error))
    return "\n\n".join(filter(None, [*blocks, _folded("Notes", remarks)]))


def _folded(title: str, lines: Sequence[str]) -> str:
    items = "\n".join(f"- {line}" for line in lines)
    return f"<details><summary>{title}</summary>\n\n{items}\n\n</details>" if lines else ""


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


def _advice(gate: GateResult) -> str:
    if "trailer" in gate:
        return f"{ACCEPT_BY_TRAILER}\n\n{_fenced(gate['trailer'])}"
    return f"To accept the change, run `{ACCEPT}` and commit {_code(gate['baseline'])}."


def _remarks(entry: Entry, said: Collection[tuple[str, str]]) -> list[str]:
    if not entry.result:
        return []
    remarks = [headline(note) for note in entry.notes[:_NOTES]]
    if rest := len(entry.notes[_NOTES:]):
        remarks.append(f"And {counted(rest, 'more note')}.")
    skips = (skip for skip in entry.result["skipped"].items() if skip not in said)
    remarks += [f"Not checked: {kind}: {why}" for kind, why in skips]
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
