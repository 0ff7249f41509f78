"""Which layers and parameters of the new model stand for which of the old one."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from heapq import nsmallest
from operator import ne
from typing import Generic, NamedTuple, TypeVar

from pytest_modelhealth.dump.names import lineage, parent_of
from pytest_modelhealth.gate.profile import MEASURES, Bands, Layer, Profile, Weight

T = TypeVar("T")
Group = tuple[list[T], list[T]]  # things of the old model, and those that stand for them now
_Indices = tuple[str, ...]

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
            measure, spread = MEASURES[key], max(old[key].spread, new[key].spread)
            width = measure.floor + (2 * spread if old[key].seeds > 1 else measure.luck)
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


@dataclass(frozen=True)
class Alignment:
    layers: list[Group[Layer]]
    weights: list[Group[Weight]]
    removed: list[Weight]
    added: list[Weight]


def align(old: Profile, new: Profile) -> Alignment:
    """By a path or index that can be trusted, then by running order, then by likeness."""
    groups, in_order = _by_path(old.layers, new.layers), InOrder(_size, _group_cost)
    modules = [one for one in old.layers if one.module], [one for one in new.layers if one.module]
    for block in _numbered_blocks(old.layers, new.layers, unmatched(*modules, groups)):
        groups += in_order.align(*block)
    groups += in_order.align(*unmatched(*modules, groups))
    groups += nearest(*unmatched(old.layers, new.layers, groups), _signature, _layer_cost)
    return _with_weights(old, new, groups)


def realign(old: Profile, new: Profile, found: Alignment, misfits: Collection[Layer]) -> Alignment:
    """Pair the new model's `misfits` afresh, by their numbers alone: siblings may have swapped."""
    loose = [g for g in found.layers if len(g[0]) == len(g[1]) == 1 and g[1][0] in misfits]
    olds, news = [group[0][0] for group in loose], [group[1][0] for group in loose]
    freed = set(news)
    kept = [group for group in found.layers if group[1][0] not in freed]
    return _with_weights(old, new, kept + nearest(olds, news, _signature, _unlike_layers))


def _size(layer: Layer) -> int:
    return sum(weight.size for weight in layer.weights)


def _signature(layer: Layer) -> Hashable:
    return bool(layer.module), tuple(sorted(weight.size for weight in layer.weights))


def _matrices(layer: Layer) -> list[int]:
    return [weight.size for weight in layer.weights if weight.is_matrix]


def _leaf(path: str) -> str:
    return path.rpartition(".")[2]


def _by_path(old: list[Layer], new: list[Layer]) -> list[Group[Layer]]:
    """A numbered name such as `body.3` may mean another layer, once its series has changed."""
    before, after = _series(old), _series(new)
    by_name = {layer.name: layer for layer in new}
    return [
        ([layer], [twin])
        for layer in old
        if (twin := by_name.get(layer.name))
        and _signature(twin) == _signature(layer)
        and all(before[key] == after[key] for key in map(_series_of, lineage(layer.name)))
    ]


def _series_of(path: str) -> tuple[str, str]:
    return parent_of(path), re.sub(r"\d+", "", _leaf(path))


def _series(layers: list[Layer]) -> dict[tuple[str, str], int]:
    members: dict[tuple[str, str], set[str]] = defaultdict(set)
    for path in {path for layer in layers for path in lineage(layer.name)}:
        members[_series_of(path)].add(path)
    return {key: hash(frozenset(paths)) for key, paths in members.items()}


def _numbered_blocks(old: list[Layer], new: list[Layer], loose: Group[Layer]) -> list[Group[Layer]]:
    """The `loose` layers, by the innermost numbered block whose siblings all kept their sizes.

    Statistics cannot tell blocks apart where chance decides which of them run, as with experts.
    """
    before, after = _sizes_by_index(old), _sizes_by_index(new)
    resized = {block for block in {*before, *after} if before[block] != after[block]}
    blocks: dict[_Indices, Group[Layer]] = defaultdict(lambda: ([], []))
    for side, layers in enumerate(loose):
        for layer in layers:
            indices = _indices(layer)
            block = next((outer for outer in _prefixes(indices) if outer in resized), indices)
            blocks[block][side].append(layer)
    return [group for block, group in blocks.items() if block]


def _indices(layer: Layer) -> _Indices:
    """Those of `blocks.2.expert_5.fc1` are 2 and 5."""
    return tuple(re.findall(r"\d+(?=\.)|\b\d+$", layer.name))


def _prefixes(indices: _Indices) -> list[_Indices]:
    return [indices[:length] for length in range(len(indices) + 1)]


