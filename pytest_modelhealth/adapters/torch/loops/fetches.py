"""What a DataLoader's first fetches were like. This runs where they do, often in a worker."""

from __future__ import annotations

import copy
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from pytest_modelhealth.adapters.tensors.modes import unobserved
from pytest_modelhealth.adapters.torch.loops.fingerprints import (
    FEWEST_SAMPLES,
    digest,
    digest_of,
    fingerprints,
    readable,
)
from pytest_modelhealth.checks.probing import ProbeLog

FETCHES = 2  # of each worker in each epoch
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator, torch.Generator
_MOST_OBJECTS = 1000  # that are looked at for generators
_MOST_DRAWN = 1 << 21  # bytes


@dataclass
class Fetch:
    epoch: tuple[int, int]  # the numbers of the loader and of its epoch
    worker: int
    number: int
    indices: list[int] = field(default_factory=list)
    size: int = 0  # of the dataset
    content: str | None = None
    # For each generator that drew: where it began, and whether it was seeded on the way.
    streams: list[tuple[str, bool]] = field(default_factory=list)
    kept_one_of: int = 0
    error: str | None = None

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """A worker cannot reach the log, and must not fail."""
        try:
            with unobserved():
                yield
        except Exception as error:
            self.error = ProbeLog.explain(error)


def watch(fetcher: Any, epoch: tuple[int, int], report: Callable[[Fetch], None]) -> None:
    """Have a new fetcher report on its first batches, and then work as it did."""
    fetch, collate, info = fetcher.fetch, fetcher.collate_fn, get_worker_info()
    is_stream = isinstance(fetcher.dataset, IterableDataset)
    fields: list[list[Any]] = []  # of each sample of the batch
    facts = [Fetch(epoch, info.id if info else 0, number) for number in range(FETCHES)]

    def fetching(index: Any) -> Any:
        __tracebackhide__ = True
        fact, before = facts[0], []
        with fact.measuring():
            listed = index if isinstance(index, list) else [index]
            fact.indices = [int(one) for one in listed if isinstance(one, int | np.integer)]
            if fact.indices and isinstance(fetcher.dataset, Sized):
                fact.size = len(fetcher.dataset)
            # Workers of a stream rightly shuffle it alike, so that each can take its share.
            if info and not is_stream and not fact.number:
                before = [(one, _copy(one)) for one in _generators(fetcher.dataset, collate)]
        batch = fetch(index)
        with fact.measuring():
            fact.streams = [stream for one in before for stream in _stream(*one)]
            if info and is_stream and (tensors := [one for one in readable(batch) if one.ndim]):
                fact.content = digest(map(fingerprints, tensors))
            fact.kept_one_of = len(fields) * _keeps_one(fields, batch)
        fields.clear()
        report(facts.pop(0))
        if not facts:
            del fetcher.fetch
            fetcher.collate_fn = collate
        return batch

    def collating(samples: Any) -> Any:
        __tracebackhide__ = True
        with facts[0].measuring():
            is_listed = fetcher.auto_collation and isinstance(samples, list)
            fields[:] = map(_fields, samples) if is_listed else ()
        return collate(samples)

    fetcher.fetch, fetcher.collate_fn = fetching, collating


def _generators(*roots: object) -> Iterator[Any]:
    """The global ones, and those that the dataset, its transforms and their files hold."""
    waiting, seen = [torch.default_generator, np.random.random, random.random, *roots], set()
    for value in islice(waiting, _MOST_OBJECTS):
        if id(value) in seen or isinstance(value, type | ModuleType | random.SystemRandom):
            continue
        seen.add(id(value))
        if isinstance(value, _GENERATORS):
            yield value
        else:
            waiting += value[:16] if isinstance(value, list | tuple) else _held_by(value)


def _held_by(owner: object) -> Iterator[object]:
    yield from getattr(owner, "__dict__", {}).values()
    if isinstance(owner, MethodType | BuiltinMethodType):
        yield owner.__self__
    methods = (getattr(type(owner), name, None) for name in ("__getitem__", "__call__"))
    for function in (owner, *methods):
        if isinstance(function, FunctionType):
            yield from map(function.__globals__.get, function.__code__.co_names)
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # it is not yet assigned
                    yield cell.cell_contents


def _copy(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).set_state(generator.get_state())
    return copy.deepcopy(generator)


def _ahead(generator: Any, size: int) -> bytes:
    """What it is going to draw."""
    own = _copy(generator)
    if isinstance(own, torch.Generator):
        words = torch.empty(size // 4, dtype=torch.int32, device=own.device)
        return words.random_(generator=own).cpu().numpy().tobytes()
    return own.randbytes(size) if isinstance(own, random.Random) else bytes(own.bytes(size))


def _stream(generator: Any, before: Any) -> Iterator[tuple[str, bool]]:
    """Samples of unequal size take unequal draws, so where it began says more than where it is."""
    began, now = (_ahead(one, 16)[8:] for one in (before, generator))
    if began != now:
        is_seeded = all(now not in _ahead(before, size) for size in (1 << 14, _MOST_DRAWN))
        yield digest_of(now if is_seeded else began), is_seeded


def _fields(sample: Any) -> list[Any]:
    """Its arrays of numbers. A collate function may take the sample apart."""
    if isinstance(sample, torch.Tensor | np.ndarray):
        return [sample]
    if isinstance(sample, Mapping):
        sample = tuple(sample.values())
    if isinstance(sample, list) and sample and all(type(one) in (int, float) for one in sample):
        return [np.array(sample)]
    parts = sample if isinstance(sample, list | tuple) else ()
    return [one for part in parts for one in _fields(part)]


def _keeps_one(samples: list[list[Any]], batch: Any) -> bool:
    """Whether, in a field where all samples differ, the batch has the values of only one."""
    if len(samples) < FEWEST_SAMPLES:
        return False
    tensors = readable(batch)
    for values in zip(*samples, strict=False):
        sizes = {math.prod(one.shape) for one in values}
        alone = [one for one in tensors if one.numel() in sizes and one.numel() >= 4]
        if alone and len(each := set(map(_bytes, values))) == len(values):
            whole = b"".join(map(_bytes, tensors))
            if not each.isdisjoint(map(_bytes, alone)) and sum(one in whole for one in each) == 1:
                return True
    return False


def _bytes(values: Any) -> bytes:
    if isinstance(values, np.ndarray):
        return values.astype(np.float32).tobytes() if values.dtype.kind in "biuf" else b""
    return b"".join(one.float().cpu().numpy().tobytes() for one in readable(values))
