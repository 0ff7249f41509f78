"""Follows a user's loop event by event, and decides what is recorded in which step."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from pytest_modelhealth.adapters.job import Callbacks
from pytest_modelhealth.adapters.listeners import Call
from pytest_modelhealth.adapters.locations import Locator
from pytest_modelhealth.adapters.private import graph_task_id
from pytest_modelhealth.adapters.tensors.modes import drop_closed_modes, unobserved
from pytest_modelhealth.adapters.tensors.sharding import local_loss
from pytest_modelhealth.adapters.tensors.unpacking import local
from pytest_modelhealth.adapters.torch.capture.recorder import may_retry
from pytest_modelhealth.adapters.torch.intercept import announcing_forward, listening
from pytest_modelhealth.adapters.torch.layout import Weight
from pytest_modelhealth.adapters.torch.loops import discovery, observers
from pytest_modelhealth.adapters.torch.loops.hooks import Roots, TrainingHooks
from pytest_modelhealth.adapters.torch.loops.models import Models
from pytest_modelhealth.adapters.torch.loops.observer import Event, Loop, Observers
from pytest_modelhealth.adapters.torch.loops.optimizers import (
    OptimizerInfo,
    Optimizers,
    StaleGradients,
    holds_a_gradient,
)
from pytest_modelhealth.adapters.torch.loops.recorded import WAITING, RecordedModel
from pytest_modelhealth.checks.kinds.exploding import StaleGradient
from pytest_modelhealth.checks.kinds.not_updated import UnoptimizedModule
from pytest_modelhealth.dump.facts import EmptyStep, Unstepped
from pytest_modelhealth.dump.records import Header, Record
from pytest_modelhealth.spec.options import Options, Steps

MAX_OPTIMIZER_LAG = 25  # how many steps of one optimizer to wait for each step of another


class LossSum:
    """Sums the losses since the last step. Optimizers that step in a row share the sum."""

    def __init__(self) -> None:
        self.backward_passes = 0  # since the last step of any optimizer
        self.next_scaler: torch.amp.GradScaler | None = None
        self.scaler: torch.amp.GradScaler | None = None
        self._total: torch.Tensor | None = None
        self._scale: float | None = None

    def add(self, losses: list[torch.Tensor]) -> None:
        if not self.backward_passes:
            self._total = self._scale = self.scaler = None
        self.backward_passes += 1
        self.scaler, self.next_scaler = self.next_scaler or self.scaler, None
        for loss in losses:
            value = local_loss(loss).detach().reshape(())
            value = value.to(torch.promote_types(value.dtype, torch.float32), copy=True)
            self._total = value if self._total is None else self._total + value.to(self._total)

    @property
    def scale(self) -> float:
        return self.fix_scale()

    def fix_scale(self) -> float:
        """Call before the scaler's `update`."""
        if self._scale is None:
            self._scale = self.scaler.get_scale() if self.scaler else 1.0
        return self._scale

    @property
    def loss(self) -> torch.Tensor | None:
        return self._total if self._total is None or self.scale == 1 else self._total / self.scale


