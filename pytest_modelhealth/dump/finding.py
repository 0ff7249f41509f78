"""A finding, and the verdict on a run. Plain data: this module imports no numpy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """One fault, with its symptoms folded under it.

    `layer` is a module or parameter path, "" for the root, or "loss", "optimizer" or "data".
    `location` is "file.py:line" and `source` is that line's text.

    Only the level "finding" fails a test: a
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
class Verdict:
    """All that the checks said of a run, root cause first."""

    findings: tuple[Finding, ...] = ()
    notes: tuple[Finding, ...] = ()
    skipped: Mapping[str, str] = field(default_factory=dict)
