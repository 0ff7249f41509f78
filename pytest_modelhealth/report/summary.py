"""Many tests' results as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from pytest_modelhealth.report.entries import (
    NOT_GATED,
    PARTLY_COMPARED,
    GateResult,
    Result,
    finding_from,
)
from pytest_modelhealth.report.findings import headline, note_lines, skipped_lines
from pytest_modelhealth.report.text import Style, counted, layer_name, measured

_FINDINGS = 3
_ACCEPTED = 20
_NO_LAYERS = ("data", "loss", "optimizer")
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


def comparison_of(gate: GateResult, name: Callable[[str], str] = str) -> str:
    """What became of the model, in a few words. `name` marks up a layer's."""
    layer = None if gate["layer"] is None else name(layer_name(gate["layer"]))
    if not gate["outcome"]:
        return gate["status"]
    if gate["outcome"] == "changed":
        place = f"in the {gate['layer']}" if gate["layer"] in _NO_LAYERS else f"from {layer} on"
        words = [f"changed {place}" if layer else "changed"]
        words += {"failed": [], "accepted": ["accepted"]}.get(gate["status"], ["allowed"])
    elif gate["outcome"] == "approximated":
        size = f" ({measured(gate['distance'])})" if gate["distance"] else ""
        words = [f"approximated in {layer}{size}" if layer else f"approximated{size}"]
    elif gate["status"] == PARTLY_COMPARED:
        words = [PARTLY_COMPARED]
    else:
        words = ["unchanged"]
    words += [f"{counted(gate['renamed'], 'layer')} renamed"] if gate["renamed"] else []
    return ", ".join([*words, "by value" if gate["method"] == "values" else "by bands only"])


def common_skips(results: Iterable[Result]) -> dict[tuple[str, str], int]:
    """Each kind and reason that several models share, with their number. They are said once."""
    counts = Counter(skip for result in results for skip in result["skipped"].items())
    return {skip: count for skip, count in sorted(counts.items()) if count > 1}


def skip_sentences(skips: Mapping[tuple[str, str], int]) -> list[str]:
    kinds: dict[tuple[str, int], list[str]] = {}
    for (kind, reason), count in skips.items():
        kinds.setdefault((reason, count), []).append(kind)
    return [
        f"Not checked in {counted(count, 'model')}: {', '.join(alike)}: {reason}"
        for (reason, count), alike in kinds.items()
    ]


def summary_lines(
    tests: Mapping[str, tuple[str, Result]], remarks: Sequence[str], style: Style
) -> list[str]:
    """`tests` maps each test id to its outcome and result. Their order does not matter."""
    gates = {name: gate for name, (_, one) in sorted(tests.items()) if (gate := one["gate"])}
    lines = _overview(gates, style)
    common = {} if style.complete else common_skips(result for _, result in tests.values())
    for test_id, (outcome, result) in sorted(tests.items()):
        label = style.paint(outcome.upper(), _COLOURS.get(outcome, "yellow"))
        lines += [f"{label} {style.plain(test_id)}", *_details(result, common, style)]
    lines += [line for text in (*skip_sentences(common), *remarks) for line in style.wrap(text)]
    if ungated := [gate for gate in gates.values() if gate["status"] == NOT_GATED]:
        lines += style.wrap(f"{counted(len(ungated), 'model')} not gated. {ungated[0]['message']}")
    unhealthy = sum(bool(result["findings"]) for _, result in tests.values())
    tally = f"{len(tests) - unhealthy:,} with no finding, {unhealthy:,} with findings"
    return [*lines, f"{counted(len(tests), 'model')} examined: {tally}."]


def _overview(gates: Mapping[str, GateResult], style: Style) -> list[str]:
    """A line for each model, never wrapped. There is none to write if no model was compared."""
    if not any(gate["outcome"] or "trailer" in gate for gate in gates.values()):
        return []
    width = max((len(name) for name in gates if len(name) < style.width * 0.6), default=0)
    lines = (f"{name.ljust(width)}   {comparison_of(gate)}" for name, gate in gates.items())
    return [*map(style.plain, lines), ""]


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


def _details(result: Result, said: Collection[tuple[str, str]], style: Style) -> list[str]:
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
    notes = map(finding_from, result["notes"])
    lines += note_lines([note for note in notes if headline(note) not in accepted], inner)
    lines += skipped_lines(dict(x for x in result["skipped"].items() if x not in said), inner)
    return [f"  {line}" for line in lines]
