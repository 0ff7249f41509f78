"""The pluggy hooks. Built-in loaders, backends and checks use them as a third party's do."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from pytest_modelhealth.adapters.job import Backend
    from pytest_modelhealth.dump.analyzer import DumpAnalyzer
    from pytest_modelhealth.dump.finding import Finding
    from pytest_modelhealth.health.health import Health
    from pytest_modelhealth.spec.config.source import ConfigSource
    from pytest_modelhealth.spec.options import Options

hookspec = pluggy.HookspecMarker("pytest")


@hookspec(firstresult=True)
def pytest_modelhealth_load_config(source: ConfigSource) -> Mapping[str, Any] | None:
    """Turn a config into options, with a factory under "model". None: not my format."""


@hookspec(firstresult=True)
def pytest_modelhealth_model_options(model: object, options: Options) -> Mapping[str, Any] | None:
    """Options that a built model brings along. They fill only those that the user left unset."""


@hookspec(firstresult=True)
def pytest_modelhealth_backend(model: object) -> Backend | None:
    """The function that trains and records this model. None: not my framework."""


@hookspec
def pytest_modelhealth_check(dump: DumpAnalyzer) -> Iterable[Finding] | None:
    """Judge a finished run."""


@hookspec
def pytest_modelhealth_run_start(model: object, options: Options) -> None:
    """The model is built and has not run yet."""


@hookspec
def pytest_modelhealth_step_start(model: object, step: int) -> None:
    """Before the step's first forward pass."""


@hookspec
def pytest_modelhealth_step_end(model: object, step: int, loss: float | None) -> None:
    """After the step's update."""


@hookspec
def pytest_modelhealth_evaluation_start(model: object) -> None:
    """After the last step, before the prediction and the probes in eval mode."""


@hookspec
def pytest_modelhealth_evaluation_end(model: object, prediction: object) -> None:
    """After the prediction and the probes in eval mode."""


@hookspec
def pytest_modelhealth_run_end(health: Health) -> None:
    """The run is judged."""
