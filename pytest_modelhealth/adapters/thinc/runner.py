"""A few recorded steps of a Thinc model or of a spaCy component."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import thinc
from thinc.api import Adam, Model, Optimizer, registry

from pytest_modelhealth.adapters.job import DEFAULT_RATE, Job, note_default_optimizer
from pytest_modelhealth.adapters.locations import Locator
from pytest_modelhealth.adapters.thinc.layout import Layout, WrappedParam
from pytest_modelhealth.adapters.thinc.objective import Bare, Objective
from pytest_modelhealth.adapters.thinc.private import preserved
from pytest_modelhealth.adapters.thinc.probes.prober import Prober
from pytest_modelhealth.adapters.thinc.recorder import Recorder
from pytest_modelhealth.adapters.thinc.values import arrays_in
from pytest_modelhealth.dump.records import Run
from pytest_modelhealth.dump.statistics import nonfinite_rows
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.spec.config.targets import instantiate, is_call
from pytest_modelhealth.spec.config.thinc import config_errors
from pytest_modelhealth.spec.options import Options

_TORCH_ONLY = {
    "compute_loss": "pass loss=, which returns (gradient, loss)",
    "scheduler": "give the optimizer a schedule as its learn_rate",
    "accumulate": "pass a larger batch",
    "precision": "Thinc's layers compute in float32",
}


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


def run(job: Job) -> Callable[[], Any]:
    __tracebackhide__ = True
    for name, instead in _TORCH_ONLY.items():
        if getattr(job.options, name) != getattr(Options(), name):
            raise ModelHealthError(f"{name}= is for torch models: {instead}.")
    is_lent = job.borrowed and isinstance(job.model, Model)
    with preserved(job.model) if is_lent else nullcontext(), warnings.catch_warnings():
        # NaN and overflow are reported as findings, so numpy's warnings of them add nothing.
        warnings.simplefilter("ignore", RuntimeWarning)
        objective = _objective(job)
        prober = _train(objective, job)
        job.hook.evaluation_start(model=objective.model)
        prediction = prober.after_training()
        job.hook.evaluation_end(model=objective.model, prediction=prediction)
    return lambda: prediction


def _objective(job: Job) -> Objective:
    __tracebackhide__ = True
    inferred = job.record.header.run.inferred
    if isinstance(job.model, Model):
        return Bare(job.model, job.options, inferred)
    from pytest_modelhealth.adapters.thinc.component import Component, Tok2Vec, chosen_pipe

    # Labels, vocabulary and listeners all change, so the user's own pipeline is copied.
    nlp = copy.deepcopy(job.model) if job.borrowed else job.model
    pipe = chosen_pipe(nlp, job.options.component)
    if isinstance(pipe, Tok2Vec):  # it has no loss of its own
        return Bare(pipe.model, job.options, inferred)
    return Component(nlp, pipe, job.options, inferred)


def _train(objective: Objective, job: Job) -> Prober:
    __tracebackhide__ = True
    header, model, options = job.record.header, objective.model, job.options
    _describe(objective, job)
    layout = Layout(model, header, Locator(job.root, header), objective.frozen)
    if not layout.trainable():
        raise ModelHealthError(
            "The model has no trainable parameter, so there is no step to take. "
            "Pass its layers to Model(..., layers=[...]), where walk() finds them."
        )
    optimizer = build_optimizer(options.optimizer, objective, header.run)
    recorder, prober = (
        Recorder(layout, job.record, options.keep),
        Prober(layout, objective, options),
    )
    for step in range(options.steps):
        job.hook.step_start(model=model, step=step)
        layout.clear_gradients()
        refusal, loss, rate = None, math.nan, float(optimizer.learn_rate)
        try:
            with prober.watching(step), recorder.listening():
                loss = objective.learn()
        except ValueError as error:  # spaCy raises one for a loss that is NaN
            refusal = error
        recorder.before_update()
        if refusal is None:
            update(layout, optimizer, options.clip_norm)
        chunk = recorder.after_update(step, loss, rate)
        is_broken = bool(nonfinite_rows(chunk.rows).any())
        if refusal and (isinstance(refusal, ModelHealthError) or not is_broken):
            raise refusal
        job.hook.step_end(model=model, step=step, loss=loss)
        prober.after_step(loss)
        if refusal:
            break
    return prober


def _describe(objective: Objective, job: Job) -> None:
    run, ops = job.record.header.run, objective.model.ops
    run.backend, run.version = "thinc", thinc.__version__
    run.device = "cpu" if ops.device_type == "cpu" else f"cuda:{ops.device_id}"
    run.models[""], run.same_batch = objective.title, True
    run.reinitialised |= objective.is_fresh
    inputs = objective.inputs
    # Synthetic sentences differ in length from seed to seed, so only their number counts.
    is_text = isinstance(inputs, list) and not arrays_in(inputs)
    run.input_shapes = [[len(inputs)]] if is_text else [list(a.shape) for a in arrays_in(inputs)]
