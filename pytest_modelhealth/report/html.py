"""The report as one HTML file. It has no script and fetches nothing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from html import escape

from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.report.changes import HEADINGS
from pytest_modelhealth.report.entries import (
    ACCEPT,
    ACCEPT_BY_TRAILER,
    Entry,
    GateResult,
    detail_of,
    tally,
    worst_first,
)
from pytest_modelhealth.report.findings import headline, waiver
from pytest_modelhealth.report.plot_data import PlotData
from pytest_modelhealth.report.plots import depth_plot, loss_plot
from pytest_modelhealth.report.summary import comparison_of, describe, gate_line
from pytest_modelhealth.report.text import Style, counted, layer_name

_FEW_TESTS = 3  # with more, those that passed start folded
_CSS = """
:root { color-scheme: light dark; --ink: #1f2430; --soft: #5d6675; --page: #fff; --box: #f4f6f9;
  --rule: #dde2ea; --bad: #c62828; --good: #1b7a3d; --now: #1d5fb8; --band: #7fc8a0 }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ef; --soft: #9aa4b5; --page: #14171d;
  --box: #1e232c; --rule: #333b48; --bad: #ff7b72; --good: #56d17f; --now: #79b4ff } }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: var(--page);
  max-width: 1000px; margin: 20px auto; padding: 0 16px; overflow-wrap: anywhere }
h1 { font-size: 22px } h3 { font-size: 15px; margin: 18px 0 0 } p { margin: 6px 0 }
code, pre { font: 13px ui-monospace, monospace }
pre { background: var(--box); padding: 8px 10px; margin: 6px 0; overflow-x: auto }
details { border: 1px solid var(--rule); border-radius: 6px; padding: 10px 16px; margin: 12px 0 }
summary { cursor: pointer } .soft { color: var(--soft); font-size: 13px }
.bad { color: var(--bad); fill: var(--bad) } .good { color: var(--good) }
.finding { border-left: 3px solid var(--bad); padding: 1px 12px; margin: 12px 0 }
table { border-collapse: collapse; font-size: 13px; margin: 8px 0 }
th, td { text-align: left; padding: 3px 20px 3px 0; border-bottom: 1px solid var(--rule) }
svg { max-width: 100%; font-size: 11px } text { fill: var(--soft) }
.grid { stroke: var(--rule) } .band { fill: var(--band); opacity: .4 }
.usual { stroke: var(--good); fill: none } .line { stroke: var(--now); fill: none; opacity: .5 }
.dot { fill: var(--now) } .outside { fill: var(--bad) } .absent { fill: var(--rule) }
.culprit { fill: var(--bad); opacity: .18 }
"""
_HEAD = f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Model health</title><style>{_CSS}</style></head><body>"""


def html_report(entries: Sequence[Entry], remarks: Sequence[str] = ()) -> str:
    unfold_all = len(entries) <= _FEW_TESTS
    tests = (_test(entry, unfolded=unfold_all or entry.is_bad) for entry in worst_first(entries))
    parts = [_HEAD, f"<h1>Model health: {tally(entries)}</h1>", *map(_aside, remarks), *tests]
    return Style(ascii=False).plain("\n".join([*parts, "</body></html>\n"]))


def _test(entry: Entry, *, unfolded: bool) -> str:
    mood = "bad" if entry.is_bad else "good" if entry.outcome == "passed" else "soft"
    title = f'<b class="{mood}">{entry.outcome.upper()}</b> {_code(entry.nodeid)}'
    title += f" {escape(comparison_of(entry.gate))}" if entry.gate else ""
    parts = [f"<details{' open' if unfolded else ''}><summary>{title}</summary>"]
    if entry.result:
        gate = f" {gate_line(entry.gate)}" if entry.gate else ""
        parts.append(_aside(f"{describe(entry.result)}.{gate}"))
    parts += map(_finding, entry.findings)
    if entry.error:
        parts.append(f"<pre>{escape(entry.error)}</pre>")
    if entry.plots:
        parts += _plots(entry.plots)
    parts += (_aside(f"Accepted: {one}") for one in (entry.gate["accepted"] if entry.gate else ()))
    if entry.gate and entry.gate["changes"]:
        parts += _changes(entry.gate)
    if entry.gate and entry.gate["status"] == "failed":
        parts.append(_advice(entry.gate))
    parts += (_aside(f"Note: {headline(note)}") for note in entry.notes)
    if entry.result:
        parts += (_aside(f"Not checked: {k}: {why}") for k, why in entry.result["skipped"].items())
        parts += (_aside(f"Inferred {k}: {what}") for k, what in entry.result["inferred"].items())
    return "\n".join([*parts, "</details>"])


def _finding(finding: Finding) -> str:
    parts = [f"<p><b>{escape(headline(finding))}</b></p>"]
    if detail := detail_of(finding):
        parts.append(f"<pre>{escape(detail)}</pre>")
    if finding.location:
        place = f'<span class="soft">{escape(finding.location)}</span>'
        parts.append(f"<pre>{place}   {escape(finding.source or '')}</pre>")
    if finding.hint:
        parts.append(f"<p>Likely cause: {escape(finding.hint)}</p>")
    parts.append(f'<p class="soft">If intended: {_code(waiver(finding))}</p>')
    return f'<div class="finding">{"".join(parts)}</div>'


def _plots(data: PlotData) -> Iterator[str]:
    if layers := data["layers"]:
        caption = "Layers in running order: above at the first step, below as a heat map by step."
        if any(layer["band"] for layer in layers):
            caption += (
                " Green is the baseline's band. A dot is this code over "
                f"{counted(data['seeds'], 'seed')}, and is red outside the band."
            )
        if len(layers) < data["layers_in_all"]:
            caption += f" {len(layers)} of {data['layers_in_all']:,} layers are drawn."
        yield f"<h3>Gradient norm by depth</h3>{_aside(caption)}{depth_plot(data)}"
    if data["loss"]:
        yield f"<h3>Loss</h3>{loss_plot(data['loss'])}"


def _changes(gate: GateResult) -> Iterator[str]:
    def row(tag: str, cells: Iterable[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in cells)}</tr>"

    rows = (row("td", [_code(layer_name(x)), *map(escape, rest)]) for x, *rest in gate["changes"])
    yield f"<h3>What changed</h3><table>{row('th', HEADINGS)}{''.join(rows)}</table>"
    if gate["changes_left_out"]:
        yield _aside(f"{counted(gate['changes_left_out'], 'more row')} changed.")


def _advice(gate: GateResult) -> str:
    if "trailer" in gate:
        return f"<p>{ACCEPT_BY_TRAILER}</p><pre>{escape(gate['trailer'])}</pre>"
    return f"<p>To accept the change, run {_code(ACCEPT)} and commit {_code(gate['baseline'])}.</p>"


def _aside(text: str) -> str:
    return f'<p class="soft">{escape(text)}</p>'


def _code(text: str) -> str:
    return f"<code>{escape(text)}</code>"
