"""Fingerprints the samples that each model is fed, in training and in evaluation."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sized
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pytest_modelhealth.adapters.torch.loops.discovery import variables
from pytest_modelhealth.adapters.torch.loops.fingerprints import (
    FEWEST_SAMPLES,
    batches_in,
    digest,
    fingerprints,
    is_shuffled,
    step_of,
)
from pytest_modelhealth.adapters.torch.loops.observer import Loop, Observer, OuterCall
from pytest_modelhealth.checks.kinds import data_leak, lost_samples, repeated_data
from pytest_modelhealth.checks.kinds.data_leak import Overlap
from pytest_modelhealth.checks.kinds.lost_samples import OneSample
from pytest_modelhealth.checks.kinds.repeated_data import RankBatches, Repeat

_MOST_BATCHES = 1024  # in training, and as many in evaluation
_MOST_SAMPLES = 1 << 17
_EARLY = 3  # batches, of which every input is looked at
_FEWEST_SEEN = 16  # samples, for a share of them to mean anything


@dataclass
class _Batch:
    samples: Tensor  # their fingerprints, which stay on the device until the end
    step: int
    location: str | None
    inputs: list[Tensor] = field(default_factory=list)  # those of all inputs, in an early batch
    is_resumed: bool = False  # it is the first of a model that was rebuilt
    had_more: bool = False  # the data had not run out by then


class _Feed:
    """One model's. A batch is the first input of the first call after a backward pass."""

    def __init__(self) -> None:
        self.trained: list[_Batch] = []
        self.evaluated: list[_Batch] = []
        self.pending: _Batch | None = None
        self.entry: str | None = None  # the layer that the batches go to
        self.model: ref[torch.nn.Module] | None = None
        self.room = _MOST_SAMPLES
        self.rows_are_alike = True


class Samples(Observer):
    kinds = (repeated_data.KIND, lost_samples.KIND, data_leak.KIND)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._feeds: dict[object, _Feed] = defaultdict(_Feed)

    def call_begins(self, call: OuterCall) -> None:
        feed, model = self._feeds[call.model], call.model.layout.model
        if feed.room <= 0 or len(feed.trained) >= _MOST_BATCHES or not (inputs := batches_in(call)):
            return
        if not call.has_gradients:
            is_entry = call.layer.name == feed.entry
            if is_entry and not call.layer.module.training and len(feed.evaluated) < _MOST_BATCHES:
                feed.evaluated.append(self._batch(feed, inputs[0]))
            return
        if feed.pending is None:
            feed.pending, feed.entry = self._batch(feed, inputs[0]), call.layer.name
            if feed.trained and feed.pending.step > feed.trained[-1].step + 1:
                feed.room = 0  # what the steps between were fed is not known
            elif feed.model and feed.model() is not model:
                feed.pending.is_resumed = True
                feed.pending.had_more = _has_more(len(feed.trained), inputs[0])
            feed.model = ref(model)
        if len(feed.trained) < _EARLY:
            feed.rows_are_alike = feed.rows_are_alike and all(map(_is_one_row, inputs))
            if self.loop.log.header.run.world_size > 1 and not feed.pending.inputs:
                feed.pending.inputs = list(map(fingerprints, inputs))

    def _batch(self, feed: _Feed, samples: Tensor) -> _Batch:
        feed.room -= len(samples)
        return _Batch(fingerprints(samples[:_MOST_SAMPLES]), step_of(self.loop), self.loop.here())

    def backward_done(self, roots: list[Tensor]) -> None:
        for feed in self._feeds.values():
            if feed.pending and feed.room > 0:
                feed.trained.append(feed.pending)
            feed.pending = None

    def finish(self) -> None:
        log = self.loop.log
        for model in self.loop.models:
            feed = self._feeds[model]
            early = feed.trained[:_EARLY]
            if len({digest([one.samples]) for one in early}) < 2:
                continue  # one batch for ever is a choice
            if early[0].inputs:
                digests = [digest(one.inputs) for one in early]
                log.note(RankBatches, [RankBatches(digests=digests, location=early[0].location)])
            log.note(Repeat, _replays(feed.trained))
            if model.subject.input_spec.batch_dim is None:
                continue
            if feed.rows_are_alike and (count := len(early[0].samples)) >= FEWEST_SAMPLES:
                log.note(OneSample, [OneSample(samples=count, location=early[0].location)])
            log.note(Overlap, _overlaps(feed) if feed.evaluated else ())


def _is_one_row(batch: Tensor) -> bool:
    return bool((batch[-1] == batch[0]).all() and (batch == batch[:1]).all())


def _has_more(batches: int, batch: Tensor) -> bool:
    """Whether the running code holds data that these batches cannot have used up."""

    def is_larger(data: Any) -> bool:
        if issubclass(type(data), DataLoader):
            return is_shuffled(data) or (isinstance(data.dataset, Sized) and len(data) > batches)
        if type(data) in (Tensor, np.ndarray) and data.shape[1:] in ((), batch.shape[1:]):
            return bool(math.prod(data.shape) >= 2 * batches * batch.numel())  # some is held out
        return False

    return any(is_larger(value) for _, value in variables())


def _replays(batches: list[_Batch]) -> Iterator[Repeat]:
    for start in (index for index, one in enumerate(batches) if one.is_resumed):
        digests = [digest([one.samples]) for one in batches[: 2 * start + 1]]
        before, after = digests[:start], digests[start:]
        is_replay = len(after) > 1 and all(a == b for a, b in zip(before, after, strict=False))
        # An epoch that has ended shows in a batch that comes round again.
        if not is_replay or start < 2 or before[0] in (*before[1:], *after[start:]):
            continue
        samples = torch.cat([one.samples for one in batches[:start]]).tolist()
        batch = batches[start]
        yield Repeat(
            cause="resume",
            location=batch.location,
            step=batch.step,
            earlier=batches[0].step,
            is_certain=batch.had_more or _has_repeats(samples) or len(after) > start,
        )


def _has_repeats(samples: list[int]) -> bool:
    return len(set(samples)) < 0.9 * len(samples)


def _overlaps(feed: _Feed) -> Iterator[Overlap]:
    """Samples are held out if the training goes round its data again, and does not meet them."""
    trained, again, new = set[int](), 0, 0
    for batch in feed.trained:
        samples = batch.samples.tolist()
        if _has_repeats(samples):
            return  # they are so few that they may fall alike by chance
        if again or not trained.isdisjoint(samples):
            again, new = again + len(samples), new + len(set(samples) - trained)
        trained.update(samples)
    batches = [(one, set(one.samples.tolist())) for one in feed.evaluated]
    evaluated = set[int]().union(*(samples for _, samples in batches))
    if evaluated <= trained and len(evaluated) >= _FEWEST_SEEN:
        batch, count = feed.evaluated[0], len(evaluated)
        yield Overlap(shared=count, samples=count, location=batch.location, step=batch.step)
    elif len(evaluated & trained) < 0.9 * len(trained):  # else it is a pass over all of the data
        for batch, own in batches:
            shared = len(own & trained)
            expected = again * (1 - shared / len(own))  # new ones, had it been training data
            if shared >= max(FEWEST_SAMPLES, len(own) / 10) and expected >= max(6, 4 * new):
                yield Overlap(
                    shared=shared, samples=len(own), location=batch.location, step=batch.step
                )
                return
