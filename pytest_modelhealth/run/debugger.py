"""Stops in the user's own code, by repeating a run under its seed as far as the failing step."""

from __future__ import annotations

import sys
from bdb import BdbQuit
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, Literal

from pytest_modelhealth.adapters.job import Callbacks
from pytest_modelhealth.adapters.live import LiveLayer, live_layers
from pytest_modelhealth.adapters.locations import Locator
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import glob_matches, lineage
from pytest_modelhealth.dump.records import Header
from pytest_modelhealth.errors import ModelHealthError, did_you_mean
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.report.findings import headline
from pytest_modelhealth.report.text import layer_name
from pytest_modelhealth.run.breakpoints import Breakpoint, Line
from pytest_modelhealth.run.context import RunContext
from pytest_modelhealth.run.examine import repeat, run
from pytest_modelhealth.spec.options import Options

EVALUATION: Final = "evaluation"
Moment = int | Literal["evaluation"]  # a step, or the prediction after the last one
Watch = Callable[[Any, ExitStack], None]  # what it enters on the stack lasts for the moment


class _Over(BaseException):
    """Ends a replay. The user's `except Exception` must not catch it."""


def replay(options: Options, context: RunContext, moment: Moment, watch: Watch) -> None:
    """With no checks there are no probes, so each call of the model is a real one."""
    __tracebackhide__ = True
    with suppress(_Over), ExitStack() as stack:
        window = _Window(moment, watch, stack)
        repeat(options, context, window)


class _Window(Callbacks):
    needs_evaluation = True

    def __init__(self, moment: Moment, watch: Watch, stack: ExitStack) -> None:
        self._moment, self._watch, self._stack = moment, watch, stack

    def step_start(self, model: Any, step: int) -> None:
        if step == self._moment:
            self._stack.close()  # step 0 starts again when it makes parameters
            self._watch(model, self._stack)

    def step_end(self, model: Any, step: int, loss: float | None) -> None:
        if step == self._moment:
            raise _Over

    def evaluation_start(self, model: Any) -> None:
        if self._moment != EVALUATION:
            raise _Over
        self._watch(model, self._stack)

    def evaluation_end(self, model: Any, prediction: Any) -> None:
        raise _Over


class LayerFinder:
    """Finds the first wanted layer that runs, and the user's line that calls it."""

    def __init__(self, is_wanted: Callable[[str], bool], locator: Locator) -> None:
        self._is_wanted, self._locator = is_wanted, locator
        self.layer: LiveLayer | None = None
        self.caller: str | None = None

    def watch(self, model: Any, stack: ExitStack) -> None:
        for layer in live_layers(model):
            if any(map(self._is_wanted, layer.paths)):
                stack.enter_context(layer.watched(partial(self._enter, layer), lambda: None))

    def _enter(self, layer: LiveLayer) -> None:
        self.layer, self.caller = layer, self._locator.here()
        raise _Over


class Passes:
    """Counts the passes over a line, and stops on one inside the layer or on the one aimed at."""

    def __init__(self, line: Line, path: str, announce: Callable[[], None]) -> None:
        self._breakpoint, self._path, self._announce = (
            Breakpoint(line, self._is_due),
            path,
            announce,
        )
        self._count = self._depth = 0
        self._aim: int | None = None
        self._calling: int | None = None  # the pass that called the layer
        self._before: int | None = None  # how many came before the layer's first call
        self.has_stopped = False

    @property
    def nearest(self) -> int | None:
        """The pass that called the layer, else the first after it, else the last before it."""
        return self._calling or min((self._before or 0) + 1, self._count) or None

    def aim(self) -> None:
        self._aim = self.nearest

    def watch(self, model: Any, stack: ExitStack) -> None:
        self._count = self._depth = 0
        stack.enter_context(self._breakpoint.laid())
        for layer in live_layers(model):
            if self._path in layer.paths:
                stack.enter_context(layer.watched(self._enter, self._leave))

    def _enter(self) -> None:
        self._depth += 1
        if self._before is None:
            self._before = self._count
            self._calling = self._count if self._breakpoint.is_running(sys._getframe()) else None

    def _leave(self) -> None:
        self._depth -= 1

    def _is_due(self) -> bool:
        self._count += 1
        if self.has_stopped or not (self._depth or self._count == self._aim):
            return False
        self.has_stopped = True
        self._announce()
        return True


@dataclass(frozen=True)
class Debugger:
    """Stops once: in the first layer that matches `at`, else where the first finding is."""

    options: Options
    context: RunContext
    at: str | None
    announce: Callable[[str], None]

    def run(self) -> Health:
        """The run itself. If the model raises, stop in the named layer before passing that on."""
        __tracebackhide__ = True
        progress = _Progress()
        try:
            return run(self.options, self.context.followed_by(progress))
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
        finder = LayerFinder(is_wanted, Locator(self.context.root, Header()))
        replay(self.options, self.context, moment, finder.watch)
        if finder.layer is None:
            return False
        code = getattr(finder.layer.forward, "__code__", None)
        lines = [Line(code.co_filename, code.co_firstlineno)] if code else []
        if finder.caller:
            lines.insert(0 if finder.layer.is_stock else len(lines), self._line(finder.caller))
        return any(self._stop_on(line, finder.layer.paths[0], moment, why) for line in lines)

    def _stop_on(self, line: Line, path: str, moment: Moment, why: str) -> bool:
        """One line may serve many layers. A first replay finds out which pass is this layer's."""
        __tracebackhide__ = True
        when = "in evaluation" if moment == EVALUATION else f"at step {moment}"
        message = f"Stopping for {layer_name(path)} {when}" + (f": {why}" if why else "")
        passes = Passes(line, path, lambda: self.announce(message))
        try:
            replay(self.options, self.context, moment, passes.watch)
        except BdbQuit:
            return True
        except Exception:
            if passes.has_stopped or passes.nearest is None:
                raise
        if not passes.has_stopped and passes.nearest is not None:
            passes.aim()
            with suppress(BdbQuit):
                replay(self.options, self.context, moment, passes.watch)
        return passes.has_stopped

    def _line(self, location: str) -> Line:
        file, _, number = location.rpartition(":")
        return Line(str(self.context.root / file), int(number) if number.isdecimal() else 0)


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
