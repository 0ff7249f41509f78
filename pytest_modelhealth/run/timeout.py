"""How long to wait for a program, or for the other ranks."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from pytest_modelhealth.errors import ModelHealthError

VARIABLE = "MODELHEALTH_TIMEOUT"
DEFAULT_SECONDS = 120.0
ADVICE = f"If it only needs longer, set {VARIABLE} to more seconds, or to 0 for no limit."


def time_limit() -> float:
    """In seconds. Infinite if the user turned it off."""
    text = os.environ.get(VARIABLE) or str(DEFAULT_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ModelHealthError(
            f"{VARIABLE}={text!r:.80} is not valid: give seconds, or 0 for none."
        )
    return seconds or math.inf


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 0.01
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(1.5 * pause, 0.5)
    return True


class _Hung(BaseException):
    """Passes the program's own `except Exception` clauses."""


class Alarm:
    """Interrupts a function of this process that goes too long without a `reset`.

    It needs the main thread and SIGALRM, and gives way to whoever holds that timer already.
    """

    def __init__(self) -> None:
        self._seconds = time_limit()
        self._is_set = False
        self._previous: Any = None

    def __enter__(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and hasattr(signal, "setitimer") and self._seconds < math.inf:
            self._is_set = not signal.getitimer(signal.ITIMER_REAL)[0]
        if self._is_set:
            self._previous = signal.signal(signal.SIGALRM, self._ring)
            self.reset()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._is_set:
            self._is_set = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, self._previous or signal.SIG_DFL)
        if isinstance(error, _Hung):
            raise ModelHealthError(
                f"The training function made no optimizer step for {self._seconds:g} s, and was "
                f"stopped. {ADVICE} It was here:\n{error}"
            ) from None

    def reset(self) -> None:
        if self._is_set:
            signal.setitimer(signal.ITIMER_REAL, self._seconds, self._seconds)

    def _ring(self, number: int, frame: FrameType | None) -> None:
        modules = [str(one.f_globals.get("__name__")) for one, _ in traceback.walk_stack(frame)]
        if not any(name == "bdb" or "pydevd" in name for name in modules):  # paused in a debugger
            raise _Hung("".join(traceback.format_stack(frame, limit=3)).rstrip())
