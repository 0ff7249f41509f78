"""Ways to pair things of the old model with things of the new one, each in near-linear time."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from heapq import nsmallest
from typing import Generic, NamedTuple, TypeVar

from pytest_modelhealth.gate.measures import MEASURES, Bands

T = TypeVar("T")
Group = tuple[list[T], list[T]]  # things of the old model, and those that stand for them now

_NEARBY = 24
_BEAM = 8
_MOST_FUSED = 8
# Costs, where leaving a layer unmatched costs 1.
_FUSING_COST = 0.3  # for each piece
_MOVING_COST = 0.2
_UNKNOWN = 0.3
_POOR_FIT, _WORTH_A_TRADE = 0.4, 0.02


def unlikeness(old: Bands, new: Bands, keys: Sequence[str]) -> float:
    """From 0, for the same numbers, through about 0.5 at the edge of a band, towards 1."""
    worst = -1.0
    for key in keys:
        if key in old and key in new:
            width = MEASURES[key].floor + 2 * max(old[key].spread, new[key].spread)
            worst = max(worst, abs(old[key].mean - new[key].mean) / width)
    return _UNKNOWN if worst < 0 else worst / (worst + 1)


def nearest(
    old: Sequence[T], new: Sequence[T], key: Callable[[T], Hashable], cost: Callable[[T, T], float]
) -> list[Group[T]]:
    """Pair things of equal key at a low cost, among those at a like position."""
    classes: dict[Hashable, Group[T]] = defaultdict(lambda: ([], []))
    for side, things in enumerate((old, new)):
        for thing in things:
            classes[key(thing)][side].append(thing)
    groups: list[Group[T]] = []
    for olds, news in classes.values():
        pairs = _cheapest_first(olds, news, cost)
        _trade_partners(pairs, cost)
        groups += [([a], [b]) for a, b in pairs]
    return groups


def _cheapest_first(old: list[T], new: list[T], cost: Callable[[T, T], float]) -> list[tuple[T, T]]:
    partners: dict[int, int] = {}
    olds, news = list(range(len(old))), list(range(len(new)))
    while olds and news:
        offers = []
        for rank, i in enumerate(olds):
            middle = rank * len(news) // len(olds)
            for place in range(max(0, middle - _NEARBY), min(len(news), middle + _NEARBY)):
                away = abs(place - middle)
                price = cost(old[i], new[news[place]]) + _MOVING_COST * away / (away + 1)
                offers.append((price, i, news[place]))
        free = set(news)
        for _, i, j in sorted(offers):
            if i not in partners and j in free:
                partners[i] = j
                free.remove(j)
        olds, news = [i for i in olds if i not in partners], sorted(free)
    return [(old[i], new[j]) for i, j in sorted(partners.items())]


def _trade_partners(pairs: list[tuple[T, T]], cost: Callable[[T, T], float]) -> None:
    """Taking the cheapest first can leave two that do not fit. A trade may then suit all four."""
    for index in range(len(pairs)):
        for other in range(max(0, index - _NEARBY), min(len(pairs), index + _NEARBY)):
            (a, b), (c, d) = pairs[index], pairs[other]
            if (now := cost(a, b)) < _POOR_FIT:
                break
            if max(cost(a, d), cost(c, b)) < now - _WORTH_A_TRADE:
                pairs[index], pairs[other] = (a, d), (c, b)


def unmatched(old: Sequence[T], new: Sequence[T], groups: Sequence[Group[T]]) -> Group[T]:
    taken_old = {id(thing) for olds, _ in groups for thing in olds}
    taken_new = {id(thing) for _, news in groups for thing in news}
    return [x for x in old if id(x) not in taken_old], [x for x in new if id(x) not in taken_new]


def fusions(wholes: Sequence[T], pieces: Sequence[T], size: Callable[[T], int]) -> list[Group[T]]:
    """For each whole in turn, the next run of pieces that adds up to its size."""
    ends = [0]
    for piece in pieces:
        ends.append(ends[-1] + size(piece))
    groups: list[Group[T]] = []
    start = 0
    for whole in wholes:
        for begin in range(start, min(start + _NEARBY, len(pieces))):
            end = bisect_left(ends, ends[begin] + size(whole))
            if begin + 1 < end < len(ends) and ends[end] - ends[begin] == size(whole):
                groups.append(([whole], list(pieces[begin:end])))
                start = end
                break
    return groups


class _Path(NamedTuple):
    cost: float
    i: int
    j: int
    earlier: _Path | None


class InOrder(Generic[T]):
    """Edit distance over two sequences, where one thing may stand for a run of smaller ones.

    A beam keeps only the best few paths among those that have used up equally many things.
    """

    def __init__(
        self, size: Callable[[T], int], cost: Callable[[Sequence[T], Sequence[T]], float | None]
    ) -> None:
        self._size, self._cost = size, cost

    def align(self, old: Sequence[T], new: Sequence[T]) -> list[Group[T]]:
        if not old or not new:
            return []
        sizes = [self._size(x) for x in old], [self._size(x) for x in new]
        fronts: dict[int, dict[int, _Path]] = defaultdict(dict)
        fronts[0][0] = _Path(0.0, 0, 0, None)
        for used in range(len(old) + len(new)):
            for path in nsmallest(_BEAM, fronts.pop(used, {}).values(), key=lambda p: p[:2]):
                for i, j, cost in self._moves(old, new, sizes, path):
                    rival = fronts[i + j].get(i)
                    if rival is None or path.cost + cost < rival.cost:
                        fronts[i + j][i] = _Path(path.cost + cost, i, j, path)
        groups: list[Group[T]] = []
        path = fronts[len(old) + len(new)][len(old)]
        while (earlier := path.earlier) is not None:
            if earlier.i < path.i and earlier.j < path.j:
                groups.append((list(old[earlier.i : path.i]), list(new[earlier.j : path.j])))
            path = earlier
        return groups[::-1]

    def _moves(
        self, old: Sequence[T], new: Sequence[T], sizes: Group[int], path: _Path
    ) -> Iterator[tuple[int, int, float]]:
        i, j = path.i, path.j
        if i < len(old):
            yield i + 1, j, 1.0
        if j < len(new):
            yield i, j + 1, 1.0
        if i == len(old) or j == len(new):
            return
        fused = _run_length(sizes[0], i, sizes[1][j]), _run_length(sizes[1], j, sizes[0][i])
        for olds, news in dict.fromkeys([(1, 1), (fused[0] or 1, fused[1] or 1)]):
            cost = self._cost(old[i : i + olds], new[j : j + news])
            if cost is not None:
                yield i + olds, j + news, cost + _FUSING_COST * (olds + news - 2)


def _run_length(sizes: list[int], start: int, total: int) -> int:
    """How many sizes from `start` add up to `total`, or 0."""
    for count, size in enumerate(sizes[start : start + _MOST_FUSED], 1):
        total -= size
        if total <= 0:
            return 0 if total else count
    return 0
