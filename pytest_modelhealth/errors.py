"""Errors for bad input. Each names the cause and the fix, and is shown without a traceback."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class ModelHealthError(ValueError):
    """The run could not be made, or a question could not be answered, as it was asked."""


class ArgumentError(ModelHealthError, TypeError):
    """An unknown or mistyped argument, which Python callers expect as a TypeError."""


class MissingDeviceError(ModelHealthError):
    """The device is not on this machine, and running on the CPU was ruled out."""


def did_you_mean(given: object, choices: Iterable[str]) -> str:
    """A sentence with the nearest choices, with a leading space, or "" if none is near."""
    from difflib import get_close_matches

    near = get_close_matches(str(given), list(choices), n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or name the extra that brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ModelHealthError(
            f"This needs {module}, which does not import ({error}). "
            f"Install the extra: pytest-modelhealth[{extra}]"
        ) from None


def first_line(error: BaseException | None) -> str:
    return str(error).strip().partition("\n")[0]


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note`, which Python 3.10 lacks."""
    vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]
