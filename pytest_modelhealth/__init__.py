"""Catch neural network bugs in three training steps.

Names load on first use, so a pytest run with no model imports neither torch nor numpy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_modelhealth.dump.finding import Allow as Allow
    from pytest_modelhealth.dump.finding import Finding as Finding
    from pytest_modelhealth.errors import ModelHealthError as ModelHealthError
    from pytest_modelhealth.health.health import Health as Health
    from pytest_modelhealth.health.series import Series as Series

_HOMES = {
    "Allow": "dump.finding",
    "Finding": "dump.finding",
    "Health": "health.health",
    "ModelHealthError": "errors",
    "Series": "health.series",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