def _sizes_by_index(layers: list[Layer]) -> dict[_Indices, Counter[_Indices]]:
    """For each block, the size of each numbered block in it, and of the rest."""
    sizes: dict[_Indices, Counter[_Indices]] = defaultdict(Counter)
    for layer in layers:
        indices = _indices(layer)
        for outer in _prefixes(indices):
            sizes[outer][indices[: len(outer) + 1]] += _size(layer)
    return sizes


def _unlike_weights(old: Weight, new: Weight) -> float:
    return unlikeness(
        old.bands, new.bands, ("init", "grad", "grad_evenness", "last_grad", "update")
    )


def _unlike_layers(old: Layer, new: Layer) -> float:
    weights = _unlike_weights(old.weights[0], new.weights[0]) if old.weights else 0.0
    activations = unlikeness(old.bands, new.bands, ("input", "input_mean", "output", "output_size"))
    return max(weights, activations)


def _layer_cost(old: Layer, new: Layer) -> float:
    names = (old.name != new.name) + (_leaf(old.name) != _leaf(new.name))
    forms = ((one.module, [weight.shape for weight in one.weights]) for one in (old, new))
    return _unlike_layers(old, new) + 0.05 * names + 0.1 * sum(map(ne, *forms))


def _group_cost(olds: Sequence[Layer], news: Sequence[Layer]) -> float | None:
    """None where these cannot stand for those, although their sizes add up."""
    if len(olds) == len(news):
        old, new = olds[0], news[0]
        if _signature(old) == _signature(new):
            return _layer_cost(old, new)
        # The same layer, but for a bias.
        return _layer_cost(old, new) + 0.6 if _matrices(old) == _matrices(new) != [] else None
    if not all(layer.weights for layer in (*olds, *news)):
        return None
    # Pieces of one projection read the same input as the whole.
    return max(unlikeness(a.bands, b.bands, ("input",)) for a in olds for b in news) / 2


def _with_weights(old: Profile, new: Profile, layers: list[Group[Layer]]) -> Alignment:
    groups: list[Group[Weight]] = []
    for olds, news in layers:
        before, after = ([w for layer in side for w in layer.weights] for side in (olds, news))
        if [(_leaf(w.name), w.size) for w in before] == [(_leaf(w.name), w.size) for w in after]:
            groups += [([a], [b]) for a, b in zip(before, after, strict=True)]
        else:
            groups += _within_layers(before, after)
    strays = unmatched(list(old.parameters()), list(new.parameters()), groups)
    pairs = _pair_weights(*strays)
    pairs += _recut(*unmatched(*strays, pairs))
    return Alignment(layers, groups + pairs, *unmatched(*strays, pairs))


def _recut(old: list[Weight], new: list[Weight]) -> list[Group[Weight]]:
    """Leftovers that add up are the same numbers cut another way, and are compared as a whole."""
    adds_up = sum(weight.size for weight in old) == sum(weight.size for weight in new)
    was_resized = {weight.name for weight in old} & {weight.name for weight in new}
    return [(old, new)] if old and new and adds_up and not was_resized else []


def _within_layers(old: list[Weight], new: list[Weight]) -> list[Group[Weight]]:
    groups: list[Group[Weight]] = []
    for leaf in dict.fromkeys(_leaf(weight.name) for weight in old):
        olds, news = ([w for w in side if _leaf(w.name) == leaf] for side in (old, new))
        if news and sum(w.size for w in olds) == sum(w.size for w in news):
            groups.append((olds, news))
    groups += _pair_weights(*unmatched(old, new, groups))
    return groups + _recut(*unmatched(old, new, groups))


def _pair_weights(old: list[Weight], new: list[Weight]) -> list[Group[Weight]]:
    def cost(a: Weight, b: Weight) -> float:
        return _unlike_weights(a, b) + 0.1 * (a.name != b.name) + (a.trainable != b.trainable)

    groups = nearest(old, new, lambda weight: weight.size, cost)
    # A layer that kept its name and changed its size was resized, not split.
    resized = {weight.name for weight in old} & {weight.name for weight in new}
    for is_piece in (lambda w: w.is_matrix, lambda w: not w.is_matrix):
        for flipped in (False, True):
            olds, news = unmatched(old, new, groups)
            wholes, pieces = (news, olds) if flipped else (olds, news)
            wholes = [weight for weight in wholes if weight.name not in resized]
            pieces = [weight for weight in pieces if is_piece(weight)]
            found = fusions(wholes, pieces, lambda weight: weight.size)
            groups += [(b, a) if flipped else (a, b) for a, b in found]
    return groups
