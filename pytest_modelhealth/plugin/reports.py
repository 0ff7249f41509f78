"""The end of the session: the summary, report files and the job summary, all from test reports."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.files import cannot_write, write_atomically
from pytest_modelhealth.plugin import flags
from pytest_modelhealth.redaction import redact

if TYPE_CHECKING:
    from pytest_modelhealth.plugin.private import TerminalReporter
    from pytest_modelhealth.report.entries import Entry, Result

_NO_MODEL = (
    "--modelhealth fails this run, because no model was examined. Mark a test with "
    "@model_health(...), or add a *.modelhealth.toml file, and check that it is not skipped."
)
_LONGEST_ERROR = 4000


def outcome_of(report: pytest.TestReport) -> str:
    return "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome


def _remarks(config: pytest.Config) -> list[str]:
    against = config.pluginmanager.get_plugin("modelhealth-against")
    return against.remarks() if against else []


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._tests: dict[str, tuple[str, Result]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if result := getattr(report, "modelhealth", None):
            self._tests[report.nodeid] = (outcome_of(report), result)
        elif report.nodeid in self._tests and hasattr(report, "modelhealth_updated"):
            self._tests[report.nodeid] = (self._tests[report.nodeid][0], report.modelhealth_updated)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._lacks_a_model() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if not self._tests and not self._lacks_a_model():
            return
        from pytest_modelhealth.report.summary import device_lines, restored_lines, summary_lines
        from pytest_modelhealth.report.text import Style

        style = Style(
            width=80,
            colour=terminalreporter.hasmarkup,
            complete=self._config.get_verbosity() >= 2,
            see_all="-vv shows all",
        )
        lines = device_lines(self._tests, style)
        if self._lacks_a_model():
            lines = [style.paint(line, "red") for line in style.wrap(_NO_MODEL, hang=0)]
        elif self._config.getoption("modelhealth"):
            lines = summary_lines(self._tests, _remarks(self._config), style) + lines
        lines += restored_lines(self._tests, style)
        if lines:
            terminalreporter.section("modelhealth summary")
            for line in lines:
                terminalreporter.line(line)

    def _lacks_a_model(self) -> bool:
        is_gated = bool(self._config.getoption("modelhealth"))
        return is_gated and flags.runs_tests(self._config) and not self._tests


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
        is_told = entry.outcome in ("passed", "xfailed") or report.modelhealth_test["only_findings"]
        entry.error = "" if is_told else reason_of(report)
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
        return render(list(self._entries.values()), _remarks(self._config))

    def _tell_github(self) -> None:
        from pytest_modelhealth.report.github import error_commands

        root = self._config.rootpath
        workspace = Path(os.environ.get("GITHUB_WORKSPACE") or root)
        if commands := error_commands(list(self._entries.values()), root, workspace):
            self._lines += ["", *commands]  # a command counts only at the start of a line
        if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
            try:
                # Earlier commands of the step may have written there too.
                with open(summary, "a", encoding="utf-8") as file:
                    file.write(f"\n{self._rendered('.md')}")
            except OSError as error:
                self._lines.append(str(cannot_write(Path(summary), error)))


def reason_of(report: pytest.TestReport | pytest.CollectReport) -> str:
    """Why it was skipped, or what it raised."""
    longrepr: Any = report.longrepr
    if isinstance(longrepr, tuple | list):
        return redact(str(longrepr[2]))
    crash = getattr(longrepr, "reprcrash", None)
    return redact(str(crash.message if crash else longrepr))[:_LONGEST_ERROR]
