"""Finds the optional C kernel. Imports neither torch nor numpy, so the pytest header can ask."""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING, Protocol

_SWITCH = "MODELHEALTH_KERNEL"
_WIDTH = 11  # of a row of dump.statistics, which imports numpy

if TYPE_CHECKING:
    from collections.abc import Callable

    class Kernel(Protocol):
        """The C extension."""

        INSTRUCTIONS: str
        MEASURE: int  # one tensor
        COPY: int  # the first of two, which is also copied into the second
        SUBTRACT: int  # the first less the second

        def bind(
            self,
            mode: int,
            rows: bytearray,
            classes: tuple[type, ...],
            export: object,
            otherwise: Callable[..., int],
            /,
        ) -> Callable[..., int]:
            """A function that appends its tensors' statistics to `rows`, and gives their index.

            It reads dense CPU floats of exactly these `classes`, through the DLPack exchange
            table or function in `export`. Any other call goes to `otherwise`.
            """


def is_switched_off() -> bool:
    return os.environ.get(_SWITCH, "").lower() in ("off", "0", "false", "no")


def load() -> Kernel | None:
    """The extension, or None when it was not built or is switched off."""
    if is_switched_off():
        return None
    try:
        extension = import_module("pytest_modelhealth.adapters._kernel")
    except ImportError:
        return None
    # An editable install keeps the build of an earlier checkout.
    return extension if getattr(extension, "WIDTH", None) == _WIDTH else None


def describe() -> str:
    """What takes the statistics of CPU tensors."""
    if extension := load():
        return f"C kernel ({extension.INSTRUCTIONS})"
    return f"torch ({_SWITCH}=off)" if is_switched_off() else "torch (the C kernel is not built)"
