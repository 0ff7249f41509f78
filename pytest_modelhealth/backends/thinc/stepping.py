"""The optimizer of a Thinc run, and one update by it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from thinc.api import Adam, Optimizer, registry

from pytest_modelhealth.backends.job import DEFAULT_RATE, note_default_optimizer
from pytest_modelhealth.backends.thinc.layout import Layout, WrappedParam
from pytest_modelhealth.backends.thinc.objective import Objective
from pytest_modelhealth.dump.records import Run
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.spec.config.targets import instantiate, is_call
from pytest_modelhealth.spec.config.thinc import config_errors


def build_optimizer(option: Any, objective: Objective, run: Run) -> Any:
    if option is None and (optimizer := objective.optimizer()) is None:
        note_default_optimizer(run)
        return Adam(DEFAULT_RATE)
    if option is not None:
        optimizer = _from_option(option, objective.model)
    if not isinstance(optimizer, Optimizer):
        raise ModelHealthError(
            "For a Thinc model, optimizer= makes a new Thinc optimizer for each run: pass "
            'lambda model: Adam(0.001), or {"@optimizers": "Adam.v1", "learn_rate": 0.001}.'
        )
    run.scheduled = "learn_rate" in optimizer.schedules
    return optimizer


def _from_option(option: Any, model: Any) -> Any:
    if is_call(option):
        return instantiate(option, "optimizer")
    if isinstance(option, Mapping):
        with config_errors("optimizer"):
            return registry.resolve({"optimizer": dict(option)})["optimizer"]
    return None if isinstance(option, Optimizer) else option(model)


def update(layout: Layout, optimizer: Any, clip_norm: float | None) -> None:
    """As `finish_update`, but the gradients stay for the step's hook to see, as torch's do."""
    gradients = {w: g for w in layout.trainable() if (g := w.param.gradient()) is not None}
    scale = 1.0
    if clip_norm:
        norm = math.hypot(*(float(np.linalg.norm(one)) for one in gradients.values()))
        scale = min(1.0, clip_norm / (norm + 1e-6))
    for weight, gradient in gradients.items():
        model = weight.param.model
        is_wrapped = isinstance(weight.param, WrappedParam)
        value = weight.value() if is_wrapped else model.get_param(weight.param.name)
        given = gradient * scale if is_wrapped else model.ops.asarray(gradient * scale)
        weight.param.assign(optimizer((model.id, weight.param.name), value, given)[0])
    optimizer.step_schedules()
