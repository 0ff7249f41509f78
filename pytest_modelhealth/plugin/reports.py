"""Report files and GitHub's job summary. They are made from test reports, on the controller."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.files import cannot_write, write_atomically
from pytest_modelhealth.plugin import flags
from pytest_modelhealth.plugin.summary import outcome_of
from pytest_modelhealth.redaction import redact

if TYPE_CHECKING:
    from pytest_modelhealth.plugin.private import TerminalReporter
    from pytest_modelhealth.report.entries import Entry

_LONGEST_ERROR = 4000


class Reports:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._entries: dict[str, Entry] = {}
        self._lines: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        result = getattr(report, "modelhealth", None)
        if report.nodeid in self._entries and hasattr(report, "modelhealth_updated"):
            self._entries[report.nodeid].result = report.modelhealth_updated
        if not hasattr(report, "modelhealth_test") or (report.when != "call" and report.passed):
            return
        from pytest_modelhealth.report.entries import Entry

        file, line, _ = report.location
        entry = self._entries.get(report.nodeid) if report.when == "teardown" else None
        entry = entry or Entry(report.nodeid, "", f"{file}:{(line or 0) + 1}", result=result)
        entry.plots = entry.plots or getattr(report, "modelhealth_plots", None)
        entry.outcome = "error" if report.failed and report.when != "call" else outcome_of(report)
        entry.error = redact(_error_of(report))[:_LONGEST_ERROR]
        self._entries[report.nodeid] = entry

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not flags.runs_tests(self._config):
            return
        for path in flags.reports(self._config):
            try:
                write_atomically(path, self._rendered(path.suffix.lower()))
                self._lines.append(f"modelhealth report: {path}")
            except ModelHealthError as error:
                self._lines.append(str(error))
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
        if self._entries and flags.on_github():
            self._tell_github()

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        for line in self._lines:
            terminalreporter.write_line(line)

    def _rendered(self, suffix: str) -> str:
        from pytest_modelhealth.report.html import html_report
        from pytest_modelhealth.report.json_report import json_report
        from pytest_modelhealth.report.markdown import markdown_report

        render = {".md": markdown_report, ".html": html_report, ".json": json_report}[suffix]
        return render(list(self._entries.values()))

    def _tell_github(self) -> None:
        from pytest_modelhealth.report.github import error_commands

        root = self._config.rootpath
        workspace = Path(os.environ.get("GITHUB_WORKSPACE") or root)
        if commands := list(error_commands(list(self._entries.values()), root, workspace)):
            self._lines += ["", *commands]  # a command counts only at the start of a line
        if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
            try:
                # Earlier commands of the step may have written there too.
                with open(summary, "a", encoding="utf-8") as file:
                    file.write(f"\n{self._rendered('.md')}")
            except OSError as error:
                self._lines.append(str(cannot_write(Path(summary), error)))


def _error_of(report: pytest.TestReport) -> str:
    """Why the test did not pass, unless that is only its findings."""
    longrepr: Any = report.longrepr
    if isinstance(longrepr, tuple | list):
        return str(longrepr[2])
    if not report.failed or report.modelhealth_test["only_findings"]:
        return ""
    crash = getattr(longrepr, "reprcrash", None)
    return str(crash.message if crash else longrepr)
