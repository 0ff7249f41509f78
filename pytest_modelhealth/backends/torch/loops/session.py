"""Follows a user's loop event by event, and decides what is recorded in which step."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._C import DisableTorchFunction, _current_graph_task_id
from torch.optim import Optimizer

from pytest_modelhealth.backends.listeners import Call
from pytest_modelhealth.backends.torch.intercept import listening
from pytest_modelhealth.backends.torch.loops import closing
from pytest_modelhealth.backends.torch.loops.leftovers import Leftovers
from pytest_modelhealth.backends.torch.loops.models import Models
from pytest_modelhealth.backends.torch.loops.roster import Member, Roster, holds_a_gradient
from pytest_modelhealth.backends.torch.loops.tally import Tally
from pytest_modelhealth.backends.torch.loops.taps import Taps
from pytest_modelhealth.backends.torch.loops.tracked import Tracked
from pytest_modelhealth.backends.torch.overflow import may_retry
from pytest_modelhealth.dump.records import Record
from pytest_modelhealth.spec.options import Options
from pytest_modelhealth.spec.steps import Steps

PATIENCE = 25  # how many steps of one optimizer to wait for each step of another


class Session:
    """`on_event` is called after each backward pass and each step, and may raise to stop."""

    def __init__(
        self,
        options: Options,
        steps: Steps,
        root: Path,
        open_record: Callable[[], Record],
        hook: Any = None,
        on_event: Callable[[], None] = lambda: None,
    ) -> None:
        self.record = cache(open_record)  # opened late, when the rank is known
        self.tally = Tally()
        self.roster = Roster()
        self.leftovers = Leftovers()
        self.models = Models(options, self.roster, root, self.record, self._before_pass)
        self.lead = 0  # the most steps that any optimizer has made
        self.overflows = 0
        self.prediction: Any = None
        self._options, self._steps, self._hook, self._on_event = options, steps, hook, on_event
        self._taps, self._searching = ExitStack(), ExitStack()
        self._eager: ExitStack | None = None
        self._updating: list[Tracked] = []
        self._has_trained = False  # a backward pass has run
        self._optimizer_is_new = False
        self._step_has_begun = False
        self._is_searching = False

    def start(self) -> None:
        self._taps.enter_context(Taps(self).installed())
        self._arm()

    def finish(self, *, probe: bool = True) -> None:
        """Undo every patch, and complete the header. The caller closes the record."""
        __tracebackhide__ = True
        try:
            closing.keep_broken_step(self)
        finally:
            self._search(False)
            for one in self.models.tracked:
                one.listen(False)
            self._stay_eager(False)
            self._taps.close()
        self.prediction = closing.conclude(self, self._hook, probe=probe)

    @property
    def is_complete(self) -> bool:
        """Whether every optimizer is past the wanted steps, or is not worth waiting for."""
        end = self._steps.end
        if end is None or self.lead < end:
            return False
        holders = [holder for one in self.models.tracked for holder in one.holders]
        return self.lead >= PATIENCE * end or all(holder.steps >= end for holder in holders)

    def optimizer_made(self, optimizer: Optimizer) -> None:
        self.roster.member(optimizer)
        self._optimizer_is_new = True
        self._arm()

    def optimizer_wrapped(self, optimizer: Optimizer) -> None:
        self.roster.member(optimizer).is_wrapped = True

    def loss_scaled(self, scaler: torch.amp.GradScaler) -> None:
        self.tally.next_scaler = scaler

    def backward_begins(self) -> None:
        with DisableTorchFunction():
            self.leftovers.backward_begins()

    def backward_done(self, roots: Any) -> None:
        __tracebackhide__ = True
        with DisableTorchFunction():
            if not self.models.tracked:
                self._look()
            if not self._has_trained or self._optimizer_is_new:
                self._refresh()
            self._has_trained |= bool(self.models.tracked)
            listeners = [one for one in self.models.tracked if one.is_listening]
            roots = roots if isinstance(roots, list | tuple) else [roots]
            losses = [t for t in roots if isinstance(t, torch.Tensor) and t.numel() == 1]
            self.tally.add(losses if listeners or not self.models.tracked else [])
            self.models.outsiders.backward_done()
            for one in listeners:
                one.backward_done(losses)
        self._on_event()

    def before_update(self, optimizer: Optimizer) -> None:
        __tracebackhide__ = True
        member = self.roster.member(optimizer)
        if not member.stepped:
            self.roster.begin(member)
            self._look()
            if not self.models.tracked and not holds_a_gradient(optimizer):
                self.models.adopt_outsiders()
            self._refresh()
            self._arm()
        self._updating = self._updated_by(member)
        if self._updating and member.steps in self._steps:
            self._has_trained = True
            run = self.record().header.run
            run.scheduled |= any("initial_lr" in group for group in optimizer.param_groups)
            for one in self._updating:
                one.before_update(optimizer, self.roster.number(member))
            if run.checks != []:
                with DisableTorchFunction():
                    here = self._updating[0].layout.locator.here
                    self.leftovers.stepping(optimizer, self.roster.number(member), here)

    def after_update(self, optimizer: Optimizer, *, overflowed: bool) -> None:
        __tracebackhide__ = True
        member, updated, self._updating = self.roster.member(optimizer), self._updating, []
        if overflowed and may_retry(self.tally.scale, self.tally.loss):
            self.overflows += 1
            for one in updated:
                one.discard()
        else:
            self.close_step(member, updated)
        self.roster.steps_made += 1
        self.tally.backward_passes, self._step_has_begun = 0, False
        for one in self.models.tracked:
            one.foreign_steps += bool(one.passes.count)
        self._arm()
        self._on_event()

    def close_step(self, member: Member, updated: list[Tracked]) -> None:
        __tracebackhide__ = True
        step = member.steps
        member.steps += 1
        self.lead = max(self.lead, member.steps) if updated else self.lead
        for one in updated:
            if step not in self._steps:
                if one.is_listening:
                    one.discard()
                continue
            index = self.roster.number(member)
            chunk = one.after_update(index, step, self.tally.loss, self.tally.scale)
            if self._hook:
                model = one.layout.model
                self._hook.pytest_modelhealth_step_end(model=model, step=step, loss=chunk.loss)

    def _updated_by(self, member: Member) -> list[Tracked]:
        """A model that has no optimizer goes with the others' steps, to be found standing still."""
        tracked = self.models.tracked
        own = [one for one in tracked if member in one.holders]
        orphans = [one for one in tracked if not one.holders]
        return own + orphans if own or len(orphans) == len(tracked) else []

    def _next_steps(self, one: Tracked) -> list[int]:
        return [holder.steps for holder in one.holders] or [self.lead]

    def _arm(self) -> None:
        """Listen to the models whose next step is wanted. Otherwise only the counting goes on."""
        tracked, is_complete = self.models.tracked, self.is_complete
        for one in tracked:
            one.listen(not is_complete and any(s in self._steps for s in self._next_steps(one)))
        is_listening = any(one.is_listening for one in tracked)
        may_find = not tracked or self._optimizer_is_new
        self._search(may_find or (is_listening and self._options.model is None))
        # Asking for eager mode imports the compiler, which any optimizer has done already.
        self._stay_eager(is_listening or (may_find and bool(self.roster.alive())))

    def _search(self, wanted: bool) -> None:
        if wanted and not self._is_searching:
            self._searching.enter_context(listening(self._searcher))
        elif not wanted:
            self._searching.close()
        self._is_searching = wanted

    def _stay_eager(self, wanted: bool) -> None:
        """Compiled code would pass over the inner layers without a word."""
        if wanted and self._eager is None:
            self._eager = ExitStack()
            self._eager.enter_context(torch.compiler.set_stance("force_eager"))
        elif not wanted and self._eager is not None:
            self._eager.close()
            self._eager = None

    def _searcher(self, call: Call) -> Call:
        def searched_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            is_known = any(id(module) in one.layout.layers for one in self.models.tracked)
            if not is_known and torch.is_grad_enabled() and _current_graph_task_id() == -1:
                with DisableTorchFunction():
                    found = self._look(module, (*args, *kwargs.values()))
                    self.models.note_outsider(module)
                if found:
                    return nn.Module.__call__(module, *args, **kwargs)  # through the new listeners
            return call(module, *args, **kwargs)

        return searched_call

    def _look(self, called: nn.Module | None = None, args: Any = ()) -> bool:
        __tracebackhide__ = True
        found = self.models.look(called, args)
        if found:
            self._optimizer_is_new = False
            self._arm()
        for one in found if self._hook else ():
            self._hook.pytest_modelhealth_run_start(model=one.layout.model, options=self._options)
        return bool(found)

    def _refresh(self) -> None:
        self._optimizer_is_new = False
        for one in self.models.tracked:
            one.refresh()
        self.models.assign()

    def _before_pass(self) -> bool:
        tracked = self.models.tracked
        validated = any(one.has_left_validation for one in tracked)
        validated &= not any(one.has_training_passes for one in tracked)
        if not self._has_trained and (validated or self._optimizer_is_new):
            self._optimizer_is_new = False
            self.models.restart()
            self._arm()
            return True
        if self._hook and not self._step_has_begun:
            self._step_has_begun = True
            for one in tracked:
                if one.is_listening and not one.passes.count:
                    step, model = min(self._next_steps(one)), one.layout.model
                    self._hook.pytest_modelhealth_step_start(model=model, step=step)
        return False
