"""Catch neural network bugs in three training steps.

Names load on first use, so a pytest run with no model imports neither torch nor numpy.
PYTEST_DONT_REWRITE: this keeps pytest from warning when the package was imported before it.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pytest_modelhealth import parity as parity
    from pytest_modelhealth import strategies as strategies
    from pytest_modelhealth import synthetic as synthetic
    from pytest_modelhealth.adapters.torch.capture.recorder import set_dump as set_dump
    from pytest_modelhealth.checks import Allow as Allow
    from pytest_modelhealth.dump.analyzer import DumpAnalyzer as DumpAnalyzer
    from pytest_modelhealth.dump.finding import Finding as Finding
    from pytest_modelhealth.dump.rules import (
        OperatorOverflowWatchpoint as OperatorOverflowWatchpoint,
    )
    from pytest_modelhealth.dump.rules import TensorAllZeroWatchpoint as TensorAllZeroWatchpoint
    from pytest_modelhealth.dump.rules import (
        TensorChangeAboveThresholdWatchpoint as TensorChangeAboveThresholdWatchpoint,
    )
    from pytest_modelhealth.dump.rules import (
        TensorChangeBelowThresholdWatchpoint as TensorChangeBelowThresholdWatchpoint,
    )
    from pytest_modelhealth.dump.rules import TensorOverflowWatchpoint as TensorOverflowWatchpoint
    from pytest_modelhealth.dump.rules import TensorRangeWatchpoint as TensorRangeWatchpoint
    from pytest_modelhealth.dump.rules import TensorTooLargeWatchpoint as TensorTooLargeWatchpoint
    from pytest_modelhealth.dump.rules import TensorTooSmallWatchpoint as TensorTooSmallWatchpoint
    from pytest_modelhealth.dump.rules import TensorUnchangedWatchpoint as TensorUnchangedWatchpoint
    from pytest_modelhealth.dump.watchpoints import Watchpoint as Watchpoint
    from pytest_modelhealth.errors import ModelHealthError as ModelHealthError
    from pytest_modelhealth.health.health import Health as Health
    from pytest_modelhealth.health.series import Series as Series
    from pytest_modelhealth.plugin.marker import model_health as model_health
    from pytest_modelhealth.run.examine import examine as examine
    from pytest_modelhealth.run.record import record as record

_HOMES = {
    "examine": "run.examine",
    "record": "run.record",
    "set_dump": "adapters.torch.capture.recorder",
    "DumpAnalyzer": "dump.analyzer",
    "OperatorOverflowWatchpoint": "dump.rules",
    "TensorAllZeroWatchpoint": "dump.rules",
    "TensorChangeAboveThresholdWatchpoint": "dump.rules",
    "TensorChangeBelowThresholdWatchpoint": "dump.rules",
    "TensorOverflowWatchpoint": "dump.rules",
    "TensorRangeWatchpoint": "dump.rules",
    "TensorTooLargeWatchpoint": "dump.rules",
    "TensorTooSmallWatchpoint": "dump.rules",
    "TensorUnchangedWatchpoint": "dump.rules",
    "Watchpoint": "dump.watchpoints",
    "Allow": "checks",
    "Finding": "dump.finding",
    "Health": "health.health",
    "ModelHealthError": "errors",
    "Series": "health.series",
    "model_health": "plugin.marker",
}

_MODULES = ("parity", "strategies", "synthetic")

__all__ = sorted([*_HOMES, *_MODULES])


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)


def _decline_assert_rewriting() -> None:
    """pytest would compile each of our modules anew, in every run of a fresh or read-only install.

    It has no public way to unmark a package. Should this list go, imports only get slower.
    """
    for finder in sys.meta_path:
        if isinstance(marked := getattr(finder, "_must_rewrite", None), set):
            marked.difference_update({__name__, f"{__name__}.plugin"})


_decline_assert_rewriting()
