"""Repeats a run as far as one step, and watches that step for the place to stop."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Final, Literal

from pytest_modelhealth.backends.callbacks import Callbacks
from pytest_modelhealth.backends.live import LiveLayer, live_layers
from pytest_modelhealth.backends.locations import Locator
from pytest_modelhealth.exam.examine import repeat
from pytest_modelhealth.exam.setting import Setting
from pytest_modelhealth.exam.tripwire import Line, Tripwire
from pytest_modelhealth.spec.options import Options

EVALUATION: Final = "evaluation"
Moment = int | Literal["evaluation"]  # a step, or the prediction after the last one
Watch = Callable[[Any, ExitStack], None]  # what it enters on the stack lasts for the moment


class _Over(BaseException):
    """Ends a replay. The user's `except Exception` must not catch it."""


def replay(options: Options, setting: Setting, moment: Moment, watch: Watch) -> None:
    """With no checks there are no probes, so each call of the model is a real one."""
    __tracebackhide__ = True
    with suppress(_Over), ExitStack() as stack:
        window = _Window(moment, watch, stack)
        repeat(options, setting, window)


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


class Scout:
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
        self._tripwire, self._path, self._announce = Tripwire(line, self._is_due), path, announce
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
        stack.enter_context(self._tripwire.laid())
        for layer in live_layers(model):
            if self._path in layer.paths:
                stack.enter_context(layer.watched(self._enter, self._leave))

    def _enter(self) -> None:
        self._depth += 1
        if self._before is None:
            self._before = self._count
            self._calling = self._count if self._tripwire.is_running(sys._getframe()) else None

    def _leave(self) -> None:
        self._depth -= 1

    def _is_due(self) -> bool:
        self._count += 1
        if self.has_stopped or not (self._depth or self._count == self._aim):
            return False
        self.has_stopped = True
        self._announce()
        return True
