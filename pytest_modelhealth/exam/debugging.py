"""Stops in the user's own code, by repeating a run under its seed as far as the failing step."""

from __future__ import annotations

from bdb import BdbQuit
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pytest_modelhealth.backends.callbacks import Callbacks
from pytest_modelhealth.backends.locations import Locator
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import glob_matches, lineage
from pytest_modelhealth.dump.records import Header
from pytest_modelhealth.errors import ModelHealthError, did_you_mean
from pytest_modelhealth.exam.examine import run
from pytest_modelhealth.exam.replaying import EVALUATION, Moment, Passes, Scout, replay
from pytest_modelhealth.exam.setting import Setting
from pytest_modelhealth.exam.tripwire import Line
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.report.findings import headline
from pytest_modelhealth.report.words import layer_name
from pytest_modelhealth.spec.options import Options


@dataclass(frozen=True)
class Debugger:
    """Stops once: in the first layer that matches `at`, else where the first finding is."""

    options: Options
    setting: Setting
    at: str | None
    announce: Callable[[str], None]

    def run(self) -> Health:
        """The run itself. If the model raises, stop in the named layer before passing that on."""
        __tracebackhide__ = True
        progress = _Progress()
        try:
            return run(self.options, self.setting.followed_by(progress))
        except Exception as error:
            if self.at is not None and progress.step is not None:
                with suppress(type(error)):
                    self._stop_at(self.at, progress.step)
            raise

    def stop(self, health: Health) -> None:
        __tracebackhide__ = True
        header, finding = health._record.header, next(iter(health.findings), None)
        step = finding.step or 0 if finding else 0
        if self.options.train is not None and (finding or self.at is not None):
            _require_repeatable(self.options, header)
        if self.at is not None:
            _require_match(self.at, header)
            if not self._stop_at(self.at, step):
                raise ModelHealthError(
                    f"There is nowhere to stop: no layer that matches {self.at!r} runs in step "
                    f"{step}, or its source cannot be read."
                )
        elif finding and not self._stop_for(finding, header, step):
            self.announce(f"There is no source to stop in for {headline(finding)}")

    def _stop_for(self, finding: Finding, header: Header, step: int) -> bool:
        __tracebackhide__ = True
        moment: Moment = EVALUATION if finding.kind == "eval-nondeterminism" else step
        ran = (header.nodes.get(path) for path in lineage(finding.layer))
        node = next((one for one in ran if one and one.entered is not None), None)
        path, why = node.name if node else "", headline(finding)
        # A layer with code of its own is entered, though its finding shows the line that calls it.
        is_call = node and node.definition and finding.location == node.location
        line = None if is_call else finding.location
        if line and self._stop_on(self._line(line), path, moment, why):
            return True
        return self._stop_in(lambda name: name == path, moment, why)

    def _stop_at(self, glob: str, step: int) -> bool:
        __tracebackhide__ = True
        return self._stop_in(lambda name: glob_matches(glob, name), step, "")

    def _stop_in(self, is_wanted: Callable[[str], bool], moment: Moment, why: str) -> bool:
        """Stop in the layer's own forward, else in the one that calls it, else in the stock one."""
        __tracebackhide__ = True
        scout = Scout(is_wanted, Locator(self.setting.root, Header()))
        replay(self.options, self.setting, moment, scout.watch)
        if scout.layer is None:
            return False
        code = getattr(scout.layer.forward, "__code__", None)
        lines = [Line(code.co_filename, code.co_firstlineno)] if code else []
        if scout.caller:
            lines.insert(0 if scout.layer.is_stock else len(lines), self._line(scout.caller))
        return any(self._stop_on(line, scout.layer.paths[0], moment, why) for line in lines)

    def _stop_on(self, line: Line, path: str, moment: Moment, why: str) -> bool:
        """One line may serve many layers. A first replay finds out which pass is this layer's."""
        __tracebackhide__ = True
        when = "in evaluation" if moment == EVALUATION else f"at step {moment}"
        message = f"Stopping for {layer_name(path)} {when}" + (f": {why}" if why else "")
        passes = Passes(line, path, lambda: self.announce(message))
        try:
            replay(self.options, self.setting, moment, passes.watch)
        except BdbQuit:
            return True
        except Exception:
            if passes.has_stopped or passes.nearest is None:
                raise
        if not passes.has_stopped and passes.nearest is not None:
            passes.aim()
            with suppress(BdbQuit):
                replay(self.options, self.setting, moment, passes.watch)
        return passes.has_stopped

    def _line(self, location: str) -> Line:
        file, _, number = location.rpartition(":")
        return Line(str(self.setting.root / file), int(number) if number.isdecimal() else 0)


def _require_repeatable(options: Options, header: Header) -> None:
    if not callable(options.train) or not header.run.reinitialised:
        raise ModelHealthError(
            "The debugger flags repeat the run in this process, so with them train= must be a "
            "function that builds its own model. Else write breakpoint() in your forward."
        )


def _require_match(glob: str, header: Header) -> None:
    nodes = [node for node in header.nodes.values() if not node.is_call]
    names = [name for node in nodes for name in (node.name, *node.aliases)]
    if not any(glob_matches(glob, name) for name in names):
        known = ", ".join(filter(None, names[:9]))
        raise ModelHealthError(
            f"There is nowhere to stop: {glob!r} matches no layer."
            + (did_you_mean(glob, names) or f" Layers go by their dotted paths, such as {known}.")
        )


class _Progress(Callbacks):
    step: int | None = None

    def step_start(self, model: Any, step: int) -> None:
        self.step = step
