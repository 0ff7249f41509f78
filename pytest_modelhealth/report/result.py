"""A finished run as plain data, which can travel between processes and go into JSON."""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, TypedDict

from pytest_modelhealth.dump.finding import Finding, Verdict

if TYPE_CHECKING:
    from pytest_modelhealth.dump.records import Record


# Statuses of the gate.
NOT_GATED, NOT_COMPARED, PARTLY_COMPARED = "not gated", "not compared", "partly compared"


class GateResult(TypedDict):
    status: str
    message: str
    baseline: str  # the file, from the root folder
    runs: int
    changes: list[list[str]]  # the first rows of the before-and-after table
    changes_left_out: int
    accepted: list[str]  # a line for each change that an update took into the baseline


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
