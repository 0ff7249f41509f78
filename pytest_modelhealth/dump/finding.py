"""A finding, and the waiver that accepts one. Plain data: this module imports no numpy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from pytest_modelhealth.errors import ModelHealthError, did_you_mean

CHECK_KINDS = (
    "nonfinite",
    "no-gradient",
    "unregistered",
    "not-updated",
    "vanishing-gradient",
    "exploding",
    "dead-units",
    "saturated-units",
    "symmetric-init",
    "collapsed-output",
    "batch-mixing",
    "causal-leak",
    "padding-leak",
    "eval-nondeterminism",
    "loss-misuse",
    "unstable-step",
    "initial-loss",
    "rank-divergence",
)
GATE_KINDS = ("drift", "structure")
KINDS = (*CHECK_KINDS, "watchpoint", *GATE_KINDS)


@dataclass(frozen=True)
class Finding:
    """One fault, with its symptoms folded under it.

    `layer` is a module or parameter path, "" for the root, or "loss" or "optimizer". `location` is
    "file.py:line" and `source` is that line's text. Only the level "finding" fails a test: a
    "note" is worth knowing, and "skipped" says why its kind could not be checked.
    """

    kind: str
    layer: str = ""
    step: int | None = None
    message: str = ""
    hint: str = ""
    location: str | None = None
    evidence: Mapping[str, float] = field(default_factory=dict, hash=False)
    symptoms: tuple[Finding, ...] = ()
    source: str | None = None
    level: Literal["finding", "note", "skipped"] = "finding"


@dataclass(frozen=True)
class Allow:
    """Accepts findings of one kind, and their symptoms, in the layers and all below them."""

    kind: str
    layers: Any = "**"
    _: KW_ONLY
    reason: str

    def __post_init__(self) -> None:
        check_kind(self.kind, KINDS, "Allow")
        if not isinstance(self.reason, str) or not self.reason.strip():
            raise ModelHealthError(f"Allow({self.kind!r}) needs a reason: say why it is intended.")


@dataclass(frozen=True)
class Verdict:
    """All that the checks said of a run, root cause first."""

    findings: tuple[Finding, ...] = ()
    notes: tuple[Finding, ...] = ()
    skipped: Mapping[str, str] = field(default_factory=dict)


def check_kind(kind: object, known: Sequence[str], where: str) -> None:
    if kind not in known:
        raise ModelHealthError(
            f"{where}: unknown kind {kind!r}.{did_you_mean(kind, known)} "
            f"The kinds are {', '.join(known)}."
        )
