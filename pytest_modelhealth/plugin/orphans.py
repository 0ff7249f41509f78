"""Baselines whose test is gone: listed by the gate, and removed by an update of their folder."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_modelhealth.plugin import flags
from pytest_modelhealth.plugin.collection import name_beside_file, shown

if TYPE_CHECKING:
    from pytest_modelhealth.gate.folders import Presence
    from pytest_modelhealth.plugin.private import TerminalReporter

_BASELINES = pytest.StashKey[list[tuple[Path, str, "Presence"]]]()  # each with its test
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


def moved_baselines(config: pytest.Config, test: str) -> list[str]:
    """The project's baselines that have lost their test, those of a namesake of `test` first.

    Files say so, whichever part of the suite runs, and in whichever worker.
    """
    from pytest_modelhealth.gate.folders import baselines_beside, presence, walk

    if _BASELINES not in config.stash:
        config.stash[_BASELINES] = [
            (path, owner, presence(folder, owner))
            for folder, _ in walk(config.rootpath, config.getini("norecursedirs"))
            for path, owner in baselines_beside(folder)
        ]
    found = [
        (_in_file(owner) != _in_file(test), shown(path, config))
        for path, owner, state in config.stash[_BASELINES]
        if state == "gone" or (state == "unwritten" and _in_file(owner) == _in_file(test))
    ]
    return [path for _, path in sorted(found)]


def _in_file(test: str) -> str:
    return test.partition("::")[2]


class Claims:
    """Runs where the tests run. Each test says which baseline is its own."""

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
            vars(report)["modelhealth_claim"] = {
                "file": str(item.path),
                "test": name_beside_file(item),
                "has_model": hasattr(report, "modelhealth_test"),
                "among_all": not self._some_deselected,
            }
        return report


class Orphans:
    """Runs on the controller, and reads only reports."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._ran: dict[tuple[Path, str], bool] = {}  # by folder and test: whether it has a model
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
            self._finished.add(report.nodeid)
            self._ran_all &= claim["among_all"]
            self._ran[file.parent, claim["test"]] = claim["has_model"]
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
        unclaimed = list(self._unclaimed())
        self._lines = [line for one in unclaimed if (line := self._settle(*one))]
        if not self._config.getoption("modelhealth_update") and exitstatus == pytest.ExitCode.OK:
            for line in self._moved_cases(unclaimed):
                self._lines.append(line)
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if self._lines:
            from pytest_modelhealth.report.text import Style

            terminalreporter.section("modelhealth orphans")
            for line in self._lines:
                terminalreporter.line(Style().plain(line))

    def _roots(self) -> list[Path]:
        """The folders that this run was asked to collect."""
        named = self._config.args_source == pytest.Config.ArgsSource.ARGS
        start = self._config.invocation_params.dir if named else self._config.rootpath
        return [path.resolve() for one in self._config.args if (path := start / one).is_dir()]

    def _walk(self, root: Path) -> Iterator[tuple[Path, list[str]]]:
        from pytest_modelhealth.gate.folders import walk

        return walk(root, self._config.getini("norecursedirs"))

    def _unclaimed(self) -> Iterator[tuple[Path, str]]:
        from pytest_modelhealth.gate.folders import baseline_path, baselines_beside

        folders = {folder for folder, _ in self._ran}
        known = {folder.resolve() for folder in folders}
        found = {folder for root in self._roots() for folder, _ in self._walk(root)} - known
        claimed = {baseline_path(*one) for one, has_model in self._ran.items() if has_model}
        for folder in sorted(folders | found):
            yield from baselines_beside(folder, but=claimed)

    def _without_baseline(self) -> Iterator[tuple[Path, str]]:
        from pytest_modelhealth.gate.folders import baseline_path

        ran = (one for one, has_model in self._ran.items() if has_model)
        return (one for one in sorted(ran) if not baseline_path(*one).exists())

    def _moved_cases(self, unclaimed: list[tuple[Path, str]]) -> Iterator[str]:
        """That a computed case has left its folder shows only once all of that folder has run."""
        left = {
            _in_file(test): path for path, test in unclaimed if self._is_complete(path.parents[1])
        }
        for folder, test in self._without_baseline():
            if path := left.get(_in_file(test)):
                yield (
                    f"--modelhealth fails this run: {shown(folder, self._config)}/{test} has no "
                    f"baseline, and {shown(path, self._config)} had no test. If the test was "
                    "moved, run --modelhealth-update and delete that file."
                )

    def _heirs(self, test: str) -> Iterator[Path]:
        """The files of tests with no baseline, which this one may have been moved to."""
        from pytest_modelhealth.gate.folders import baseline_path, presence

        for folder, name in self._without_baseline():
            yield folder / name.partition("::")[0]
        own_file, _, inside = test.partition("::")
        patterns = self._config.getini("python_files") if own_file.endswith(".py") else [own_file]
        for folder, files in self._walk(self._config.rootpath):
            for file in (name for name in files if any(fnmatch(name, one) for one in patterns)):
                name = f"{file}::{inside}"
                is_settled = (folder, name) in self._ran or baseline_path(folder, name).exists()
                if not is_settled and presence(folder, name) == "written":
                    yield folder / file

    def _is_complete(self, beside: Path) -> bool:
        is_covered = any(beside.resolve().is_relative_to(root) for root in self._roots())
        return self._ran_all and is_covered and beside not in self._with_skips

    def _settle(self, path: Path, test: str) -> str | None:
        from pytest_modelhealth.gate.folders import presence

        beside = path.parent.parent
        which, is_complete = f"{shown(path, self._config)} (of {test})", self._is_complete(beside)
        if presence(beside, test) != "gone":
            unused = f"Unused baseline {which}. Its test may still exist. If not, delete the file."
            return unused if is_complete else None
        if is_complete and self._config.getoption("modelhealth_update"):
            if heir := next(self._heirs(test), None):
                return (
                    f"Kept the orphan baseline {which}: its test may now be one in "
                    f"{shown(heir, self._config)} that has no baseline. If not, delete the file."
                )
            with suppress(OSError):
                path.unlink()
                return f"Removed the orphan baseline {which}."
        return (
            f"Orphan baseline {which}. --modelhealth-update removes it, in a run of its whole "
            "folder with no test left out or skipped."
        )
