"""Follows each DataLoader through its epochs, and compares its workers and its epochs."""

from __future__ import annotations

import json
import math
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from functools import reduce
from itertools import combinations
from typing import IO, Any
from weakref import WeakKeyDictionary, ref

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, get_worker_info

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.torch.loops.fetches import Fetch, watch
from pytest_modelhealth.adapters.torch.loops.fingerprints import (
    is_shuffled,
    line_of,
    stage_of,
    step_of,
)
from pytest_modelhealth.adapters.torch.loops.observer import Loop, Observer, OuterCall
from pytest_modelhealth.adapters.torch.loops.patching import patched
from pytest_modelhealth.checks.kinds import data_leak, lost_samples, repeated_data
from pytest_modelhealth.checks.kinds.repeated_data import RankDraws

_MOST_LOADERS = 16
_MOST_EPOCHS = 4  # of each loader
_FEWEST_ORDERS = 40_000  # in which the first samples could have come, to rule out chance
_NOT_FORKED = "the DataLoader's workers were not forked, so what they do was not seen"


@dataclass(eq=False)
class _Epoch:
    loader: _Loader
    batches: int = 0
    steps: list[int] = field(default_factory=list)  # the first that came after one of its batches
    stage: object = None
    location: str | None = None
    fetches: list[Fetch] = field(default_factory=list)


class _Loader:
    """What is needed of one. It must not be kept alive, or its workers would live on."""

    def __init__(self, loader: DataLoader[Any], number: int) -> None:
        self.number, self.is_shuffled = number, is_shuffled(loader)
        self.epochs: list[_Epoch] = []
        self.collate, dataset = loader.collate_fn, loader.dataset
        self.dataset = self._identity(dataset)
        is_part = isinstance(loader.sampler, SubsetRandomSampler)
        self._picks = [getattr(loader.sampler, "indices", ())] * is_part
        while isinstance(dataset, Subset):
            self._picks.append(dataset.indices)
            dataset = dataset.dataset
        self.whole = self._identity(dataset)
        self.getitem = getattr(type(dataset), "__getitem__", None)
        self.iterate = getattr(type(dataset), "__iter__", None)

    def _identity(self, dataset: Any) -> object:
        """An object has one plain weak reference, so this can be compared with `is`."""
        return ref(dataset) if hasattr(dataset, "__weakref__") else self

    @property
    def trained(self) -> list[_Epoch]:
        """One batch before the training, as for a preview, does not make it a training loader."""
        epochs = [one for one in self.epochs if one.steps]
        return epochs if sum(len(one.steps) for one in epochs) > 1 else []

    def indices(self) -> set[int]:
        """The part of the whole dataset that it reads. Empty if it reads all."""
        picks = [np.asarray(one) for one in self._picks]
        return set(reduce(lambda outer, inner: inner[outer], picks).tolist()) if picks else set()


