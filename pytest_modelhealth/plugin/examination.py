"""One test's run: from its marks and fixtures to a `Health`, and from there to a verdict."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytest

from pytest_modelhealth.errors import MissingDeviceError, ModelHealthError
from pytest_modelhealth.exam.debugging import Debugger
from pytest_modelhealth.exam.examine import resolve, run
from pytest_modelhealth.exam.gating import Gate
from pytest_modelhealth.exam.hooks import register_builtins
from pytest_modelhealth.exam.setting import Setting
from pytest_modelhealth.filenames import file_name_of
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.plugin import flags, garbage, stops
from pytest_modelhealth.plugin.failures import FindingsError
from pytest_modelhealth.plugin.gating import Progress, baseline_of
from pytest_modelhealth.plugin.marker import marked_options
from pytest_modelhealth.report.findings import headline
from pytest_modelhealth.report.plot_data import PlotData, plot_data
from pytest_modelhealth.report.result import Result, parameters_of, result_of
from pytest_modelhealth.report.style import Style
from pytest_modelhealth.spec.options import merged


class Examination:
    def __init__(self, item: pytest.Item, from_fixtures: Mapping[str, Any]) -> None:
        self._item = item
        self._from_fixtures = from_fixtures
        self._seed: int | None = None
        self._debugger: Debugger | None = None
        self._health: Health | None = None
        self._error: BaseException | None = None
        self._gate: Gate | None = None
        self.result: Result | None = None
        self.plots: PlotData | None = None

    def health(self) -> Health:
        """The finished run. Only the first call makes it."""
        if self._error is not None:
            raise self._error
        if self._health is None:
            try:
                self._health = self._conclude(self._run())
                if self._debugger:
                    self._debugger.stop(self._health)
            except BaseException as error:
                self._error = error
                raise
        return self._health

    def enforce(self) -> None:
        """The body has passed."""
        health, gate = self.health(), self._gate
        if gate and gate.refusal:
            raise ModelHealthError(gate.refusal)
        if health.findings:
            raise FindingsError(self.explanation())
        if gate and self._item.config.getoption("modelhealth_update"):
            with Progress(self._item, health) as progress:
                gate.update(progress)
            self._note_result(health)

    def explanation(self) -> str:
        """What any failure of this test should show."""
        if self._health:
            return self._health._context.text()
        return "" if self._seed is None else f"Reproduce: {self._command()}"

    def _run(self) -> Health:
        config = self._item.config
        garbage.collect_if_due(config)
        register_builtins(config.pluginmanager)
        setting = Setting(
            hook=self._item.ihook,
            root=config.rootpath,
            defaults=flags.ini_defaults(config),
            missing_device=flags.missing_device(config),
            dump_to=self._folder("dump"),
        )
        try:
            options = resolve(self._given(), setting)
        except MissingDeviceError as error:
            if setting.missing_device == "skip":
                raise pytest.skip.Exception(str(error), _use_item_location=True) from None
            raise
        self._seed = options.seed
        self._debugger = stops.debugger_for(config, options, setting)
        health = self._debugger.run() if self._debugger else run(options, setting)
        if config.getoption("modelhealth"):
            self._gate = Gate(baseline_of(self._item), health, options, setting)
        return health

    def _conclude(self, health: Health) -> Health:
        """The one place where a finished run becomes the test's verdict and its result.

        It comes before the body, so the body, the failure and the summary see the same findings.
        """
        context = health._context
        context.reproduce = self._command()
        complete = self._item.config.get_verbosity() >= 2
        context.style = Style(complete=complete, see_all="-vv shows all")
        if folder := self._folder("tensorboard"):
            from pytest_modelhealth.report.tensorboard import write_tensorboard

            write_tensorboard(health.dump, folder)
        if self._gate and not self._item.config.getoption("modelhealth_update"):
            with Progress(self._item, health) as progress:
                self._gate.check(progress)
            if self._gate.result["changes"]:
                context.reproduce += " --modelhealth"
                context.accept = shlex.join(["pytest", self._test(), "--modelhealth-update"])
        self._note_result(health)
        self._add_to_reports(health)
        garbage.leave(self._item.config, parameters_of(health._record))
        return health

    def _note_result(self, health: Health) -> None:
        self.result = result_of(health._record, health._context.verdict)
        self.result["gate"] = self._gate.result if self._gate else None

    def _add_to_reports(self, health: Health) -> None:
        for finding in health.findings:  # for --junitxml
            self._item.user_properties.append(("modelhealth", headline(finding)))
        if any(path.suffix.lower() == ".html" for path in flags.reports(self._item.config)):
            comparison = self._gate.comparison if self._gate else None
            self.plots = plot_data(health._record, comparison, [x.layer for x in health.findings])

    def _given(self) -> dict[str, Any]:
        config = self._item.config
        given = merged(*marked_options(self._item), flags.command_line(config))
        if given.get("train") is not None:  # the user's own code brings the model and the data
            return given
        for name, value in self._from_fixtures.items():
            if given.get(name) is None and value is not None:
                given[name] = value
        if given.get("model") is None:
            given["model"] = flags.ini(config, "config") or None
        return given

    def _folder(self, flag: str) -> Path | None:
        parent = flags.folder(self._item.config, flag)
        return parent / file_name_of(self._item.nodeid) if parent else None

    def _test(self) -> str:
        path = os.path.relpath(self._item.path, self._item.config.invocation_params.dir)
        return f"{Path(path).as_posix()}::{self._item.nodeid.partition('::')[2]}"

    def _command(self) -> str:
        config = self._item.config
        given = flags.command_line(config) | {"seed": self._seed}
        words = ["pytest", self._test()]
        return shlex.join(words + [f"--modelhealth-{name}={given[name]}" for name in sorted(given)])


class DeferredHealth(Health):
    """The `health` fixture. The run waits for the call phase, where an error is a failure."""

    def __init__(self, examination: Examination) -> None:
        self._examination = examination

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_examination":
            raise AttributeError(name)
        return getattr(self._examination.health(), name)

    @property
    def prediction(self) -> Any:
        return self._examination.health().prediction
