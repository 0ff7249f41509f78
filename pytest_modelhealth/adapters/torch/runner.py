"""The plugin's own training loop: prepare a model, make a few recorded steps, and hand it back."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from pytest_modelhealth.adapters.devices import RandomState
from pytest_modelhealth.adapters.job import DEFAULT_RATE, Job, note_default_optimizer
from pytest_modelhealth.adapters.locations import Locator, starts_user_code
from pytest_modelhealth.adapters.selection import require_match
from pytest_modelhealth.adapters.tensors.state import ModelState, tensors_of
from pytest_modelhealth.adapters.torch.capture.recorder import ModelCall, Recorder, may_retry
from pytest_modelhealth.adapters.torch.feeding import Objective, set_dropout
from pytest_modelhealth.adapters.torch.layout import Layout
from pytest_modelhealth.adapters.torch.masters import keeps_remainder
from pytest_modelhealth.adapters.torch.parity.accumulation import Cut
from pytest_modelhealth.adapters.torch.parity.comparisons import make_comparisons
from pytest_modelhealth.adapters.torch.parity.copies import call_model
from pytest_modelhealth.adapters.torch.probes.prober import Prober
from pytest_modelhealth.adapters.torch.probes.subject import InputSpec, Replay, Subject
from pytest_modelhealth.adapters.torch.probes.values import following
from pytest_modelhealth.adapters.torch.trees import copied
from pytest_modelhealth.checks.kinds.not_updated import KeptRemainder
from pytest_modelhealth.dump.facts import Definitions, LargeInputs, write_facts
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.spec.config.optimizers import clip, optimizer_factory, scheduler_factory
from pytest_modelhealth.spec.recipes import recipes_in

starts_user_code(__file__)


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
            predict = _evaluate(runner, model, job, now=state is not None)
            if job.options.comparisons():
                runner.compare()
            return predict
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
        set_dropout(model, job.options.dropout)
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


class ModelGrew(Exception):
    """The first forward pass made parameters, so it was the set-up pass: start again."""


class Runner:
    def __init__(self, objective: Objective, job: Job, *, may_grow: bool) -> None:
        self._objective, self._job, self._may_grow = objective, job, may_grow
        self._model, self._options = objective.model, job.options
        self._optimizer = self._build_optimizer()
        self._takes_closure = _needs_closure(self._optimizer)
        scheduler = self._options.scheduler
        self._scheduler = scheduler and scheduler_factory(scheduler)(self._optimizer)
        header = job.record.header
        header.run.scheduled = self._scheduler is not None
        self._scaler = torch.amp.GradScaler(
            torch.device(header.run.device).type, enabled=self._options.precision == "fp16"
        )
        layout = Layout(self._model, header, Locator(job.root, header))
        if self._options.keep:
            require_match(header, self._options.keep)
        self.recorder = Recorder(layout, job.record, self._options.keep)
        feed = objective.feed
        input_spec = InputSpec(
            self._options.causal, feed.padding_mask, feed.batch_dim, self._options.output
        )
        own = {
            "optimizer": self._options.optimizer,
            "loss": self._options.compute_loss or self._options.loss,
        }
        places = {name: layout.locator.of_function(function) for name, function in own.items()}
        write_facts(header, Definitions, Definitions(**places))
        if any("large" in recipe.edges for recipe in recipes_in(self._options.inputs)):
            write_facts(header, LargeInputs, LargeInputs())
        self.prober = Prober(self.recorder, input_spec, objective.autocast, job.build)
        self._subject = Subject(layout, input_spec, objective.autocast)

    def train(self) -> None:
        __tracebackhide__ = True
        hook = self._job.hook
        sketching = following(self.recorder.layout, self._optimizer, self._options.sketching)
        with self.recorder.listening(), sketching as step_done:
            for step in range(self._options.steps):
                hook.step_start(self._model, step)
                try:
                    loss = self._step(step)
                except (RuntimeError, ValueError):
                    # NaN weights or a graph kept between steps make healthy code raise.
                    if step and self.prober.explains_errors():
                        self.recorder.discard_step()
                        break
                    raise
                step_done(loss)
                hook.step_end(self._model, step, loss)
        self._clear_gradients()
        self.recorder.weights.release()
        if keeps_remainder(self._optimizer):
            write_facts(self._job.record.header, KeptRemainder, KeptRemainder(optimizer=0))
        self._optimizer.state.clear()

    def compare(self) -> None:
        __tracebackhide__ = True
        options, objective, layout = self._options, self._objective, self.recorder.layout
        batch, root = objective.feed.batch(0), layout.layers[id(layout.model)]

        def loss(model: nn.Module, cut: Cut = copied) -> torch.Tensor:
            __tracebackhide__ = True
            part = batch.with_arguments(*cut((batch.args, batch.kwargs)))
            return objective.loss(replace(part, targets=cut(batch.targets)), model)

        call = self.recorder.first_calls.get(root)  # `compute_loss` may never call the model
        make_comparisons(
            options.comparisons(),
            self._subject,
            call or ModelCall(root, batch.args, batch.kwargs),
            call_model if call else lambda model, /, *args, **kwargs: loss(model),
            loss if options.loss or options.compute_loss else None,
        )

    def _build_optimizer(self) -> torch.optim.Optimizer:
        run = self._job.record.header.run
        if self._options.optimizer is not None:
            optimizer = optimizer_factory(self._options.optimizer)(self._model)
            if not hasattr(optimizer, "param_groups"):
                raise ModelHealthError(
                    f"optimizer must return one torch optimizer, not {optimizer!r:.80}. "
                    "For several, pass your own loop as train=."
                )
            return optimizer  # type: ignore[no-any-return]
        trainable = [tensor for tensor in self._model.parameters() if tensor.requires_grad]
        if not trainable:
            raise ModelHealthError(
                "The model has no trainable parameter, so there is no step to take. "
                "Unfreeze one, and keep layers in nn.ModuleList rather than in a plain list."
            )
        note_default_optimizer(run)
        adam = torch.optim.Adam(trainable, lr=DEFAULT_RATE)
        adam.register_step_pre_hook(lambda *step: _densify(trainable))
        return adam

    def _step(self, step: int) -> float | None:
        __tracebackhide__ = True
        count = self._options.accumulate
        batches = range(step * count, (step + 1) * count)
        while True:
            scale = self._scaler.get_scale()
            random_state = RandomState() if self.prober.is_active else None
            loss = self._backward(batches, self.recorder.note_loss)
            self.recorder.weights.note_gradients()
            self._update(batches, loss)
            skipped = self._scaler.get_scale() < scale
            if not (skipped and may_retry(scale, loss)):
                break
            self.recorder.discard_step()
        if self._scheduler and not skipped:
            self._advance_scheduler(loss)
        chunk = self.recorder.after_update(step, scale)
        if random_state is not None:
            self.prober.after_step(chunk, Replay(partial(self._replay, batches), random_state))
        return chunk.loss

    def _backward(self, batches: range, note_loss: Callable[[torch.Tensor], None]) -> torch.Tensor:
        __tracebackhide__ = True
        self._clear_gradients()
        total: Any = 0
        for index in batches:
            batch = self._objective.feed.batch(index)
            with self.prober.watching() as watched:
                loss = self._objective.loss(batch)
                watched(loss)
            self._notice_growth()
            loss = loss / len(batches) if len(batches) > 1 else loss
            note_loss(loss)
            if loss.requires_grad:
                self._scaler.scale(loss).backward()
            total = total + loss.detach()
        return total  # type: ignore[no-any-return]

    def _clear_gradients(self) -> None:
        """Those of the model too: the optimizer skips the parameters that it does not hold."""
        self._optimizer.zero_grad()
        for weight in self.recorder.layout.weights.values():
            if weight.info.optimizer is None:
                weight.tensor.grad = None

    def _replay(self, batches: range) -> torch.Tensor:
        losses = [self._objective.loss(self._objective.feed.batch(index)) for index in batches]
        return losses[0] if len(losses) == 1 else torch.stack(losses).mean()

    def _notice_growth(self) -> None:
        if self._may_grow:
            self._may_grow = False
            known = {id(weight.tensor) for weight in self.recorder.layout.weights.values()}
            if not known.issuperset(map(id, self._model.parameters())):
                raise ModelGrew

    def _update(self, batches: range, loss: torch.Tensor) -> None:
        optimizer = self._optimizer
        self.recorder.before_update(optimizer, 0)
        if not self.recorder.weights.has_gradients:
            return
        if self._options.clip_norm:
            self._scaler.unscale_(optimizer)
            clip(self._model.parameters(), self._options.clip_norm)
        if self._takes_closure:
            optimizer.step(self._closure(batches, loss))
        else:
            self._scaler.step(optimizer)
            self._scaler.update()

    def _closure(self, batches: range, first: torch.Tensor) -> Callable[[], Any]:
        """For L-BFGS: the recorded pass serves as its first evaluation."""
        losses = [first]
        return lambda: losses.pop() if losses else self._backward(batches, lambda loss: None)

    def _advance_scheduler(self, loss: torch.Tensor) -> None:
        if isinstance(self._scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            self._scheduler.step(loss)
        else:
            self._scheduler.step()


def _densify(parameters: list[nn.Parameter]) -> None:
    """Adam refuses the gradient of a sparse embedding."""
    for one in parameters:
        if one.grad is not None and one.grad.is_sparse and not one.is_sparse:
            one.grad = one.grad.to_dense()


def _needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
