"""Findings as text: what is wrong, where, the likely cause, and what to do about it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from pytest_modelhealth.dump.finding import Finding, Verdict
from pytest_modelhealth.report.text import Style, counted, layer_name, listed

_FINDINGS = 8
_NOTES = 4
_SYMPTOM_LAYERS = 6


def verdict_text(verdict: Verdict, inferred: Mapping[str, str], style: Style) -> str:
    """The findings, root cause first, then all that a reader needs in order to weigh them."""
    blocks = [finding_lines(one, style) for one in verdict.findings[: style.cap(_FINDINGS)]]
    if rest := verdict.findings[len(blocks) :]:
        blocks.append(style.wrap(f"{counted(len(rest), 'more finding')}; {style.see_all}."))
    blocks.append(
        [
            *note_lines(verdict.notes, style),
            *skipped_lines(verdict.skipped, style),
            *_inferred_lines(inferred, style),
        ]
    )
    return "\n\n".join("\n".join(block) for block in blocks if block)


def headline(finding: Finding) -> str:
    """One line that stands alone: kind, layer, message and step."""
    clause = finding.message.partition("\n")[0]
    text = f"{finding.kind} in {layer_name(finding.layer)}" + (f": {clause}" if clause else "")
    return text if finding.step is None else f"{text} (step {finding.step})"


def finding_lines(finding: Finding, style: Style) -> list[str]:
    lines = [style.paint(line, "red") for line in style.wrap(headline(finding), hang=4)]
    lines += [f"  {style.plain(line)}".rstrip() for line in finding.message.splitlines()[1:]]
    lines += _location_lines(finding, style)
    if finding.hint:
        lines += style.wrap(f"Likely cause: {finding.hint}", 2)
    lines += _symptom_lines(finding, style)
    return lines + _side_by_side("If intended:", waiver(finding), " ", style)


def waiver(finding: Finding) -> str:
    """The `Allow` that accepts this finding, ready to paste."""
    arguments = [json.dumps(text, ensure_ascii=False) for text in (finding.kind, finding.layer)]
    return f'Allow({", ".join(arguments if finding.layer else arguments[:1])}, reason="...")'


def note_lines(notes: Sequence[Finding], style: Style) -> list[str]:
    shown = notes[: style.cap(_NOTES)]
    lines = [line for note in shown for line in style.wrap(f"Note: {headline(note)}")]
    if rest := len(notes) - len(shown):
        lines += style.wrap(f"{counted(rest, 'more note')}; {style.see_all}.")
    return lines


def skipped_lines(skipped: Mapping[str, str], style: Style) -> list[str]:
    kinds_by_reason: dict[str, list[str]] = {}
    for kind, reason in skipped.items():
        kinds_by_reason.setdefault(reason, []).append(kind)
    return [
        line
        for reason, kinds in kinds_by_reason.items()
        for line in style.wrap(f"Not checked: {', '.join(kinds)}: {reason}")
    ]


def _inferred_lines(inferred: Mapping[str, str], style: Style) -> list[str]:
    sentences = (f"Inferred {option}: {what}" for option, what in inferred.items())
    return [line for sentence in sentences for line in style.wrap(sentence)]


def _location_lines(finding: Finding, style: Style) -> list[str]:
    if not finding.location:
        return []
    return _side_by_side(finding.location, (finding.source or "").strip(), "   ", style)


def _side_by_side(label: str, code: str, gap: str, style: Style) -> list[str]:
    """Code is never wrapped: where it does not fit beside its label, it goes below."""
    label, code = style.plain(label), style.plain(code)
    line = f"  {label}{gap}{code}".rstrip()
    return [line] if len(line) <= style.width or not code else [f"  {label}", f"    {code}"]


def _symptom_lines(cause: Finding, style: Style) -> list[str]:
    layers_by_kind: dict[str, dict[str, None]] = {}
    for symptom in cause.symptoms:
        if (symptom.kind, symptom.layer) != (cause.kind, cause.layer):
            layers_by_kind.setdefault(symptom.kind, {})[layer_name(symptom.layer)] = None
    effects = [
        f"{kind} in {listed(list(layers), style.cap(_SYMPTOM_LAYERS))}"
        for kind, layers in layers_by_kind.items()
    ]
    return style.wrap(f"It also explains: {'; '.join(effects)}", 2) if effects else []
