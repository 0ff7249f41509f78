"""Finds a seed that is set again and again, so that steps draw the same random numbers."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.torch.loops.fingerprints import (
    digest,
    digest_of,
    fed_to,
    is_shuffled,
    line_of,
    stage_of,
    step_of,
)
from pytest_modelhealth.adapters.torch.loops.observer import Loop, Observer, OuterCall
from pytest_modelhealth.adapters.torch.loops.patching import patched
from pytest_modelhealth.checks.kinds.repeated_data import KIND, RankDraws

_EARLY = 3  # backward passes, in which it is learnt whether every step draws
_MOST_SEEDS = 2  # for one batch. More are a seed for each sample, which fixes it on purpose


@dataclass
class _Seeding:
    """What has been done to a generator since the last backward pass."""

    location: str | None = None
    seeds: list[object] = field(default_factory=list)
    is_preview: bool = False  # the draws after it may have been an evaluation's
    at_call: str | None = None  # the state when the model was called. Later draws are training's


@dataclass
class _Stream:
    """A global generator."""

    mark: str | int | None = None  # its state before this batch's draws, or else torch's seed
    seeding: _Seeding | None = None
    always_draws: bool = False
    last: tuple[object, str, str, int] | None = None  # stage, state, batch and step when seeded


class Seeds(Observer):
    kinds = (KIND,)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._torch, self._numpy, self._python = _Stream(), _Stream(), _Stream()
        self._streams = self._torch, self._numpy, self._python
        self._passes = 0
        self._batch: list[Tensor] | None = None  # of the first call since the last backward pass
        self._first_batch = ""
        self._draws: list[str] = []

    def patches(self) -> Iterator[AbstractContextManager[Any]]:
        # `torch.manual_seed` calls this under whichever name it was imported, with or without CUDA.
        yield patched(torch.cuda, "manual_seed_all", partial(self._hook_seed, self._torch))
        if "numba" not in sys.modules:  # it compiles these by their identity, and refuses a wrapper
            yield patched(np.random, "seed", partial(self._hook_seed, self._numpy))
            yield patched(random, "seed", partial(self._hook_seed, self._python))
        yield patched(torch, "set_rng_state", partial(self._hook_restore, self._torch))
        yield patched(torch.random, "set_rng_state", partial(self._hook_restore, self._torch))
        yield patched(np.random, "set_state", partial(self._hook_restore, self._numpy))
        yield patched(random, "setstate", partial(self._hook_restore, self._python))
        yield patched(private.LoaderIterator, "__init__", self._hook_loader)

    def _hook_seed(self, stream: _Stream, seed: Any) -> Any:
        def hooked(*args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            seed(*args, **kwargs)
            if stream is self._torch and sys._getframe(1).f_globals is not vars(torch.random):
                return
            stream.mark = int(args[0]) if stream is self._torch else self._state(stream)
            seeds = [*(stream.seeding.seeds if stream.seeding else ()), stream.mark]
            latest = list(dict.fromkeys(seeds))[-_MOST_SEEDS - 1 :]
            stream.seeding = _Seeding(line_of(self.loop), latest, not torch.is_grad_enabled())

        return hooked

    def _hook_restore(self, stream: _Stream, restore: Any) -> Any:
        def hooked(*args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            restore(*args, **kwargs)
            stream.seeding = stream.mark = None

        return hooked

    def _hook_loader(self, begin: Any) -> Any:
        def hooked(iterator: Any, loader: DataLoader[Any]) -> None:
            __tracebackhide__ = True
            begin(iterator, loader)
            if self._torch.mark is not None and not is_shuffled(loader):
                self._torch.mark = self._state(self._torch)  # it has drawn a seed for its workers

        return hooked

    def call_begins(self, call: OuterCall) -> None:
        if call.has_gradients and self._batch is None:
            self._batch = []
            if not self._passes or any(stream.seeding for stream in self._streams):
                self._batch = fed_to(call)
            for stream in self._streams:
                if stream.seeding and stream.seeding.is_preview:
                    stream.seeding.at_call = self._state(stream)
            if 0 < self._passes < _EARLY and self.loop.log.header.run.world_size > 1:
                self._draws += map(self._state, filter(self._has_moved, self._streams))

    def call_done(self, call: OuterCall, output: Any) -> None:
        for stream in () if call.layer.module.training else self._streams:
            if stream.seeding and not call.has_gradients:
                stream.seeding.is_preview, stream.seeding.seeds = True, []

    def backward_begins(self, roots: list[Tensor]) -> None:
        if self._batch is None:
            return
        batch = digest(self._batch)
        self._first_batch = self._first_batch or batch
        for stream in self._streams:
            if stream.seeding and len(stream.seeding.seeds) <= _MOST_SEEDS:
                self._compare(stream, stream.seeding, batch)
            elif not stream.seeding:
                stream.always_draws |= self._has_moved(stream)
        self._passes += 1
        self._batch = None
        for stream in self._streams:
            stream.seeding = stream.mark = None

    def backward_done(self, roots: list[Tensor]) -> None:
        self._mark()

    def after_update(self, optimizer: Any, *, was_skipped: bool) -> None:
        self._mark()

    def finish(self) -> None:
        self.loop.log.note(RankDraws, [RankDraws(states=self._draws)] if self._draws else [])

    def _mark(self) -> None:
        for stream in self._streams if self._passes < _EARLY else ():
            stream.mark = stream.mark if stream.seeding else self._state(stream)

    def _compare(self, stream: _Stream, seeding: _Seeding, batch: str) -> None:
        stage, state, step = stage_of(self.loop), self._state(stream), step_of(self.loop)
        last, stream.last = stream.last, (stage, state, batch, step)
        if not last or last[:2] != (stage, state) or last[3] == step or not self._has_moved(stream):
            return
        is_trainings = not seeding.is_preview or stream.always_draws or seeding.at_call != state
        if is_trainings or last[2] == batch != self._first_batch:
            self.report("seeded again", seeding.location, "data", earlier=last[3], later=step)

    def _has_moved(self, stream: _Stream) -> bool:
        if isinstance(stream.mark, int):
            fresh = (torch.Generator(one).manual_seed(stream.mark) for one in self._devices)
            return digest(one.get_state() for one in fresh) != self._state(stream)
        return stream.mark is not None and stream.mark != self._state(stream)

    @property
    def _devices(self) -> list[torch.device]:
        used = (one.layout.header.run.device for one in self.loop.models[:1])
        return list(map(torch.device, dict.fromkeys(["cpu", *used])))

    def _state(self, stream: _Stream) -> str:
        if stream is self._torch:
            others = (torch.get_device_module(one).get_rng_state(one) for one in self._devices[1:])
            return digest([torch.get_rng_state(), *others])
        if stream is self._python:
            return digest_of(np.array(random.getstate()[1], np.uint32).tobytes())
        return digest_of(pickle.dumps(np.random.get_state(legacy=False)))