class Session:
    """`on_event` is called after each backward pass and each step, and may raise to stop."""

    def __init__(
        self,
        options: Options,
        steps: Steps,
        root: Path,
        open_record: Callable[[], Record],
        callbacks: Callbacks | None = None,
        on_event: Callable[[], None] = lambda: None,
    ) -> None:
        self.record = cache(open_record)  # opened late, when the rank is known
        self.loss_sum = LossSum()
        self.optimizers = Optimizers()
        self.stale = StaleGradients()
        self.models = Models(
            options, self.optimizers, root, self.record, self._before_pass, self._observe
        )
        self._lines = Header()  # the source of lines that were seen before the record was opened
        self._locator = Locator(root, self._lines)
        loop = Loop(
            self.models.recorded,
            options,
            self.optimizers,
            here=self._locator.here,
            scaler=lambda: self.loss_sum.scaler,
            step=lambda: self._step,
            is_cut_short=lambda: self._is_in_event,
        )
        self._observers = Observers(loop, observers)
        self.lead = 0  # the most steps that any optimizer has made
        self.overflows = 0
        self.prediction: Any = None
        self._options, self._steps, self._on_event = options, steps, on_event
        self._callbacks = callbacks or Callbacks()
        self._hooks, self._searching = TrainingHooks(self, self._observers), ExitStack()
        self._is_in_event = False  # so a `finish` now cuts the program short
        self._rates: list[float] = []  # of the first optimizer's first steps
        self._updating: list[RecordedModel] = []
        self._step = 0  # of the latest update
        self._has_trained = False  # a backward pass has run
        self._optimizer_is_new = False
        self._step_has_begun = False
        self._is_searching = False
        self._noting = ExitStack()

    def start(self) -> None:
        options = self._options
        self.optimizers.note_older(discovery.within_reach(Optimizer, options.train, options.model))
        try:
            self._noting.enter_context(self.models.new.noted())
            self._hooks.install()
            self._arm()
        except BaseException:
            self._unpatch()
            raise

    def finish(self, *, probe: bool = True) -> None:
        """Undo every patch, and complete the header. The caller closes the record."""
        __tracebackhide__ = True
        try:
            self._keep_broken_step()
        finally:
            self._unpatch()
        if self.models.recorded:
            self._observers.finish()
            self.record().header.sources.update(self._lines.sources)
        predictions = []
        for one in self.models.recorded:
            one.recorder.weights.release()
            self._note_untrained(one)
            if one.was_recorded and probe:
                predictions.append(self._evaluate(one))
            elif one.was_recorded:
                one.subject.skip("the training code raised an error", *one.prober.probes.kinds)
        self.prediction = predictions[0] if predictions else None
        if self.models.recorded:
            self._note_mistakes()

    @property
    def is_recording(self) -> bool:
        """Whether the step in progress may be a wanted one."""
        recorded = self.models.recorded
        return not recorded or self._optimizer_is_new or any(one.is_listening for one in recorded)

    @property
    def is_complete(self) -> bool:
        """Whether every optimizer is past the wanted steps, or is not worth waiting for."""
        end = self._steps.end
        if end is None or self.lead < end:
            return False
        holders = [holder for one in self.models.recorded for holder in one.holders]
        return self.lead >= MAX_OPTIMIZER_LAG * end or all(
            holder.steps >= end for holder in holders
        )

    def optimizer_made(self, optimizer: Optimizer) -> None:
        self.optimizers.info(optimizer).location = self._locator.here()
        self._optimizer_is_new = True
        self._arm()

    def loss_scaled(self, scaler: torch.amp.GradScaler) -> None:
        self.loss_sum.next_scaler = scaler

    @contextmanager
    def compiled_code_runs(self) -> Iterator[None]:
        if self.loss_sum.backward_passes:
            self.loss_sum.fix_scale()  # the code may step, and then update the scaler
        with ExitStack() as stack:
            for one in self.models.recorded:
                stack.enter_context(one.compiled_code_runs())
            yield

    def backward_begins(self, roots: Roots) -> None:
        with unobserved():
            self.stale.backward_begins()
            for one in self.models.recorded:
                one.backward_begins(roots)
        self._observe(lambda one: one.backward_begins([root for root, _ in roots]))

    def backward_done(self, roots: Roots) -> None:
        __tracebackhide__ = True
        with unobserved():
            if not self.models.recorded:
                self._look()
            if not self._has_trained or self._optimizer_is_new:
                self._refresh()
            self._has_trained |= bool(self.models.recorded)
            listeners = [one for one in self.models.recorded if one.is_listening]
            losses = [root for root, _ in roots if root.numel() == 1]
            self.loss_sum.add(losses if listeners or not self.models.recorded else [])
            self.models.unoptimized.backward_done()
            for one in listeners:
                one.backward_done(losses)
        self._observe(lambda one: one.backward_done([root for root, _ in roots]))
        self._tell()

    def before_update(self, optimizer: Optimizer) -> None:
        __tracebackhide__ = True
        info = self.optimizers.info(optimizer)
        if not info.stepped:
            self.optimizers.begin(info)
            self._look()
            if not self.models.recorded and not holds_a_gradient(optimizer):
                self.models.adopt_unoptimized()
            self._refresh()
            self._arm()
        self._updating = self._updated_by(info)
        self._step = info.steps if info.steps in self._steps else self._step
        self._observe(lambda one: one.before_update(optimizer))
        if self._updating and info.steps in self._steps:
            self._has_trained = True
            run = self.record().header.run
            run.scheduled |= any("initial_lr" in group for group in optimizer.param_groups)
            optimizer = info.as_the_model_sees_it(optimizer)
            for one in self._updating:
                one.before_update(optimizer, self.optimizers.number(info))
            if run.checks != []:
                with unobserved():
                    here = self._updating[0].layout.locator.here
                    self.stale.stepping(optimizer, self.optimizers.number(info), here)

    def after_update(self, optimizer: Optimizer, *, overflowed: bool) -> None:
        __tracebackhide__ = True
        info, updated, self._updating = self.optimizers.info(optimizer), self._updating, []
        self._observe(lambda one: one.after_update(optimizer, was_skipped=overflowed))
        if overflowed and may_retry(self.loss_sum.scale, self.loss_sum.loss):
            self.overflows += 1
            for one in updated:
                one.discard()
        else:
            self._close_step(info, updated)
        self.optimizers.steps_made += 1
        self.loss_sum.backward_passes, self._step_has_begun = 0, False
        for one in self.models.recorded:
            one.foreign_steps += bool(one.passes.count)
        self._arm()
        self._tell()

    def _close_step(self, info: OptimizerInfo, updated: list[RecordedModel]) -> None:
        __tracebackhide__ = True
        step = info.steps
        info.steps += 1
        self.lead = max(self.lead, info.steps) if updated else self.lead
        for one in updated:
            if step not in self._steps:
                if one.is_listening:
                    one.discard()
                continue
            index = self.optimizers.number(info)
            with info.masters.copied_back(info.tensors()):
                chunk = one.after_update(index, step, self.loss_sum.loss, self.loss_sum.scale)
            if not index and step == len(self._rates) < 3:
                self._rates.append(max(chunk.rates, default=0.0))
            self._callbacks.step_end(one.layout.model, step, chunk.loss)

    def _observe(self, event: Event) -> None:
        self._observers.tell(event)

    def _tell(self) -> None:
        __tracebackhide__ = True
        self._is_in_event = True
        try:
            self._on_event()
        finally:
            self._is_in_event = False

    def _unpatch(self) -> None:
        with ExitStack() as stack:  # each of these runs, whichever raises
            stack.callback(drop_closed_modes)
            stack.callback(self._noting.close)
            stack.callback(self._hooks.remove)
            stack.callback(self._search, False)
            stack.callback(self._observers.pause)
            for one in self.models.recorded:
                stack.callback(one.listen, False)

    def _updated_by(self, info: OptimizerInfo) -> list[RecordedModel]:
        """A model that has no optimizer goes with the others' steps, to be found standing still."""
        recorded = self.models.recorded
        own = [one for one in recorded if info in one.holders]
        orphans = [one for one in recorded if not one.holders]
        return own + orphans if own or len(orphans) == len(recorded) else []

    def _next_steps(self, one: RecordedModel) -> list[int]:
        return [holder.steps for holder in one.holders] or [self.lead]

    def _arm(self) -> None:
        """Listen to the models whose next step is wanted. Otherwise only the counting goes on."""
        recorded, is_complete = self.models.recorded, self.is_complete
        if self._options.model is None and not (recorded or self.optimizers.alive()):
            return  # nothing could be found yet, and a launcher need not load the compiler
        self._hooks.expect_compiled_code()
        for one in recorded:
            one.listen(not is_complete and any(s in self._steps for s in self._next_steps(one)))
        is_listening = any(one.is_listening for one in recorded)
        if not is_listening:
            self._observers.pause()
        may_find = not recorded or self._optimizer_is_new
        self._search(may_find or (is_listening and self._options.model is None))

    def _search(self, wanted: bool) -> None:
        if wanted and not self._is_searching:
            self._searching.enter_context(listening(self._searcher))
            if not self.models.recorded:  # a model's first call may be one of `forward`
                self._searching.enter_context(announcing_forward(self.models.candidates()))
        elif not wanted:
            self._searching.close()
        self._is_searching = wanted

    def _searcher(self, call: Call) -> Call:
        def searched_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            is_known = any(one.layer_of(module) for one in self.models.recorded)
            if not is_known and torch.is_grad_enabled() and graph_task_id() == -1:
                with unobserved():
                    found = self._look(module, (*args, *kwargs.values()))
                    self.models.note_unoptimized(module)
                if found or any(one.layer_of(module) for one in self.models.recorded):
                    return nn.Module.__call__(module, *args, **kwargs)  # through the new listeners
            return call(module, *args, **kwargs)

        return searched_call

    def _look(self, called: nn.Module | None = None, args: Any = ()) -> bool:
        __tracebackhide__ = True
        found = self.models.look(called, args)
        if found:
            self._optimizer_is_new = False
            self._arm()
        for one in found:
            self._callbacks.run_start(one.layout.model, self._options)
        return bool(found)

    def _refresh(self) -> None:
        self._optimizer_is_new = False
        for one in self.models.recorded:
            one.refresh()
        self.models.assign()

    def _before_pass(self) -> bool:
        recorded = self.models.recorded
        validated = any(one.has_left_validation for one in recorded)
        validated &= not any(one.has_training_passes for one in recorded)
        if not self._has_trained and (validated or self._optimizer_is_new):
            self._optimizer_is_new = False
            self.models.restart()
            self._arm()
            return True
        if not self._step_has_begun:
            self._step_has_begun = True
            for one in recorded:
                if one.is_listening and not one.passes.count:
                    self._callbacks.step_start(one.layout.model, min(self._next_steps(one)))
        return False

    def _keep_broken_step(self) -> None:
        """Some loops give up on a NaN gradient before they step. That pass is the evidence."""
        if not self.loss_sum.backward_passes or self.loss_sum.scaler:
            return
        for one in self.models.recorded:
            is_pending = one.is_listening and not one.is_updating and one.holders
            if is_pending and _is_broken(one, self.loss_sum.loss):
                info = one.holders[0]
                if (optimizer := info.optimizer()) is not None:
                    one.before_update(optimizer, self.optimizers.number(info))
                    self._close_step(info, [one])

    def _evaluate(self, one: RecordedModel) -> Any:
        __tracebackhide__ = True
        self._callbacks.evaluation_start(one.layout.model)
        prediction = one.after_training()
        self._callbacks.evaluation_end(one.layout.model, prediction)
        return prediction

    def _note_mistakes(self) -> None:
        recorded = self.models.recorded
        log = recorded[0].subject
        cleared = {index: line for one in recorded for index, line in one.cleared.items()}
        for cls, places in ((EmptyStep, cleared), (StaleGradient, self.stale.places)):
            log.note(cls, (cls(optimizer=index, location=at) for index, at in places.items()))
        held = self.optimizers.ever_held().union(*(one.parameter_ids() for one in recorded))
        for one in self.models.unoptimized.with_gradient(held):
            fact = UnoptimizedModule(
                name=one.name, is_training=one.is_training, location=one.location
            )
            log.note(UnoptimizedModule, [fact])
        if _is_rate_search(self._rates):
            log.skip(
                "the first steps are a search for the learning rate, which grows by a fixed factor "
                "from next to nothing. Leave the search out to have the real rate judged",
                "not-updated",
                "unstable-step",
            )

    def _note_untrained(self, one: RecordedModel) -> None:
        """No recorded step speaks of these parameters, so only one check may judge them."""
        excused = set[int]()
        for holder in one.holders:
            excused |= holder.stepped or (holder.held if self._may_step_later(holder) else set())
        groups: dict[bool, list[Weight]] = defaultdict(list)
        for weight in one.layout.weights.values():
            if weight.info.trainable and not weight.tensor_ids:
                is_forgotten = weight in one.with_gradient and id(weight.tensor) not in excused
                groups[is_forgotten].append(weight)
            if weight.info.optimizer == WAITING:
                weight.info.optimizer = None
        for is_forgotten, weights in groups.items():
            names = [weight.info.name for weight in weights]
            fact = Unstepped(parameters=names, has_gradient=is_forgotten, other_steps=self.lead)
            one.subject.note(Unstepped, [fact])

    def _may_step_later(self, info: OptimizerInfo) -> bool:
        """Where we stop the program, only its code can show that an optimizer never steps."""
        return self._is_in_event and not discovery.is_never_stepped(info.optimizer())


def _is_broken(one: RecordedModel, loss: torch.Tensor | None) -> bool:
    tensors = [loss, *(weight.tensor.grad for weight in one.layout.weights.values())]
    dense = [local(t) for t in tensors if t is not None and t.layout == torch.strided]
    return not all(tensor.isfinite().all() for tensor in dense)


def _is_rate_search(rates: list[float]) -> bool:
    """A warm-up adds to the rate, and a search multiplies it. Some leave out their second rate."""
    if len(rates) < 3 or not 0 < rates[0] <= 1e-5 or not 1.01 * rates[0] < rates[1] < rates[2]:
        return False
    first, second = math.log(rates[1] / rates[0]), math.log(rates[2] / rates[1])
    return any(math.isclose(first, times * second, rel_tol=1e-4) for times in (1, 2))
