"""Outputs that depend on what they should not: other samples, the future, padding or chance."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.dump.finding import Finding

LEAK = 1e-4  # the largest change, over the output's RMS
ROUNDINGS = 16  # of the dtype's epsilon, where the two passes ran different kernels
_LEAKS = {
    "batch-mixing": (
        "a sample's output changes when the other samples do",
        "an axis mix-up: batch_first left off, a reshape in place of a transpose, or a reduction "
        "over the batch. If the batch is not axis 0, pass batch_dim.",
    ),
    "causal-leak": (
        "an output changes when later positions do",
        "a causal mask that is missing or shifted, padding on both sides, or a mean over time.",
    ),
    "padding-leak": (
        "a real position's output changes when the padding does",
        "the mask is inverted, is not passed on, or is left out of a mean.",
    ),
}
_RANDOMNESS = {
    "mask": (
        "{operation} drops values at random in eval mode",
        "the call does not look at self.training, or its module is not registered.",
    ),
    "state": (
        "two equal calls in eval mode differ by {change:.2g} of the output's size",
        "state is carried from one call to the next, such as a hidden state that is never reset.",
    ),
}
_THINC_HINTS = {
    "batch-mixing": "a reduction or a reshape over the batch. If it is meant, pass batch_dim=None.",
    "mask": "the forward function does not look at is_train.",
}


def leaks(evidence: Evidence) -> Iterator[Finding]:
    for probe in evidence.probes("leaks"):
        limit = max(LEAK, ROUNDINGS * probe["rounding"])
        if probe["change"] > limit:
            message, hint = _LEAKS[probe["kind"]]
            hint = evidence.worded(hint, thinc=_THINC_HINTS.get(probe["kind"], hint))
            if probe.get("moved"):
                message = "a sample's output changes with its place in the batch"
            yield evidence.finding(
                probe["kind"],
                probe["layer"],
                f"{message}, by {probe['change']:.2g} of its size, from `{probe['operation']}` on",
                hint,
                step=evidence.indices[-1],
                location=probe["location"],
                change=probe["change"],
                limit=limit,
            )


def nondeterminism(evidence: Evidence) -> Iterator[Finding]:
    kind = "eval-nondeterminism"
    for probe in evidence.probes("randomness"):
        if probe["cause"] == "sampling":
            yield evidence.note(kind, probe["layer"], f"{probe['operation']} samples in eval mode")
        elif probe.get("change", 1.0) > LEAK:
            message, hint = _RANDOMNESS[probe["cause"]]
            hint = evidence.worded(hint, thinc=_THINC_HINTS.get(probe["cause"], hint))
            yield evidence.finding(
                kind,
                probe["layer"],
                message.format(**probe),
                hint,
                step=evidence.indices[-1],
                location=probe["location"],
                **({"change": probe["change"]} if "change" in probe else {"calls": 1}),
            )
