"""Enters in the header what the watcher saw in the first step."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

import torch

from pytest_modelhealth.backends.torch.capture.recorder import ModelCall
from pytest_modelhealth.backends.torch.probes.sequences import dense_inputs
from pytest_modelhealth.backends.torch.probes.subject import Replay, Subject, blaming
from pytest_modelhealth.backends.torch.probes.watcher import UNIT_KINDS, Watcher
from pytest_modelhealth.checks.kinds.no_gradient import Choice
from pytest_modelhealth.checks.kinds.unregistered import UnregisteredTensor
from pytest_modelhealth.compare.adapter import CannotProbe
from pytest_modelhealth.dump.facts import FirstBatch, LossCall, Units

DOUBTFUL_LOSS = 2.0  # times the loss of a model that knows nothing


def note_model(subject: Subject, watcher: Watcher, calls: list[ModelCall]) -> None:
    with subject.measuring(*UNIT_KINDS):
        subject.note(Units, watcher.units.results(Units))
    with subject.measuring("unregistered"):
        if subject.layout.is_sharded:
            raise CannotProbe("a sharded model swaps its parameters as it runs")
        subject.note(UnregisteredTensor, watcher.strays.results())
    subject.note(Choice, watcher.choices.results())
    axis = subject.promises.batch_dim or 0
    inputs = [tensor for call in calls[:1] for tensor in dense_inputs(call) if tensor.ndim > axis]
    if inputs and inputs[0].numel():
        subject.note(FirstBatch, [_first_batch(inputs[0].movedim(axis, 0), watcher)])


def note_losses(
    subject: Subject,
    watcher: Watcher,
    replay: Replay,
    first_weights: Callable[[], AbstractContextManager[None]],
) -> None:
    """A loss that looks high is measured again with dropout off."""
    losses = dict(watcher.losses.results)
    is_high = any((one.over_chance or 0) > DOUBTFUL_LOSS for one in losses.values())
    if is_high and subject.wants("initial-loss"):
        # Some models have no loss outside training.
        with suppress(CannotProbe), first_weights(), subject.trial("no_dropout") as trial:
            again = Watcher(subject, trial.stack, None)
            again.losses.wanted = set(losses)
            with again.watching(), blaming(subject.layout):
                replay()
            for index, calm in again.losses.results.items():
                first = losses.get(index)
                if first and first.function == calm.function and first.value and calm.value:
                    losses[index] = replace(first, value=min(first.value, calm.value))
    subject.note(LossCall, losses.values())


def _first_batch(rows: torch.Tensor, watcher: Watcher) -> FirstBatch:
    return FirstBatch(
        samples_equal=len(rows) > 1 and bool((rows == rows[:1]).all()),
        constant=bool((rows == rows.flatten()[0]).all()),
        one_position=watcher.units.saw_one_position and rows.shape[1:2] == (1,),
    )
