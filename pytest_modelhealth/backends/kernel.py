"""Finds the optional C kernel. Imports neither torch nor numpy, so the pytest header can ask."""

from __future__ import annotations

import os
from importlib import import_module
from typing import Protocol

_SWITCH = "MODELHEALTH_KERNEL"


class Kernel(Protocol):
    """The C extension. Each function appends a row of statistics to `rows`, and gives its index."""

    INSTRUCTIONS: str
    FLOAT32: int
    BFLOAT16: int
    FLOAT64: int

    def measure(self, rows: bytearray, type: int, count: int, values: int, /) -> int: ...
    def copy(self, rows: bytearray, type: int, count: int, values: int, into: int, /) -> int: ...
    def subtract(self, rows: bytearray, type: int, count: int, values: int, old: int, /) -> int: ...


def _switched_off() -> bool:
    return os.environ.get(_SWITCH, "").lower() in ("off", "0", "false", "no")


def load() -> Kernel | None:
    """The extension, or None when it was not built or is switched off."""
    if _switched_off():
        return None
    try:
        return import_module("pytest_modelhealth.backends._kernel")
    except ImportError:
        return None


def describe() -> str:
    """What takes the statistics of CPU tensors."""
    if extension := load():
        return f"C kernel ({extension.INSTRUCTIONS})"
    return f"torch ({_SWITCH}=off)" if _switched_off() else "torch (the C kernel is not built)"
