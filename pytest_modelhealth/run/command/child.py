"""Runs in each process of a command, from the moment that it has imported torch."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

from pytest_modelhealth.adapters.devices import reseed
from pytest_modelhealth.adapters.torch.loops import ranks
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.run import timeout
from pytest_modelhealth.run.command.child_folder import ChildFolder, Outcome, Training
from pytest_modelhealth.run.following import Stopper, StopTraining
from pytest_modelhealth.run.sandbox.processes import ancestors, note_group

_UNSEEN = "what the command does after this training was not run, a further training included"


def start(folder: str) -> None:
    child_folder = ChildFolder(Path(folder))
    child = _Child(child_folder)
    # Ranks that drew equal batches would hide that their gradients are not averaged.
    seed = child.options.seed + ranks.place()[0]
    reseed(seed)
    torch.manual_seed(seed)  # also for an accelerator that starts later
    child_folder.note_progress()
    child.start()
    atexit.register(child.at_exit)


class _Child(Stopper):
    def __init__(self, child_folder: ChildFolder) -> None:
        order = child_folder.read_config()
        super().__init__(
            order.options, order.root, None, order.rerun, child_folder.note_progress, order.compared
        )
        self._child_folder, self._order = child_folder, order
        self._training: Training | None = None
        self._has_no_model = False
        self._owner: int | None = None  # the process that holds this rank's part: not a fork of it

    def at_exit(self) -> None:
        """The program ended, or failed, before it was stopped."""
        session = self.session
        has_trained = session.loss_sum.backward_passes or session.optimizers.steps_made
        if self.is_closed or self._owner not in (None, os.getpid()):
            return
        error = getattr(sys, "last_value", None)
        if has_trained or session.models.recorded or isinstance(error, ModelHealthError):
            self._report(error)

    def _stop(self, *, probe: bool = True) -> None:
        wrappers = ancestors(self._order.launcher) if sys.platform != "win32" else []
        if self._training and len(wrappers) > ("TORCHELASTIC_RUN_ID" in os.environ):
            self.session.record().header.skipped["later-trainings"] = _UNSEEN
        self._report(None, probe=probe)
        if self._training:
            # A launcher kills the other ranks as soon as one of them exits badly.
            timeout.wait_until(self._training.is_settled, timeout.time_limit())
        # No exit status holds back all of `&&`, `||` and `;`, so whoever waits for us never hears.
        for pid in set(wrappers).difference(self._training.pids() if self._training else ()):
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGSTOP)
        while sys.platform == "win32":  # it cannot freeze a process, so we wait to be ended
            time.sleep(1)
        raise StopTraining

    def _report(self, error: BaseException | None, *, probe: bool = True) -> None:
        refusal = error if isinstance(error, ModelHealthError) else None
        place = ranks.place()
        self._has_no_model = not self.session.models.recorded  # then it is no training
        try:
            self.close(error, probe=probe)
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
        self._child_folder.write_outcome(outcome, self._training)

    def _join(self, rank: int, world_size: int) -> str | None:
        if self._has_no_model:
            return None
        self._training, self._owner = self._child_folder.join(rank, world_size), os.getpid()
        self.folder = self._training.dump(self._order.dump)
        if sys.platform != "win32":
            note_group(self._child_folder.folder, os.getpgrp())
        return self._training.run_id
