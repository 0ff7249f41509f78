"""The end of the session. It reads only reports, so it says the same under xdist."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from pytest_modelhealth.plugin import flags

if TYPE_CHECKING:
    from pytest_modelhealth.plugin.private import TerminalReporter
    from pytest_modelhealth.report.result import Result

_NO_MODEL = (
    "--modelhealth fails this run, because no model was examined. Mark a test with "
    "@model_health(...), or add a *.modelhealth.toml file, and check that it is not skipped."
)


def outcome_of(report: pytest.TestReport) -> str:
    return "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome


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
        from pytest_modelhealth.report.style import Style
        from pytest_modelhealth.report.summary import device_lines, restored_lines, summary_lines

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
            lines = summary_lines(self._tests, style) + lines
        lines += restored_lines(self._tests, style)
        if lines:
            terminalreporter.section("modelhealth summary")
            for line in lines:
                terminalreporter.line(line)

    def _lacks_a_model(self) -> bool:
        is_gated = bool(self._config.getoption("modelhealth"))
        return is_gated and flags.runs_tests(self._config) and not self._tests
