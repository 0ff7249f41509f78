"""The tests of a session, as every report reads them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pytest_modelhealth.checks import GATE_KINDS
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.report.result import GateResult, Result, finding_from

if TYPE_CHECKING:
    from pytest_modelhealth.report.plot_data import PlotData

ACCEPT = "pytest --modelhealth --modelhealth-update"


@dataclass
class Entry:
    nodeid: str
    outcome: str  # passed, failed, error, skipped or xfailed
    location: str = ""  # "file.py:line" of the test
    error: str = ""  # why it did not pass, unless the findings say so
    result: Result | None = None  # None if there was no run
    plots: PlotData | None = None

    @property
    def is_bad(self) -> bool:
        return self.outcome in ("failed", "error")

    @property
    def findings(self) -> list[Finding]:
        return list(map(finding_from, self.result["findings"])) if self.result else []

    @property
    def notes(self) -> list[Finding]:
        return list(map(finding_from, self.result["notes"])) if self.result else []

    @property
    def gate(self) -> GateResult | None:
        return self.result["gate"] if self.result else None


def worst_first(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: (not entry.is_bad, entry.nodeid))


def tally(entries: Iterable[Entry]) -> str:
    """Such as "1 failed, 3 passed"."""
    counts = sorted(Counter(entry.outcome for entry in entries).items())
    return ", ".join(f"{count:,} {outcome}" for outcome, count in counts) or "no model examined"


def detail_of(finding: Finding) -> str:
    """What follows the headline. The gate's rows are left to the test's one table."""
    return "" if finding.kind in GATE_KINDS else finding.message.partition("\n")[2]
