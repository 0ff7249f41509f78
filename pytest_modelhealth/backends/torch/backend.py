"""The torch backend's entry: prepare a model, run it, and hand it back as it was."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import nn

from pytest_modelhealth.backends.job import Job
from pytest_modelhealth.backends.torch.objective import Objective
from pytest_modelhealth.backends.torch.runner import ModelGrew, Runner
from pytest_modelhealth.backends.torch.state import ModelState, tensors_of


def run(job: Job) -> Callable[[], Any]:
    __tracebackhide__ = True
    model, state = job.model, None
    if job.borrowed and any(map(nn.parameter.is_lazy, tensors_of(model))):
        model = _lazy_copy(model)
    elif job.borrowed:
        state = ModelState(model)
        state.copy_trainable()
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            state.guarded() if state else nullcontext(),
        ):
            runner = _train(model, job, state)
            return _evaluate(runner, model, job, now=state is not None)
    finally:
        if state:
            state.restore()


def _train(model: nn.Module, job: Job, state: ModelState | None) -> Runner:
    __tracebackhide__ = True
    header = job.record.header
    header.run.version = str(torch.__version__)
    tensors = tensors_of(model)
    needs_set_up = any(map(nn.parameter.is_lazy, tensors))
    if {tensor.device for tensor in tensors} - {torch.device(header.run.device)}:
        model.to(header.run.device)
    del tensors
    model.train()
    if job.options.dropout is not None:
        _set_dropout(model, job.options.dropout)
    objective = Objective(model, job)
    header.run.same_batch = objective.feed.same_batch

    def attempt(may_grow: bool) -> Runner:
        __tracebackhide__ = True
        runner = Runner(objective, job, may_grow=may_grow)
        if state:
            state.copy_trainable()  # the optimizer's factory may have unfrozen some
        runner.train()
        return runner

    if needs_set_up or next(model.parameters(), None) is None:
        with torch.no_grad():
            objective.loss(objective.feed.batch(0))
    else:
        with suppress(ModelGrew):
            return attempt(may_grow=True)
        header.forget_models()
    header.run.inferred["set-up"] = "one forward pass before the optimizer, to make parameters"
    return attempt(may_grow=False)


def _evaluate(runner: Runner, model: nn.Module, job: Job, *, now: bool) -> Callable[[], Any]:
    """With no probe and no listener to want it, the prediction waits until someone asks."""
    __tracebackhide__ = True
    prober, hook = runner.prober, job.hook
    if not prober.is_active:
        job.record.pending_flow = prober.trace_flow
        if not now and not hook.needs_evaluation:
            return prober.predict
    hook.evaluation_start(model)
    prediction = prober.after_training()
    hook.evaluation_end(model, prediction)
    # If the eval pass raised, asking for the prediction raises that error again.
    return prober.predict if prediction is None else lambda: prediction


def _lazy_copy(model: nn.Module) -> nn.Module:
    """A materialised module cannot be made lazy again, so the run gets a copy of it."""
    buffers = {  # torch cannot copy these by itself
        id(buffer): type(buffer)(device=buffer.device, dtype=buffer.dtype)  # type: ignore[call-arg]
        for buffer in model.buffers()
        if nn.parameter.is_lazy(buffer)
    }
    return copy.deepcopy(model, buffers)


def _set_dropout(model: nn.Module, rate: float) -> None:
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = rate
        elif isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = rate
