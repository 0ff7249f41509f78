"""Fingerprints the samples that each model is fed, in training and in evaluation."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sized
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pytest_modelhealth.adapters.torch.loops.discovery import variables
from pytest_modelhealth.adapters.torch.loops.fingerprints import (
    FEWEST_SAMPLES,
    Batches,
    batches_in,
    digest,
    fed_to,
    is_shuffled,
    line_of,
    step_of,
)
from pytest_modelhealth.adapters.torch.loops.observer import Loop, Observer, OuterCall
from pytest_modelhealth.adapters.torch.loops.shuffles import line_of_shuffle, orders
from pytest_modelhealth.checks.kinds import data_leak, lost_samples, repeated_data
from pytest_modelhealth.checks.kinds.repeated_data import RankBatches

_EARLY = 3  # batches, of which every input is looked at
_FEWEST_SEEN = 16  # samples, for a share of them to mean anything


class _Batch(NamedTuple):
    samples: list[int]
    step: int
    location: str | None


class _History:
    def __init__(self) -> None:
        self.samples = Batches()
        self.steps: list[int] = []
        self._locations: list[str | None] = []

    def append(self, samples: Tensor, step: int, location: str | None) -> None:
        self.samples.append(samples)
        self.steps.append(step)
        self._locations.append(location)

    def read(self) -> list[_Batch]:
        return list(map(_Batch, self.samples.read(), self.steps, self._locations))


class _Feed:
    """One model's. A batch is the first input of the first call after a backward pass."""

    def __init__(self) -> None:
        self.trained, self.evaluated = _History(), _History()
        self.pending: tuple[Tensor, int, str | None] | None = None
        self.entry: str | None = None  # the layer that the batches go to
        self.model: ref[torch.nn.Module] | None = None
        # For the first batch of each model that was rebuilt: whether data was still unused.
        self.resumes: dict[int, bool] = {}
        self.digests: dict[int, str] = {}  # of the early batches, to compare ranks by
        self.rows_are_alike = True
        self.order: tuple[object, list[int]] | None = None  # the first epoch's, until it is over
        self.reshuffle: str | None = None  # the line that has made that order once more
        self.has_gap = False  # some steps were not recorded


class Samples(Observer):
    kinds = (repeated_data.KIND, lost_samples.KIND, data_leak.KIND)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._feeds: dict[object, _Feed] = defaultdict(_Feed)

    def call_begins(self, call: OuterCall) -> None:
        feed, model = self._feeds[call.model], call.model.layout.model
        steps, step = feed.trained.steps, step_of(self.loop)
        feed.has_gap |= bool(steps) and step > steps[-1] + 1
        if feed.has_gap or feed.trained.samples.is_full:
            return
        if not call.has_gradients:
            is_evaluation = call.layer.name == feed.entry and not call.layer.module.training
            if is_evaluation and not feed.evaluated.samples.is_full and (fed := fed_to(call)):
                feed.evaluated.append(fed[0], step, line_of(self.loop))
            return
        if feed.pending is None and (fed := fed_to(call)):
            is_new = not feed.model or feed.model() is not model
            feed.pending = fed[0], step, line_of(self.loop) if is_new else None
            if steps and is_new:
                feed.resumes[len(steps)] = _has_more(len(steps), batches_in(call)[0])
            self._follow_order(feed, call)
            feed.entry, feed.model = call.layer.name, ref(model)
            if len(steps) < _EARLY and self.loop.log.header.run.world_size > 1:
                feed.digests[len(steps)] = digest(fed)
        if len(steps) < _EARLY and feed.rows_are_alike:
            feed.rows_are_alike = all(map(_is_one_row, batches_in(call)))

    def _follow_order(self, feed: _Feed, call: OuterCall) -> None:
        sizes = feed.trained.samples.sizes
        if not sizes:
            feed.order = max(orders(), key=lambda one: len(one[1]), default=None)
        elif feed.order and sum(sizes) >= len(feed.order[1]):
            (first, order), feed.order = feed.order, None
            if not feed.resumes and any(one is not first and now == order for one, now in orders()):
                feed.reshuffle = line_of_shuffle(call.model.layout.locator)

    def backward_done(self, roots: list[Tensor]) -> None:
        for feed in self._feeds.values():
            if feed.pending:
                feed.trained.append(*feed.pending)
            feed.pending = None

    def finish(self) -> None:
        log = self.loop.log
        for model in self.loop.models:
            feed = self._feeds[model]
            batches = feed.trained.read()
            if all(one.samples == batches[0].samples for one in batches[:_EARLY]):
                continue  # one batch for ever is a choice
            samples, step, location = batches[0]
            if digests := list(feed.digests.values()):
                log.note(RankBatches, [RankBatches(digests=digests, location=location)])
            if feed.reshuffle and any(one.samples == samples for one in batches[1:]):
                self.report("same shuffle", feed.reshuffle, "data", earlier=step)
            for start, had_more in feed.resumes.items():
                if what := _replay([one.samples for one in batches], start, had_more):
                    self.report(what, batches[start].location, "data", earlier=step)
            if model.subject.input_spec.batch_dim is not None:
                if feed.rows_are_alike and len(samples) >= FEWEST_SAMPLES:
                    self.report("rows are copies", location, "data", samples=len(samples))
                self._compare(batches, feed.evaluated.read())

    def _compare(self, batches: list[_Batch], evaluations: list[_Batch]) -> None:
        """Samples are held out if the training goes round its data again and does not meet them."""
        trained, again, new = set[int](), 0, 0
        for samples, *_ in batches if evaluations else ():
            if _has_repeats(samples):
                return  # there are so few that they may be alike by chance
            if again or not trained.isdisjoint(samples):
                again, new = again + len(samples), new + len(set(samples) - trained)
            trained.update(samples)
        evaluated = {sample for batch in evaluations for sample in batch.samples}
        if evaluated <= trained and len(evaluated) >= _FEWEST_SEEN:
            self.report("nothing held out", evaluations[0].location, "data", samples=len(evaluated))
        elif len(evaluated & trained) < 0.9 * len(trained):  # else it is a pass over all the data
            for samples, _, location in evaluations:
                count, shared = len(samples), sum(one in trained for one in samples)
                expected = again * (1 - shared / count)  # new ones, had it been training data
                if shared >= max(FEWEST_SAMPLES, count / 10) and expected >= max(6, 4 * new):
                    self.report("splits overlap", location, "data", shared=shared, samples=count)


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


def _replay(fed: list[list[int]], start: int, had_more: bool) -> str | None:
    before, after = fed[:start], fed[start : 2 * start + 1]
    is_replay = min(start, len(after)) > 1 and after[:start] == before[: len(after)]
    # The end of an unshuffled epoch shows in a batch that comes round again.
    if not is_replay or before[0] in (*before[1:], *after[start:]):
        return None
    was_shuffled = _has_repeats([sample for batch in before for sample in batch])
    is_certain = had_more or was_shuffled or len(after) > start
    return "resume replays" if is_certain else "may begin an epoch"


def _has_repeats(samples: list[int]) -> bool:
    return len(set(samples)) < 0.9 * len(samples)
