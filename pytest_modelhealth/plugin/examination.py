"""One test's run: from its marks and fixtures to a `Health`, and from there to a verdict."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest
from torch import nn

from pytest_modelhealth.dump.analyzer import DumpAnalyzer
from pytest_modelhealth.dump.finding import Verdict
from pytest_modelhealth.dump.ranks import whole
from pytest_modelhealth.errors import MissingDeviceError, ModelHealthError
from pytest_modelhealth.files import file_name_of
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.health.series import Presentation
from pytest_modelhealth.plugin import flags, gating, private
from pytest_modelhealth.plugin.failures import FindingsError
from pytest_modelhealth.plugin.gating import Progress
from pytest_modelhealth.plugin.marker import marked_options
from pytest_modelhealth.report.entries import Result, parameters_of, result_of
from pytest_modelhealth.report.findings import headline
from pytest_modelhealth.report.plot_data import PlotData, plot_data
from pytest_modelhealth.report.text import Style
from pytest_modelhealth.run.context import RunContext
from pytest_modelhealth.run.debugger import Debugger
from pytest_modelhealth.run.examine import resolve, run
from pytest_modelhealth.run.gating import Gate, sketching
from pytest_modelhealth.run.hooks import current_hooks
from pytest_modelhealth.spec.options import Options, merged


def debugger_for(config: pytest.Config, options: Options, context: RunContext) -> Debugger | None:
    if not flags.wants_debugger(config):
        return None

    def announce(text: str) -> None:
        capture = config.pluginmanager.getplugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            print(f"\n{text}", flush=True)

    return Debugger(options, context, config.getoption("modelhealth_break_at"), announce)


class Examination:
    def __init__(self, item: pytest.Item, from_fixtures: Mapping[str, Any]) -> None:
        self._item = item
        self._from_fixtures = from_fixtures
        self._seed: int | None = None
        self._debugger: Debugger | None = None
        self._health: Health | None = None
        self._error: BaseException | None = None
        self._gate: Gate | None = None
        self._result: Result | None = None
        self._plots: PlotData | None = None
        self._reports: list[pytest.TestReport] = []  # of the call, after those of its subtests
        self._has_failed = False
        self._updates = bool(item.config.getoption("modelhealth_update"))
        self._style = Style(complete=item.config.get_verbosity() >= 2, see_all="-vv shows all")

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
        """The body has raised nothing."""
        health, gate = self.health(), self._gate
        if gate and gate.refusal:
            raise ModelHealthError(gate.refusal)
        if health.findings:
            raise FindingsError(self.explanation())
        if gate and self._updates and not self._has_failed:
            with Progress(self._item, health._record) as progress:
                gate.measure(progress)  # now, while the fixtures that the runs need are alive

    def finish(self) -> None:
        """The teardown has passed. Only now is it known whether the test did."""
        # unittest and subtests fail without raising, and other plugins may change a report later.
        has_passed = not self._has_failed and all(report.passed for report in self._reports[-1:])
        if self._gate and self._health and self._updates and has_passed:
            self._note_result(self._health, self._gate.update(self._health._context.verdict))

    def attach(self, report: pytest.TestReport) -> None:
        """Put the result on a report, by which it reaches the summary from any xdist worker."""
        self._has_failed |= report.failed
        if report.when == "call":
            self._reports.append(report)
            if self._result:
                vars(report).update(modelhealth=self._result, modelhealth_plots=self._plots)
        elif report.when == "teardown" and self._result and self._updates:
            vars(report)["modelhealth_updated"] = self._result

    def explanation(self) -> str:
        """What any failure of this test should show."""
        if self._health:
            return self._health._context.text()
        return "" if self._seed is None else f"Reproduce: {self._command()}"

    def _run(self) -> Health:
        config = self._item.config
        gating.collect_if_due(config)
        context = RunContext(
            hook=current_hooks(),
            root=config.rootpath,
            defaults=flags.ini_defaults(config),
            missing_device=flags.missing_device(config),
            dump_to=self._folder("dump"),
        )
        try:
            options = resolve(self._levels(), context)
        except MissingDeviceError as error:
            if context.missing_device == "skip":
                raise private.skip_at_test(str(error)) from None
            raise
        self._seed = options.seed
        context = replace(context, hook=replace(context.hook, presentation=self._presentation()))
        if config.getoption("modelhealth"):
            options = sketching(options)
            context = context.reviewed_by(partial(self._gated, options, context))
        self._debugger = debugger_for(config, options, context)
        return self._debugger.run() if self._debugger else run(options, context)

    def _gated(
        self, options: Options, context: RunContext, dump: DumpAnalyzer, verdict: Verdict
    ) -> Verdict:
        """Part of the run, so that `run_end`, the body and the summary see the same findings."""
        record = whole(dump)
        baselines = gating.baselines(self._item.config)
        baseline = baselines.baseline(self._item, record)
        self._gate = Gate(baseline, record, options, context, self._style)
        with Progress(self._item, record) as progress:
            return baselines.review(self._item, self._gate, verdict, progress)

    def _presentation(self) -> Presentation:
        config, command = self._item.config, self._command()
        if against := config.pluginmanager.get_plugin("modelhealth-against"):
            flag = shlex.quote(f"--modelhealth-against={against.base.ref}")
            return Presentation(self._style, f"{command} {flag}", against.advice(self._item))
        update = shlex.join(["pytest", self._test(), "--modelhealth-update"])
        command += " --modelhealth" if config.getoption("modelhealth") else ""
        return Presentation(self._style, command, f"To accept the change: {update}")

    def _conclude(self, health: Health) -> Health:
        if folder := self._folder("tensorboard"):
            from pytest_modelhealth.report.tensorboard import write_tensorboard

            write_tensorboard(health.dump, folder)
        self._note_result(health, health._context.verdict)
        self._add_to_reports(health)
        gating.leave(self._item.config, parameters_of(health._record))
        return health

    def _note_result(self, health: Health, verdict: Verdict) -> None:
        self._result = result_of(health._record, verdict, self._gate.result if self._gate else None)

    def _add_to_reports(self, health: Health) -> None:
        for finding in health.findings:  # for --junitxml
            self._item.user_properties.append(("modelhealth", headline(finding)))
        if any(path.suffix.lower() == ".html" for path in flags.reports(self._item.config)):
            comparison = self._gate.comparison if self._gate else None
            self._plots = plot_data(health._record, comparison, [x.layer for x in health.findings])

    def _levels(self) -> list[Mapping[str, Any]]:
        """The options of each mark and of the flags, then each that fills a gap in those."""
        config = self._item.config
        levels = [*marked_options(self._item), flags.command_line(config)]
        given, defaults = merged(*levels), dict(self._from_fixtures)
        if given.get("train") is not None and isinstance(defaults.get("model"), nn.Module):
            del defaults["model"]  # it would be taken for the one that the code trains
        if defaults.get("model") is None:
            defaults["model"] = flags.ini(config, "config") or None
        gaps = {k: v for k, v in defaults.items() if v is not None and given.get(k) is None}
        return [*levels, gaps]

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
