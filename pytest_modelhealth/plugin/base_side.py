"""The pytest that runs at the merge base: it lists the marked tests, and writes their baselines.

Loaded there by `-p`. PYTEST_DONT_REWRITE: as for the package.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import pytest

from pytest_modelhealth.files import file_name_of, write_atomically
from pytest_modelhealth.plugin import collection, flags
from pytest_modelhealth.plugin.reports import reason_of

if TYPE_CHECKING:
    from pytest_modelhealth.dump.finding import Verdict
    from pytest_modelhealth.dump.records import Record
    from pytest_modelhealth.run.gating import Baseline, Gate


class Past(TypedDict, total=False):
    """What became of a test at the base. One that was measured has the last two."""

    error: str
    skipped: str
    models: list[str]
    parameters: int


@dataclass
class Survey:
    """What HEAD asks of the base, and what the base has answered so far."""

    root: Path  # HEAD's
    cache: Path
    arguments: list[str]  # HEAD's command line
    wanted: list[str] = field(default_factory=list)  # the marked tests that HEAD runs
    marked: set[str] = field(default_factory=set)  # with those that it leaves out
    opened: set[str] = field(default_factory=set)  # the files and classes that it collected
    files: dict[str, list[str]] = field(default_factory=dict)  # the base's marked tests, by file
    past: dict[str, Past] = field(default_factory=dict)  # by test, or by file if none was collected

    @staticmethod
    def read(path: Path) -> Survey:
        """Only from this run's own scratch folder. The cache holds JSON."""
        survey: Survey = pickle.loads(path.read_bytes())
        return survey

    def write(self, path: Path) -> None:
        write_atomically(path, pickle.dumps(self))

    def baseline(self, test: str) -> Path:
        return self.cache / f"{file_name_of(test)}.json"

    def new(self) -> list[str]:
        return [test for test in self.wanted if test not in self.files.get(file_of(test), [test])]

    def gone(self) -> list[str]:
        """The base's marked tests that HEAD does not have."""
        from pytest_modelhealth.gate.folders import presence

        return [
            test
            for tests in self.files.values()
            for test in tests
            if test not in self.marked
            if test.partition("[")[0].rpartition("::")[0] in self.opened
            or presence(self.root, test) == "gone"
        ]

    def due(self) -> set[str]:
        """A test that is gone may live on as a new one, so it is measured too."""
        listed = {test for tests in self.files.values() for test in tests}
        return listed.intersection(self.wanted + (self.gone() if self.new() else [])) - {*self.past}


def file_of(test: str) -> str:
    return test.partition("::")[0]


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    parser.addoption("--modelhealth-survey", type=Path)
    pluginmanager.register(BaseSide(parser), "modelhealth-base")


class BaseSide:
    def __init__(self, parser: pytest.Parser) -> None:
        self._parser = parser
        self._measured: Past = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        self._path: Path = config.getoption("modelhealth_survey")
        self._survey = Survey.read(self._path)
        # Parsed here, so that the base keeps its own defaults and ignores options that it lacks.
        given = self._parser.parse_known_args(self._survey.arguments)
        for name in flags.of_project(config) & vars(given).keys():
            setattr(config.option, name, getattr(given, name))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._survey.past[file_of(report.nodeid)] = _trouble(report)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        found = list(items)  # one that the base's conftest.py deselects is not new for that
        yield
        marked = {collection.id_of(x): x for x in (*items, *found) if collection.has_model(x)}
        for path in config.args:
            file = collection.shown(Path(path), config)
            if not any(map(self._survey.past.get, _lineage(file))):
                self._survey.files[file] = [test for test in marked if file_of(test) == file]
        due = self._survey.due()
        items[:] = [item for test, item in marked.items() if test in due]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not report.passed:  # findings and assertions come after the measuring
            self._survey.past.setdefault(collection.id_of(item), _trouble(report))
        self._survey.write(self._path)  # the next test may end the process
        return report

    def pytest_sessionfinish(self) -> None:
        self._survey.write(self._path)

    def baseline(self, item: pytest.Item, record: Record) -> Baseline:
        from pytest_modelhealth.report.entries import parameters_of
        from pytest_modelhealth.run.gating import Baseline

        test, models = collection.id_of(item), list(record.header.run.models.values())
        self._measured = Past(models=models, parameters=parameters_of(record))
        return Baseline(self._survey.baseline(test), test, test, [])

    def review(
        self, item: pytest.Item, gate: Gate, verdict: Verdict, on_rerun: Callable[[int], None]
    ) -> Verdict:
        gate.measure(on_rerun)
        gate.update(verdict)
        self._survey.past[collection.id_of(item)] = self._measured
        return verdict


def _lineage(file: str) -> Iterable[str]:
    return (path.as_posix() for path in (Path(file), *Path(file).parents))


def _trouble(report: Any) -> Past:
    is_skip = report.skipped and not hasattr(report, "wasxfail")
    return Past(skipped=reason_of(report)) if is_skip else Past(error=reason_of(report))