class Loaders(Observer):
    kinds = (repeated_data.KIND, lost_samples.KIND, data_leak.KIND)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._loaders: list[_Loader] = []
        self._known: WeakKeyDictionary[Any, _Loader] = WeakKeyDictionary()
        self._running: WeakKeyDictionary[Any, _Epoch] = WeakKeyDictionary()  # by iterator
        self._feeding: dict[_Loader, _Epoch] = {}  # those that the next backward pass trains on
        self._opening: tuple[int, int] | None = None
        self._file: IO[bytes] | None = None  # forked workers inherit it

    def patches(self) -> Iterator[AbstractContextManager[Any]]:
        yield patched(DataLoader, "__iter__", self._hook_iter)
        yield patched(private.LoaderIterator, "__next__", self._hook_next)
        yield patched(private.DatasetKind, "create_fetcher", self._hook_fetcher)

    def _hook_iter(self, begin: Any) -> Any:
        def hooked(loader: DataLoader[Any]) -> Any:
            __tracebackhide__ = True
            if get_worker_info():
                return begin(loader)
            if loader not in self._known and len(self._loaders) < _MOST_LOADERS:
                self._known[loader] = _Loader(loader, len(self._loaders))
                self._loaders.append(self._known[loader])
            known = self._known.get(loader)
            if known is None or len(known.epochs) >= _MOST_EPOCHS:
                self._running.pop(iterator := begin(loader), None)
                return iterator
            self._file = self._file or tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
            self._opening = known.number, len(known.epochs)
            known.epochs.append(epoch := _Epoch(known))
            try:
                self._running[iterator := begin(loader)] = epoch
            finally:
                self._opening = None
            return iterator

        return hooked

    def _hook_fetcher(self, create: Any) -> Any:
        def hooked(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            fetcher, info, epoch = create(*args, **kwargs), get_worker_info(), self._opening
            if epoch and epoch[1] < _MOST_EPOCHS and (not info or info.dataset is fetcher.dataset):
                self._opening = epoch[0], epoch[1] + 1  # for a persistent worker's next fetcher
                watch(fetcher, epoch, self._report)
            return fetcher

        return hooked

    def _report(self, fetch: Fetch) -> None:
        if self._file and not self._file.closed:
            self._file.write(f"{json.dumps(asdict(fetch))}\n".encode())

    def _hook_next(self, take: Any) -> Any:
        def hooked(iterator: Any) -> Any:
            __tracebackhide__ = True
            epoch = self._running.get(iterator)
            if epoch is None or len(epoch.steps) > 1:
                return take(iterator)
            self._feeding.pop(epoch.loader, None)  # if this is its end, it feeds nothing more
            batch = take(iterator)
            self._feeding[epoch.loader], epoch.stage = epoch, stage_of(self.loop)
            epoch.batches += 1
            epoch.location = line_of(self.loop)
            return batch

        return hooked

    def call_begins(self, call: OuterCall) -> None:
        if not call.has_gradients and not call.layer.module.training:
            self._feeding.clear()

    def backward_done(self, roots: list[Tensor]) -> None:
        while self._feeding:
            _, epoch = self._feeding.popitem()
            epoch.steps.append(step_of(self.loop))

    def finish(self) -> None:
        if self._file is None:
            return
        with self._file as file:
            file.seek(0)
            lines = file.read().split(b"\n")[:-1]
        for fetch in (Fetch(**json.loads(line)) for line in lines):
            self._loaders[fetch.epoch[0]].epochs[fetch.epoch[1]].fetches.append(fetch)
        log, training = self.loop.log, [one for one in self._loaders if one.trained]
        for loader in training:
            first = loader.trained[0]
            errors = (fetch.error for fetch in first.fetches) if first.fetches else [_NOT_FORKED]
            if error := next(filter(None, errors), None):
                log.skip(error, repeated_data.KIND, lost_samples.KIND)
            if first.fetches and all(sizes := [one.kept_one_of for one in first.fetches]):
                location = self._defined(loader.collate, first)
                self.report("collate keeps one", location, "data", samples=sizes[0])
            self._compare_splits(loader)
            self._compare_workers(first)
            states = [state for one in first.fetches for state, _ in one.streams]
            if states and log.header.run.world_size > 1:
                log.note(RankDraws, [RankDraws(states=states)])
        for early, late in combinations([epoch for one in training for epoch in one.trained], 2):
            is_same = early.loader.dataset is late.loader.dataset and early.stage is late.stage
            if is_same and early.steps[0] != late.steps[0] and (what := self._again(early, late)):
                self.report(what, late.location, "data", earlier=early.steps[0])

    def _defined(self, function: object, epoch: _Epoch) -> str | None:
        return self.loop.models[0].layout.locator.of_function(function) or epoch.location

    def _compare_workers(self, epoch: _Epoch) -> None:
        loader, firsts = epoch.loader, [one for one in epoch.fetches if not one.number]
        states = [state for one in firsts for state in {state for state, _ in one.streams}]
        if len(set(states)) < len(states):
            self.report("workers draw alike", self._defined(loader.getitem, epoch), "data")
        contents = [one.content for one in firsts if one.content]
        # Batches that are all alike, as a benchmark's are, say nothing of the workers.
        if len(set(contents)) < len(contents) and len({one.content for one in epoch.fetches}) > 1:
            self.report("stream not shared", self._defined(loader.iterate, epoch), "data")

    def _again(self, early: _Epoch, late: _Epoch) -> str | None:
        loader, theirs = late.loader, {(one.number, one.worker): one for one in early.fetches}
        ours = sorted(late.fetches, key=lambda one: (one.number, one.worker))
        pairs = [(theirs[at], one) for one in ours if (at := (one.number, one.worker)) in theirs]
        if pairs and all(a.indices == b.indices for a, b in pairs):
            order = list(dict.fromkeys(index for _, one in pairs for index in one.indices))
            is_rare = math.perm(ours[0].size, len(order[:8])) >= _FEWEST_ORDERS
            if loader.is_shuffled and is_rare and order != sorted(order):
                return "same order"
            is_cut = len(loader.epochs) > 2 and all(one.batches == 1 for one in loader.epochs)
            if is_cut and len(ours[0].indices) < ours[0].size and not loader.is_shuffled:
                line = self.loop.log.header.sources.get(late.location or "", "")
                return "first batch only" if "next(iter(" in line else "may overfit one batch"
        # A seed for each index fixes the samples on purpose.
        drew_alike = (not one[1] and one in b.streams for a, b in pairs for one in a.streams)
        is_new = ("workers draw alike", "data") not in self.reported
        return "epochs draw alike" if is_new and any(drew_alike) else None

    def _compare_splits(self, loader: _Loader) -> None:
        stage = loader.trained[0].stage
        for other in self._loaders:
            epoch = next((one for one in other.epochs if one.batches and one.stage is stage), None)
            if epoch and not other.trained and other.whole is loader.whole:
                ours, theirs = loader.indices(), other.indices()
                if 0 < (shared := len(ours & theirs)) < min(len(ours), len(theirs)):
                    line = epoch.location or loader.trained[0].location
                    self.report("splits overlap", line, "data", shared=shared, samples=len(theirs))
