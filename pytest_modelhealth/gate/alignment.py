"""Which layers and parameters of the new model stand for which of the old one."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from pytest_modelhealth.dump.names import lineage, parent_of
from pytest_modelhealth.gate.matching import Group, InOrder, fusions, nearest, unlikeness, unmatched
from pytest_modelhealth.gate.profile import Layer, Profile, Weight


@dataclass(frozen=True)
class Alignment:
    layers: list[Group[Layer]]
    weights: list[Group[Weight]]
    removed: list[Weight]
    added: list[Weight]


def align(old: Profile, new: Profile) -> Alignment:
    """By path where a path can be trusted, then by running order, then by size and likeness."""
    groups = _by_path(old.layers, new.layers)
    olds, news = unmatched(old.layers, new.layers, groups)
    modules = [one for one in olds if one.module], [one for one in news if one.module]
    groups += InOrder(_size, _group_cost).align(*modules)
    groups += nearest(*unmatched(olds, news, groups), _signature, _layer_cost)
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
    return _unlike_layers(old, new) + 0.05 * names + 0.1 * (old.module != new.module)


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
