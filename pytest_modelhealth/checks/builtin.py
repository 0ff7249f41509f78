"""The built-in checks, behind the same hook as a user's own."""

from __future__ import annotations

from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.checks.registry import run_checks
from pytest_modelhealth.dump.analyzer import DumpAnalyzer
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.ranks import whole
from pytest_modelhealth.hookimpl import hookimpl


@hookimpl
def pytest_modelhealth_check(dump: DumpAnalyzer) -> list[Finding]:
    record = whole(dump)
    return [] if record.header.run.checks == [] else [*run_checks(Evidence(record, dump._records))]
