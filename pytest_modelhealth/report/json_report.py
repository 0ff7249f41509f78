"""The report for programs."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

from pytest_modelhealth.report.entries import Entry

VERSION = 1


def json_report(entries: Sequence[Entry], remarks: Sequence[str] = ()) -> str:
    tests = [_test(entry) for entry in sorted(entries, key=lambda entry: entry.nodeid)]
    report = {"version": VERSION, "tests": _strict(tests), "remarks": list(remarks)}
    return json.dumps(report, indent=2) + "\n"


def _test(entry: Entry) -> dict[str, Any]:
    head = {"nodeid": entry.nodeid, "outcome": entry.outcome, "error": entry.error or None}
    no_run: dict[str, Any] = {"findings": [], "notes": [], "skipped": {}, "gate": None}
    return {**head, **(entry.result or no_run)}


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: _strict(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_strict, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
