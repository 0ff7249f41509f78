"""The gate under pytest: each test's baseline, and progress during its further runs."""

from __future__ import annotations

import gc
from collections.abc import Callable
from contextlib import nullcontext
from typing import Protocol

import pytest

from pytest_modelhealth.dump.finding import Verdict
from pytest_modelhealth.dump.records import Record
from pytest_modelhealth.gate.folders import baseline_path
from pytest_modelhealth.plugin.collection import name_beside_file, shown
from pytest_modelhealth.plugin.orphans import moved_baselines
from pytest_modelhealth.report.entries import parameters_of
from pytest_modelhealth.report.text import Style
from pytest_modelhealth.run.gating import Baseline, Gate

_UNCOLLECTED = pytest.StashKey[int]()
_MOST_PARAMETERS = 4_000_000
_LEAST_PER_RUN = 200_000  # a tiny model still leaves its record and activations


def leave(config: pytest.Config, parameters: int) -> None:
    config.stash[_UNCOLLECTED] = config.stash.get(_UNCOLLECTED, 0) + max(parameters, _LEAST_PER_RUN)


def collect_if_due(config: pytest.Config) -> None:
    """A full collection takes as long as a small run, so it is not made before each one."""
    if config.stash.get(_UNCOLLECTED, 0) >= _MOST_PARAMETERS:
        config.stash[_UNCOLLECTED] = 0
        gc.collect()


class Baselines(Protocol):
    """Where a test's baseline is, and what is done with it."""

    def baseline(self, item: pytest.Item, record: Record) -> Baseline: ...

    def review(
        self, item: pytest.Item, gate: Gate, verdict: Verdict, on_rerun: Callable[[int], None]
    ) -> Verdict: ...


class Committed:
    def baseline(self, item: pytest.Item, record: Record) -> Baseline:
        test = name_beside_file(item)
        path = baseline_path(item.path.parent, test)
        orphans = [] if path.exists() else moved_baselines(item.config, test)
        return Baseline(path, test, shown(path, item.config), orphans)

    def review(
        self, item: pytest.Item, gate: Gate, verdict: Verdict, on_rerun: Callable[[int], None]
    ) -> Verdict:
        updates = item.config.getoption("modelhealth_update")  # only once the test has passed
        return verdict if updates else gate.check(verdict, on_rerun)


def baselines(config: pytest.Config) -> Baselines:
    plugin = config.pluginmanager.get_plugin
    return plugin("modelhealth-against") or plugin("modelhealth-base") or Committed()


class Progress:
    """Hears of each rerun, and counts them on one line of the terminal."""

    def __init__(self, item: pytest.Item, record: Record) -> None:
        self._item, self._parameters = item, parameters_of(record)
        self._announced = False

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *error: object) -> None:
        if self._announced:
            self._write("\n")

    def __call__(self, seed: int) -> None:
        leave(self._item.config, self._parameters)
        collect_if_due(self._item.config)
        if not self._announced:
            name = Style().plain(self._item.name)
            self._write(f"modelhealth: further runs of {name}:", new_line=True)
            self._announced = True
        self._write(" .")

    def _write(self, text: str, *, new_line: bool = False) -> None:
        manager = self._item.config.pluginmanager
        terminal, capture = map(manager.get_plugin, ("terminalreporter", "capturemanager"))
        if terminal is None:
            return
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            if new_line:
                terminal.ensure_newline()
                if self._item.config.get_terminal_writer().width_of_current_line:
                    terminal.write("\n")
            terminal.write(text, flush=True)
