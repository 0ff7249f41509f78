"""How long to wait for a program, or for the other ranks."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable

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
