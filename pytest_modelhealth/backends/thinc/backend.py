"""The Thinc backend's entry: a few recorded steps of a model or of a spaCy component."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import thinc
from thinc.api import Model

from pytest_modelhealth.backends.job import Job
from pytest_modelhealth.backends.locations import Locator
from pytest_modelhealth.backends.thinc.bare import Bare
from pytest_modelhealth.backends.thinc.layout import Layout
from pytest_modelhealth.backends.thinc.objective import Objective
from pytest_modelhealth.backends.thinc.probes.prober import Prober
from pytest_modelhealth.backends.thinc.recorder import Recorder
from pytest_modelhealth.backends.thinc.state import preserved
from pytest_modelhealth.backends.thinc.stepping import build_optimizer, update
from pytest_modelhealth.backends.thinc.values import arrays_in
from pytest_modelhealth.dump.statistics import nonfinite_rows
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.spec.options import Options

_TORCH_ONLY = {
    "compute_loss": "pass loss=, which returns (gradient, loss)",
    "scheduler": "give the optimizer a schedule as its learn_rate",
    "accumulate": "pass a larger batch",
    "precision": "Thinc's layers compute in float32",
}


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
    from pytest_modelhealth.backends.thinc.component import Component, Tok2Vec, chosen_pipe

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
