"""Writes what the watcher saw in the first step into the header."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from pytest_modelhealth.backends.probing import CannotProbe, chance_level
from pytest_modelhealth.backends.torch.capture.recorder import ModelCall
from pytest_modelhealth.backends.torch.probes.subject import Replay, Subject
from pytest_modelhealth.backends.torch.probes.variants import dense_inputs
from pytest_modelhealth.backends.torch.probes.watcher import UNIT_KINDS, Watcher

DOUBTFUL_LOSS = 2.0  # times the loss of a model that knows nothing


def note_model(subject: Subject, watcher: Watcher, calls: list[ModelCall]) -> None:
    with subject.measuring(*UNIT_KINDS):
        for facts in watcher.units.results():
            subject.note("units", **facts)
    with subject.measuring("unregistered"):
        if subject.layout.is_sharded:
            raise CannotProbe("a sharded model swaps its parameters as it runs")
        for facts in watcher.strays.results():
            subject.note("strays", **facts)
    for facts in watcher.choices.results():
        subject.note("choices", **facts)
    for call in calls[:1]:
        subject.note("batch", **_batch_facts(call, watcher, subject.promises.batch_dim))


def note_losses(
    subject: Subject,
    watcher: Watcher,
    replay: Replay,
    first_weights: Callable[[], AbstractContextManager[None]],
) -> None:
    """A loss that looks high is measured again with dropout off."""
    losses = watcher.losses.results
    if replay.is_exact and subject.wants("initial-loss") and any(map(_is_high, losses)):
        # Some models have no loss outside training.
        with suppress(Exception), first_weights(), subject.trial("steady") as trial:
            again = Watcher(subject, trial.stack, None)
            with again.watching():
                replay()
            for first, calm in zip(losses, again.losses.results, strict=False):
                if first["function"] == calm["function"] and "value" in first and "value" in calm:
                    first["value"] = min(first["value"], calm["value"])
    for facts in losses:
        subject.note("losses", **facts)


def _is_high(loss: dict[str, Any]) -> bool:
    return (chance := chance_level(loss)) is not None and loss["value"] > DOUBTFUL_LOSS * chance


def _batch_facts(call: ModelCall, watcher: Watcher, axis: int | None) -> dict[str, Any]:
    """What makes a batch too poor to judge by."""
    tensors = [tensor for tensor in dense_inputs(call) if tensor.ndim > (axis or 0)]
    if not tensors or not tensors[0].numel():
        return {}
    rows = tensors[0].movedim(axis or 0, 0)
    return {
        "samples": len(rows),
        "samples_equal": len(rows) > 1 and bool((rows == rows[:1]).all()),
        "constant": bool((rows == rows.flatten()[0]).all()),
        "one_position": watcher.units.saw_one_position and rows.shape[1:2] == (1,),
    }
