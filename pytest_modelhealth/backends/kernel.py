"""Finds the optional C kernel. Imports neither torch nor numpy, so the pytest header can ask."""

from __future__ import annotations

import os
from importlib import import_module
from types import ModuleType

_SWITCH = "MODELHEALTH_KERNEL"


def _switched_off() -> bool:
    return os.environ.get(_SWITCH, "").lower() in ("off", "0", "false", "no")


def load() -> ModuleType | None:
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
