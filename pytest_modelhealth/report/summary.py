"""Many tests' results as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from pytest_modelhealth.report.entries import NOT_GATED, GateResult, Result, finding_from
from pytest_modelhealth.report.findings import headline, note_lines, skipped_lines
from pytest_modelhealth.report.text import Style, counted

_FINDINGS = 3
_ACCEPTED = 20
_COLOURS = {"passed": "green", "failed": "red"}


def describe(result: Result) -> str:
    """What ran: "GPT, 1,024 parameters, 3 steps on cpu, seed 0"."""
    parts = [
        " + ".join(result["models"]),
        counted(result["parameters"], "parameter"),
        f"{counted(result['steps'], 'step')} on {result['device']}",
        "" if result["seed"] is None else f"seed {result['seed']}",
    ]
    return ", ".join(filter(None, parts))


def gate_line(gate: GateResult) -> str:
    return f"Gate: {gate['status']}. {gate['message']}"


def summary_lines(tests: Mapping[str, tuple[str, Result]], style: Style) -> list[str]:
    """`tests` maps each test id to its outcome and result. Their order does not matter."""
    lines = []
    for test_id, (outcome, result) in sorted(tests.items()):
        label = style.paint(outcome.upper(), _COLOURS.get(outcome, "yellow"))
        lines += [f"{label} {style.plain(test_id)}", *_details(result, style)]
    gates = [gate for _, result in tests.values() if (gate := result["gate"])]
    if ungated := [gate for gate in gates if gate["status"] == NOT_GATED]:
        lines += style.wrap(f"{counted(len(ungated), 'model')} not gated. {ungated[0]['message']}")
    unhealthy = sum(bool(result["findings"]) for _, result in tests.values())
    tally = f"{len(tests) - unhealthy:,} with no finding, {unhealthy:,} with findings"
    return [*lines, f"{counted(len(tests), 'model')} examined: {tally}."]


def device_lines(tests: Mapping[str, tuple[str, Result]], style: Style) -> list[str]:
    """A sentence for each device that tests asked for and did not get."""
    moves = Counter((one["requested_device"], one["device"]) for _, one in tests.values())
    return [
        style.paint(line, "yellow")
        for (wanted, used), count in sorted(moves.items())
        if wanted.partition(":")[0] != used.partition(":")[0]
        for line in style.wrap(
            f"{wanted} is missing: {counted(count, 'test')} ran on the {used.upper()} "
            f"(--modelhealth-missing-device={used})."
        )
    ]


def restored_lines(tests: Mapping[str, tuple[str, Result]], style: Style) -> list[str]:
    """What `train=` put back. A passing test prints nothing, and this concerns the user's files."""
    return [
        line
        for test_id, (_, result) in sorted(tests.items())
        for note in result["notes"]
        if note["kind"] == "restored-files"
        for line in style.wrap(f"{test_id}: {note['message']}")
    ]


def _details(result: Result, style: Style) -> list[str]:
    inner = replace(style, width=style.width - 2)
    findings = result["findings"]
    shown = findings[: style.cap(_FINDINGS)]
    gate = result["gate"]
    if gate and gate["status"] == NOT_GATED:  # the advice follows once, for all
        lines = inner.wrap(f"{describe(result)}, {NOT_GATED}")
    else:
        lines = inner.wrap(describe(result)) + (inner.wrap(gate_line(gate)) if gate else [])
    accepted = gate["accepted"] if gate else []
    listed = accepted[: style.cap(_ACCEPTED)]
    lines += [line for one in listed for line in inner.wrap(f"Accepted: {one}")]
    if rest := len(accepted) - len(listed):
        lines.append(f"{counted(rest, 'more change')}; {style.see_all}.")
    lines += [line for one in shown for line in inner.wrap(headline(finding_from(one)))]
    if rest := len(findings) - len(shown):
        lines.append(f"{counted(rest, 'more finding')}; {style.see_all}.")
    lines += note_lines([finding_from(note) for note in result["notes"]], inner)
    lines += skipped_lines(result["skipped"], inner)
    return [f"  {line}" for line in lines]
