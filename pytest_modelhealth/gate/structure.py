"""Changes to what the model is made of. They need no statistics, but for the count of calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from pytest_modelhealth.gate.causes import Cause, Change, Row, evidence_of, row_of, values_of
from pytest_modelhealth.gate.comparison import Comparison
from pytest_modelhealth.gate.profile import Layer, Profile, Weight


def structural_causes(comparison: Comparison, *, with_calls: bool) -> list[Cause]:
    """One for each changed layer, the most telling first."""
    causes = [*_frozen(comparison), *_Inventory(comparison).causes()]
    if with_calls:
        causes += _calls(comparison)
    return sorted(causes, key=lambda cause: list(Change).index(cause.change))


def _frozen(comparison: Comparison) -> Iterator[Cause]:
    states: dict[Weight, tuple[str, str]] = {}
    for olds, news in comparison.alignment.weights:
        before, after = _state(olds), _state(news)
        if before != after:
            states |= {weight: (before, after) for weight in news if _state([weight]) != before}
    for layer in comparison.new.layers:
        if rows := [Row(w.name, "state", *states[w]) for w in layer.weights if w in states]:
            message = f"it was {rows[0].before} and is now {rows[0].after}"
            yield Cause("structure", layer.name, message, Change.FROZEN, rows)


def _state(weights: list[Weight]) -> str:
    states = {"trainable" if weight.trainable else "frozen" for weight in weights}
    return states.pop() if len(states) == 1 else "partly frozen"


def _calls(comparison: Comparison) -> Iterator[Cause]:
    places = {layer: place for place, layer in enumerate(comparison.new.layers)}
    for shift in comparison.moved:
        if shift.key == "calls" and shift.layer:
            before, after = values_of(shift)
            message = f"its calls in one step went from {before:.3g} to {after:.3g}"
            rows = [row_of(shift)._replace(allowed="")]
            # A layer that no longer runs has no place of its own in the order.
            place = places[shift.layer] if after else 0
            cause = Cause("structure", shift.subject, message, Change.CALLS, rows, place)
            cause.evidence = evidence_of(shift)
            yield cause


class _Inventory:
    """The parameters that only one of the two models has."""

    def __init__(self, comparison: Comparison) -> None:
        self._old, self._new = comparison.old, comparison.new
        self._alignment = alignment = comparison.alignment
        self._old_layers = {layer.name: layer for layer in self._old.layers}
        self._new_layers = {layer.name: layer for layer in self._new.layers}
        self._originals = {alias: one.name for one in self._new.layers for alias in one.aliases}
        self._places = {w: i for i, layer in enumerate(self._new.layers) for w in layer.weights}
        self._added = {weight.name: weight for weight in alignment.added}
        self._removed = {weight.name: weight for weight in alignment.removed}

    def causes(self) -> Iterator[Cause]:
        heirs = {weight: news[0] for olds, news in self._alignment.weights for weight in olds}
        places, place = {}, 0
        for weight in self._old.parameters():
            places[weight] = place = self._places[heirs[weight]] if weight in heirs else place
        for layer, weights in _by_layer(self._old, self._alignment.removed):
            cause = self._loss(layer, weights)
            cause.place = places[weights[0]]
            yield cause
        fresh = [weight for weight in self._alignment.added if weight.name not in self._removed]
        for layer, weights in _by_layer(self._new, fresh):
            cause = self._gain(layer, weights)
            cause.place = self._places[weights[0]]
            yield cause

    def _loss(self, layer: Layer, weights: list[Weight]) -> Cause:
        rows = [Row(w.name, "shape", _shape(w), _shape(self._added.get(w.name))) for w in weights]
        now = self._new_layers.get(layer.name)
        if resized := [row for row in rows if row.layer in self._added]:
            message = f"its shape went from {resized[0].before} to {resized[0].after}"
            return Cause("structure", layer.name, message, Change.RESIZED, rows)
        if original := self._originals.get(layer.name):
            rows = [Row(layer.name, "module", "its own", original)]
            message = f"it is now the same module as {original}"
            return Cause("structure", layer.name, message, Change.SHARED, rows)
        if now and now.shares and not layer.shares:
            rows = [Row(weights[0].name, "tied to", "nothing", now.shares[0])]
            return Cause(
                "structure", layer.name, f"it is now tied to {now.shares[0]}", Change.TIED, rows
            )
        message = f"{_what(layer, weights)} was removed"
        return Cause("structure", layer.name, message, Change.REMOVED, rows)

    def _gain(self, layer: Layer, weights: list[Weight]) -> Cause:
        earlier = self._old_layers.get(layer.name)
        if earlier and earlier.shares and not layer.shares:
            rows = [Row(weights[0].name, "tied to", earlier.shares[0], "nothing")]
            message = f"it is no longer tied to {earlier.shares[0]}"
            return Cause("structure", layer.name, message, Change.TIED, rows)
        rows = [Row(weight.name, "shape", _shape(None), _shape(weight)) for weight in weights]
        return Cause(
            "structure", layer.name, f"{_what(layer, weights)} was added", Change.ADDED, rows
        )


def _by_layer(profile: Profile, weights: list[Weight]) -> Iterator[tuple[Layer, list[Weight]]]:
    """Leaves out what cannot matter, and so may come and go."""
    levels = {key: profile.rounding_level(key) for key in ("grad", "last_grad")}
    owners = {weight: layer for layer in profile.layers for weight in layer.weights}
    grouped: dict[Layer, list[Weight]] = defaultdict(list)
    for weight in weights:
        grouped[owners[weight]].append(weight)
    for layer, own in grouped.items():
        is_dead_code = (profile.seeds > 1 or profile.has_values) and all(
            map(_is_never_reached, own)
        )
        is_constant = not layer.module and not own[0].trainable  # it may be a buffer now
        is_idle_bias = len(own) < len(layer.weights) and all(_is_idle(w, levels) for w in own)
        if not (is_dead_code or is_constant or is_idle_bias):
            yield layer, own


def _is_never_reached(weight: Weight) -> bool:
    return weight.trainable and not weight.bands["reached"].mean


def _is_idle(weight: Weight, levels: dict[str, float]) -> bool:
    """Whether a later step cancels it, as a batch normalisation cancels the bias before it."""
    bands = weight.bands
    return not weight.is_matrix and all(
        key in bands and bands[key].mean < level for key, level in levels.items()
    )


def _what(layer: Layer, weights: list[Weight]) -> str:
    if not layer.module:
        return "this parameter"
    if len(weights) == len(layer.weights):
        return f"this {layer.module.rpartition('.')[2]}"
    return f"its {weights[0].name.rpartition('.')[2]}"


def _shape(weight: Weight | None) -> str:
    return "absent" if weight is None else "x".join(map(str, weight.shape)) or "scalar"
