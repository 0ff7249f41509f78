"""Mistakes of a training loop. They are events, not sizes, so a check has only to word them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from pytest_modelhealth.checks.check import Check
from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.dump.facts import Fact
from pytest_modelhealth.dump.finding import Finding


@dataclass(frozen=True, kw_only=True)
class Mistake(Fact):
    table = "mistakes"
    what: str  # its key in the `wording` of a check
    layer: str
    step: int
    location: str | None
    numbers: dict[str, float] = field(default_factory=dict)


class MistakeCheck(Check):
    # The message, with the numbers by name, and the hint. With no hint it may be meant: a note.
    wording: ClassVar[Mapping[str, tuple[str, str | None]]]

    def judge(self, run: Evidence) -> Iterator[Finding]:
        for one in run.facts(Mistake):
            if one.what in self.wording:
                message, hint = self.wording[one.what]
                yield Finding(
                    self.kind,
                    one.layer,
                    one.step,
                    message.format_map(one.numbers),
                    hint or "",
                    one.location or run.location_of(one.layer),
                    {one.what.replace(" ", "_"): 1.0, **one.numbers},
                    level="finding" if hint else "note",
                )
