"""Says so when a dump lacks steps or ranks, so that a verdict on it is not taken for the whole."""

from __future__ import annotations

from pytest_modelhealth.dump.analyzer import DumpAnalyzer
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.hookimpl import hookimpl


@hookimpl
def pytest_modelhealth_check(dump: DumpAnalyzer) -> list[Finding]:
    if dump.partial is None:
        return []
    return [Finding("unrecorded-steps", message=dump.partial.rstrip("."), level="skipped")]
