"""The pytest adapter: marker, fixtures, flags and summary.

Every pytest run loads this module, so all that a model needs is imported on first use.
PYTEST_DONT_REWRITE: as for the package, when `pytest_plugins` names this module after its import.
"""

from __future__ import annotations

import sys
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from pytest_modelhealth import hookspecs
from pytest_modelhealth.plugin import collection, flags
from pytest_modelhealth.plugin.reports import Summary
from pytest_modelhealth.run.running_item import running

if TYPE_CHECKING:
    from pytest_modelhealth.health.health import Health
    from pytest_modelhealth.plugin.examination import Examination

_EXAMINATION: pytest.StashKey[Examination] = pytest.StashKey()
_HITS = "pytest_modelhealth.dump.watchpoints"  # until it is imported, there are no hits to show


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    flags.add(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "model_health(**options): train a model for a few steps and check each layer."
    )
    flags.check(config)
    config.option.modelhealth |= config.option.modelhealth_update
    config.option.modelhealth |= bool(config.option.modelhealth_against)
    register, is_controller = config.pluginmanager.register, not hasattr(config, "workerinput")
    if is_controller and (flags.reports(config) or flags.on_github()):
        from pytest_modelhealth.plugin.reports import Reports

        register(Reports(config), "modelhealth-reports")
    if ref := flags.against(config):
        from pytest_modelhealth.plugin.against import Against

        register(Against(config, ref), "modelhealth-against")
    elif config.option.modelhealth:
        from pytest_modelhealth.plugin.orphans import Claims, Orphans

        register(Claims(), "modelhealth-claims")
        if is_controller:
            register(Orphans(config), "modelhealth-orphans")
    if is_controller:
        register(Summary(config), "modelhealth-summary")


def pytest_report_header() -> str:
    from pytest_modelhealth.adapters import kernel

    return f"modelhealth: statistics by {kernel.describe()}"


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if collection.is_config_test(file_path) and (
        parent.config.getoption("modelhealth") or parent.session.isinitpath(file_path)
    ):
        from pytest_modelhealth.plugin.collection import ConfigFile

        return ConfigFile.from_parent(parent, path=file_path)
    return None


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: object
) -> Generator[None, Any, Any]:
    if not (collector.istestfunction(obj, name) and collection.will_be_marked(collector, obj)):
        return (yield)
    # pytest reads `usefixtures` now, before it parametrises. Lending the mark to the collector
    # leaves alone the function, which an unmarked class may share.
    mark = pytest.mark.usefixtures(collection.FIXTURE).mark
    collector.own_markers.append(mark)
    try:
        return (yield)
    finally:
        collector.own_markers.remove(mark)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(
    collector: pytest.Collector,
) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    with running(collector.config.pluginmanager, lambda: collector.ihook):
        report = yield
    if excinfo := getattr(getattr(report, "call", None), "excinfo", None):
        from pytest_modelhealth.errors import ModelHealthError

        if isinstance(excinfo.value, ModelHealthError):
            from pytest_modelhealth.plugin.failures import message_only

            report.longrepr = message_only(excinfo.value, collector)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    with running(item.config.pluginmanager, lambda: item.ihook):
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    # A mark can also arrive late: from a fixture's param, or from another plugin.
    if isinstance(item, pytest.Function) and collection.is_marked(item):
        item.fixturenames = list(dict.fromkeys([*item.fixturenames, collection.FIXTURE]))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    if collection.is_marked(item) and _EXAMINATION not in item.stash:
        _begin(item, {})  # an item with no fixtures, such as a config file
    if _EXAMINATION in item.stash:
        item.stash[_EXAMINATION].health()
    yield
    if _EXAMINATION in item.stash:
        item.stash[_EXAMINATION].enforce()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    yield
    if _EXAMINATION in item.stash:
        item.stash[_EXAMINATION].finish()


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    if call.excinfo and _HITS in sys.modules:
        from pytest_modelhealth.plugin.failures import restore_table

        restore_table(item.config, call.excinfo.value)
    report = yield
    if _EXAMINATION in item.stash or collection.is_marked(item):
        from pytest_modelhealth.plugin.failures import FindingsError

        only_findings = bool(call.excinfo and call.excinfo.errisinstance(FindingsError))
        vars(report)["modelhealth_test"] = {"only_findings": only_findings}
    if examination := item.stash.get(_EXAMINATION, None):
        from pytest_modelhealth.plugin.failures import explain

        if report.failed and call.excinfo and call.when != "teardown":
            explain(report, item, call.excinfo, examination.explanation())
        examination.attach(report)
        if call.when == "teardown":
            del item.stash[_EXAMINATION]  # items live to the end of the session; models must not
    return report


def pytest_assertrepr_compare(
    config: pytest.Config, op: str, left: object, right: object
) -> list[str] | None:
    if _HITS not in sys.modules:
        return None
    from pytest_modelhealth.plugin.failures import hits_table

    return hits_table(config, op, left, right)


@pytest.fixture
def modelhealth_model() -> Any:
    """Override this to give the model of each test whose mark names none."""


@pytest.fixture
def modelhealth_inputs() -> Any:
    """Override this to give the inputs of each test whose mark names none."""


@pytest.fixture
def modelhealth_targets() -> Any:
    """Override this to give the targets of each test whose mark names none."""


@pytest.fixture
def _modelhealth_examination(
    request: pytest.FixtureRequest,
    modelhealth_model: Any,
    modelhealth_inputs: Any,
    modelhealth_targets: Any,
) -> Examination:
    given = {"model": modelhealth_model, "inputs": modelhealth_inputs}
    return _begin(request.node, given | {"targets": modelhealth_targets})


@pytest.fixture
def health(_modelhealth_examination: Examination) -> Health:
    """The measurements and findings of this test's training run."""
    from pytest_modelhealth.plugin.examination import DeferredHealth

    return DeferredHealth(_modelhealth_examination)


def _begin(item: pytest.Item, from_fixtures: dict[str, Any]) -> Examination:
    from pytest_modelhealth.plugin.examination import Examination

    item.stash[_EXAMINATION] = Examination(item, from_fixtures)
    return item.stash[_EXAMINATION]
