"""Baselines whose test is gone: listed by the gate, and removed by an update of the whole suite."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_modelhealth.plugin import flags

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

_NARROWING = (
    "keyword",
    "markexpr",
    "deselect",
    "ignore",
    "ignore_glob",
    "lf",
    "stepwise",
    "stepwise_skip",
    "maxfail",
)


def name_beside_file(item: pytest.Item) -> str:
    """The test's id from its file's name on. xdist may add to `nodeid`, so it is not used."""
    chain = item.listchain()
    files = [index for index, node in enumerate(chain) if isinstance(node, pytest.File)]
    inside = chain[files[-1] + 1 :] if files else [item]
    return "::".join([item.path.name, *(node.name for node in inside)])


class Claims:
    """Runs where the tests run. A test claims its baseline unless it passes with no model."""

    def __init__(self) -> None:
        self._some_deselected = False

    def pytest_deselected(self) -> None:
        self._some_deselected = True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "call" or (report.when == "setup" and not report.passed):
            claims = not report.passed or hasattr(report, "modelhealth")
            vars(report)["modelhealth_claim"] = {
                "file": str(item.path),
                "test": name_beside_file(item) if claims else None,
                "among_all": not self._some_deselected,
            }
        return report


class Orphans:
    """Runs on the controller, and reads only reports."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._claims: set[tuple[Path, str]] = set()
        self._files: set[Path] = set()
        self._finished: set[str] = set()
        self._with_skips: set[Path] = set()  # folders
        self._ran_all = True
        self._lines: list[str] = []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._ran_all &= not report.failed
        if report.skipped:
            self._with_skips.add((self._config.rootpath / report.fspath).parent)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if claim := getattr(report, "modelhealth_claim", None):
            file = Path(claim["file"])
            self._files.add(file)
            self._finished.add(report.nodeid)
            self._ran_all &= claim["among_all"]
            if claim["test"]:
                self._claims.add((file.parent, claim["test"]))
            if report.skipped and not hasattr(report, "wasxfail"):
                self._with_skips.add(file.parent)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if not flags.runs_tests(self._config):
            return
        self._ran_all &= (
            exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
            and len(self._finished) >= session.testscollected
            and not any(self._config.getoption(name, None) for name in _NARROWING)
            and not any("::" in argument for argument in self._config.args)
        )
        self._lines = [self._settle(path, test) for path, test in self._orphans()]

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if self._lines:
            from pytest_modelhealth.report.style import Style

            terminalreporter.section("modelhealth orphans")
            for line in self._lines:
                terminalreporter.line(Style().plain(line))

    def _roots(self) -> list[Path]:
        """The folders that this run was asked to collect."""
        named = self._config.args_source == pytest.Config.ArgsSource.ARGS
        start = self._config.invocation_params.dir if named else self._config.rootpath
        return [path.resolve() for one in self._config.args if (path := start / one).is_dir()]

    def _orphans(self) -> Iterator[tuple[Path, str]]:
        from pytest_modelhealth.gate.folders import FOLDER, baseline_path, folders_under, unclaimed

        skipped = self._config.getini("norecursedirs")
        folders = {file.parent / FOLDER for file in self._files}
        known = {folder.resolve() for folder in folders}
        found = (folder for root in self._roots() for folder in folders_under(root, skipped))
        claimed = {baseline_path(beside, test) for beside, test in self._claims}
        for folder in sorted(folders | {one for one in found if one not in known}):
            for path, test in unclaimed(folder, claimed):
                if self._is_gone(folder.parent, test):
                    yield path, test

    def _is_gone(self, beside: Path, test: str) -> bool:
        name, _, inside = test.partition("::")
        file = beside / name
        if file in self._files:
            return self._ran_all
        if not file.is_file():
            return True
        # The file gave no test to this run, perhaps only because it was ignored or skipped.
        function = inside.partition("[")[0].rpartition("::")[2]
        is_absent = file.suffix == ".py" and function.encode() not in file.read_bytes()
        return is_absent and self._is_complete(beside)

    def _is_complete(self, beside: Path) -> bool:
        is_covered = any(beside.resolve().is_relative_to(root) for root in self._roots())
        return self._ran_all and is_covered and beside not in self._with_skips

    def _settle(self, path: Path, test: str) -> str:
        root, beside = self._config.rootpath, path.parent.parent
        shown = (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
        if self._is_complete(beside) and self._config.getoption("modelhealth_update"):
            with suppress(OSError):
                path.unlink()
                return f"Removed the orphan baseline {shown} (of {test})."
        return (
            f"Orphan baseline {shown} (of {test}). --modelhealth-update removes it, in a run of "
            "its whole folder with no test left out or skipped."
        )
