"""Finished runs and tests as plain data, which can travel between processes and go into reports."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, TypedDict

from pytest_modelhealth.checks import GATE_KINDS
from pytest_modelhealth.dump.finding import Finding, Verdict

if TYPE_CHECKING:
    from pytest_modelhealth.dump.records import Record
    from pytest_modelhealth.report.plot_data import PlotData

# Statuses of the gate.
NOT_GATED, NOT_COMPARED, PARTLY_COMPARED = "not gated", "not compared", "partly compared"
NEW = "new"
ACCEPT = "pytest --modelhealth --modelhealth-update"
ACCEPT_BY_TRAILER = "To accept the change, add this line to a commit message:"


class _AgainstRef(TypedDict, total=False):
    trailer: str  # the line of a commit message that accepts a change


class GateResult(_AgainstRef):
    status: str
    message: str
    baseline: str  # the file, from the root folder, or the git ref and its commit
    runs: int
    changes: list[list[str]]  # the first rows of the before-and-after table
    changes_left_out: int
    accepted: list[str]  # a line for each change that an update took into the baseline
    method: str  # "values", "bands", or "" where nothing was compared
    outcome: str  # "unchanged", "approximated", "changed", or ""
    layer: str | None  # the first that differs: "" is the model itself, None is no layer
    distance: float | None  # how far it differs, as a share of its RMS
    renamed: int  # layers that were paired under another name


class Result(TypedDict):
    models: list[str]  # class names
    parameters: int
    steps: int
    seed: int | None
    device: str  # the one really used
    requested_device: str
    inferred: dict[str, str]
    findings: list[dict[str, Any]]
    notes: list[dict[str, Any]]
    skipped: dict[str, str]
    gate: GateResult | None  # None with the gate off


def result_of(record: Record, verdict: Verdict, gate: GateResult | None = None) -> Result:
    run = record.header.run
    result = Result(
        models=list(run.models.values()),
        parameters=parameters_of(record),
        steps=len(record.store.steps()),
        seed=run.seed,
        device=run.device,
        requested_device=run.requested_device,
        inferred=run.inferred,
        findings=[asdict(finding) for finding in verdict.findings],
        notes=[asdict(note) for note in verdict.notes],
        skipped=dict(verdict.skipped),
        gate=gate,
    )
    # A check may leave numpy or torch scalars in its evidence, and xdist carries neither.
    plain: Result = json.loads(json.dumps(result, default=_plain))
    return plain


def parameters_of(record: Record) -> int:
    return sum(math.prod(one.shape) for one in record.header.parameters.values())


def finding_from(data: dict[str, Any]) -> Finding:
    return Finding(**{**data, "symptoms": tuple(map(finding_from, data["symptoms"]))})


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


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
