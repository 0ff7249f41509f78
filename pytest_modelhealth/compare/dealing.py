"""Deals the canonical weights of an old model to a new one, whose parameters are named or cut
otherwise. Where the pairing is a guess, it looks for the one that gives the old values."""

from __future__ import annotations

import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, permutations

import numpy as np

from pytest_modelhealth.compare.canonical import canonical
from pytest_modelhealth.compare.distances import sketches_apart
from pytest_modelhealth.compare.traces import Array, Sketch, Trace
from pytest_modelhealth.compare.values import Shapes
from pytest_modelhealth.dump.names import parent_of

_MOST_TRIES = 120
_NEARBY = 4
_ALIKE = 3e-3  # wide enough for an approximation, and far too narrow for another weight's values


@dataclass(frozen=True)
class Dealing:
    groups: Sequence[tuple[Shapes, Sequence[str]]]  # old parameters, and the new ones for them
    shapes: Mapping[str, Sequence[int]]  # of the new ones
    swaps: Mapping[str, str] = field(default_factory=dict)  # an old one -> that in its place
    heads: Mapping[int, int] = field(default_factory=dict)  # so many pieces alternate so often
    turns_squares: bool = False  # square matrices are stored transposed

    def weights(self) -> Iterator[tuple[str, Array]]:
        for olds, news in self.groups:
            parts = [canonical(self.swaps.get(name, name), shape) for name, shape in olds]
            yield from zip(news, self._recut(parts, news), strict=True)

    def gathered(self, array_of: Callable[[str], Array | None]) -> Iterator[tuple[str, Array]]:
        """Arrays that go with the new parameters, such as gradients, as the old model has them."""
        for olds, news in self.groups:
            arrays = [array for name in news if (array := array_of(name)) is not None]
            if len(arrays) < len(news):
                continue
            if len(olds) == len(news) == 1 and not self._is_turned(olds[0][1], arrays[0].shape):
                yield self.swaps.get(olds[0][0], olds[0][0]), arrays[0]
                continue
            ends = np.cumsum([math.prod(shape) for _, shape in olds])
            places = np.split(np.arange(ends[-1]), ends[:-1])
            dealt = self._recut([p.reshape(o[1]) for p, o in zip(places, olds, strict=True)], news)
            whole = np.empty(ends[-1], arrays[0].dtype)
            for indices, array in zip(dealt, arrays, strict=True):
                whole[indices] = array
            for (name, _), part in zip(olds, np.split(whole, ends[:-1]), strict=True):
                yield self.swaps.get(name, name), part

    def heirs(self) -> dict[str, str]:
        return {self.swaps.get(old, old): news[0] for olds, news in self.groups for old, _ in olds}

    def _recut(self, parts: list[Array], news: Sequence[str]) -> list[Array]:
        shapes = [tuple(self.shapes[name]) for name in news]
        is_turned = self._is_turned(parts[0].shape, shapes[0])
        if len(parts) == len(news) == 1 and not is_turned:
            return [parts[0].reshape(shapes[0])]
        if is_turned and len(news) > 1:
            parts, is_turned = [part.T for part in parts], False
        pieces = (
            [math.prod(shape) for shape in shapes] if len(news) > 1 else [p.size for p in parts]
        )
        flat, heads = np.concatenate([part.ravel() for part in parts]), self.heads.get(len(pieces))
        if heads and len(set(pieces)) == 1 and not pieces[0] % heads:
            counts = (heads, len(pieces)) if len(news) > 1 else (len(pieces), heads)
            flat = flat.reshape(*counts, -1).swapaxes(0, 1).ravel()
        cut = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        pairs = zip(cut, shapes, strict=True)
        return [x.reshape(shape[::-1]).T if is_turned else x.reshape(shape) for x, shape in pairs]

    def _is_turned(self, old: Sequence[int], new: Sequence[int]) -> bool:
        if not len(old) == len(new) == 2:
            return False
        if old[1] == new[1]:
            return self.turns_squares and old[0] == old[1] == new[0]
        return old[1] == new[0] or old[0] == new[1]


def best_dealing(
    first: Dealing, movable: list[list[str]], old: Trace, forward: Callable[[Dealing], Trace]
) -> Dealing:
    """Keeps each change of the dealing after which more of the pass repeats the old one."""
    known = sorted(event.sketch for event in old.events if event.sketch)

    def score(dealing: Dealing) -> tuple[bool, int]:
        events = [event for event in forward(dealing).events if event.sketch]
        hits = [(e.operation, _is_among(e.sketch, known)) for e in events if e.sketch]
        is_done = ("prediction", True) in hits and ("prediction", False) not in hits
        return is_done, sum(hit for _, hit in hits)

    best, most, tries = first, score(first), 0
    while not most[0]:
        before = most
        for move in _moves(first, movable, old):
            if most[0] or (tries := tries + 1) > _MOST_TRIES:
                return best
            if (now := score(candidate := move(best))) > most:
                best, most = candidate, now
        if most == before:
            break
    return best


def _is_among(sketch: Sketch, known: list[Sketch]) -> bool:
    start, stop = (
        bisect_left(known, (sketch.size, sketch.rms * (1 + x))) for x in (-_ALIKE, _ALIKE)
    )
    return any((sketches_apart(sketch, other) or 0) < _ALIKE for other in known[start:stop])


def _moves(
    dealing: Dealing, movable: list[list[str]], old: Trace
) -> Iterator[Callable[[Dealing], Dealing]]:
    """Each applies to all blocks that are built alike, since one piece of code makes them."""
    shapes = {name: tuple(shape) for olds, _ in dealing.groups for name, shape in olds}
    inputs = {e.layer: e.sketch for e in reversed(old.events) if e.operation == "input"}
    classes = defaultdict(list)
    for layer in movable:
        block = re.match(r"(.*?\b\d+\.(?=.*\.))?", layer[0])
        classes[block and block[0], tuple(map(shapes.get, layer))].append(layer)
    alike = defaultdict(list)
    for layers in classes.values():
        alike[tuple(re.sub(r"\d+", "#", layer[0], count=1) for layer in layers)].append(layers)
    for blocks in alike.values():
        fed = [inputs.get(parent_of(layer[0])) for layer in blocks[0]]
        siblings = (
            [i for i, other in enumerate(fed) if other == one] for one in dict.fromkeys(fed)
        )
        sets = [tuple(one) for one in siblings if 2 < len(one) <= _NEARBY]
        sets += [(a, b) for a, b in combinations(range(len(fed)), 2) if b - a <= _NEARBY]
        orders = (zip(one, order, strict=True) for one in sets for order in permutations(one))
        for pairs in dict.fromkeys(tuple((a, b) for a, b in order if a != b) for order in orders):
            names = (zip(block[a], block[b], strict=True) for block in blocks for a, b in pairs)
            if swaps := dict(pair for layer in names for pair in layer):
                yield _swapping(swaps)
    yield lambda now: replace(now, turns_squares=not now.turns_squares)
    for count in {max(len(olds), len(news)) for olds, news in dealing.groups} - {1}:
        for heads in (2, 3, 4, 6, 8, 12, 16):
            yield _alternating({count: heads})


def _swapping(swaps: Mapping[str, str]) -> Callable[[Dealing], Dealing]:
    return lambda now: replace(
        now, swaps={**now.swaps, **{a: now.swaps.get(b, b) for a, b in swaps.items()}}
    )


def _alternating(heads: Mapping[int, int]) -> Callable[[Dealing], Dealing]:
    return lambda now: replace(now, heads={**now.heads, **heads})
