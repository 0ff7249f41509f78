"""Runs in each process of a command, from the moment that it has imported torch."""

from __future__ import annotations

import atexit
import os
import sys
from pathlib import Path

import torch

from pytest_modelhealth.backends.seeding import reseed
from pytest_modelhealth.backends.torch.loops import ranks
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.exam import patience
from pytest_modelhealth.exam.command.exchange import Exchange, Outcome
from pytest_modelhealth.exam.following import Stopper, StopTraining


def start(folder: str) -> None:
    exchange = Exchange(Path(folder))
    child = _Child(exchange)
    # Ranks that drew equal batches would hide that their gradients are not averaged.
    seed = child.options.seed + ranks.place()[0]
    reseed(seed)
    torch.manual_seed(seed)  # also for an accelerator that starts later
    exchange.note_progress()
    child.start()
    atexit.register(child.at_exit)


class _Child(Stopper):
    def __init__(self, exchange: Exchange) -> None:
        order = exchange.read_order()
        super().__init__(order.options, order.root, order.dump, on_step=exchange.note_progress)
        self._exchange = exchange
        self._owner: int | None = None  # the process that holds this rank's part: not a fork of it

    def at_exit(self) -> None:
        """The program ended, or failed, before it was stopped."""
        session = self.session
        has_trained = session.tally.backward_passes or session.roster.steps_made
        if self.is_closed or self._owner not in (None, os.getpid()):
            return
        error = getattr(sys, "last_value", None)
        if has_trained or session.models.tracked or isinstance(error, ModelHealthError):
            self._report(error)

    def _stop(self) -> None:
        self._report(None)
        if self._owner is not None:
            # A launcher kills the other ranks as soon as one of them exits badly.
            patience.wait_until(self._exchange.is_settled, patience.time_limit())
        raise StopTraining

    def _report(self, error: BaseException | None) -> None:
        refusal = error if isinstance(error, ModelHealthError) else None
        place = ranks.place()
        if not self.session.models.tracked:
            self.folder = None  # this process must not take the place of one that does train
        try:
            self.close(probe=error is None)
            run = self.session.record().header.run
            place = run.rank, run.world_size
        except ModelHealthError as failure:
            refusal = refusal or failure
        raised = None if refusal or error is None else f"{type(error).__name__}: {error}"
        no_step = self.why_no_step()
        outcome = Outcome(
            *place,
            was_stopped=self.has_stopped,
            refusal=str(refusal) if refusal else None,
            no_step=str(no_step) if no_step else None,
            raised=raised,
            is_explained=self.explains_errors,
        )
        self._exchange.write_outcome(outcome, is_recorded=self._owner is not None)

    def _join(self, rank: int, world_size: int) -> str:
        if self.folder is not None and self._exchange.claim(rank):
            self._owner = os.getpid()
        elif self._owner is None:
            self.folder = None
        return self._exchange.run_id
