"""Each measure of the old model beside the same measure of the new one, and how far it may move."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist

from pytest_modelhealth.dump.names import covers
from pytest_modelhealth.gate.alignment import Alignment
from pytest_modelhealth.gate.profile import MEASURES, Band, Layer, Measure, Profile, Weight, pooled

Tolerance = float | Mapping[str, float] | None

# The chance that any of a model's measures leaves its band by luck, were they independent.
_FALSE_ALARMS = 3e-4
_FEWEST_DEGREES = 4
_SMALL_TENSOR_LUCK = 6.0  # over the root of its size
_POOLED = ("init", "rate", "grad", "update", "last_grad", "last_update")
_GRADIENT_BEHIND = {
    "grad": "grad",
    "grad_balance": "grad",
    "grad_evenness": "grad",
    "update": "grad",
    "last_grad": "last_grad",
    "last_update": "last_grad",
}


@dataclass(eq=False, slots=True)
class Shift:
    layer: Layer | None  # of the new model; None for the loss
    subject: str  # the layer's path, or a parameter's
    key: str
    before: Band
    after: Band
    size: float = math.inf
    slack: float = 0.0  # what pooling may have added
    limit: float = math.inf
    is_binding: bool = True  # if not, it may point to a culprit but fails nothing

    @property
    def measure(self) -> Measure:
        return MEASURES[self.key]

    @property
    def can_fail(self) -> bool:
        return self.is_binding and self.measure.phase != "size"

    @property
    def change(self) -> float:
        return self.after.mean - self.before.mean

    @property
    def excess(self) -> float:
        """Above 1, it has left the band."""
        return abs(self.change) / self.limit

    @property
    def first_change(self) -> float | None:
        """The change under the own seed alone."""
        before, after = self.before.first, self.after.first
        return None if before is None or after is None else after - before

    @property
    def spread(self) -> float:
        degrees = self.before.seeds + self.after.seeds - 2
        return math.sqrt((self.before.scatter + self.after.scatter) / max(degrees, 1))


def shifts_of(old: Profile, new: Profile, alignment: Alignment) -> list[Shift]:
    """In the new model's running order, with no limit set yet."""
    shifts = [one for olds, news in alignment.layers for one in _of_layers(olds, news)]
    owners = {weight: layer for layer in new.layers for weight in layer.weights}
    rounding = {
        key: (old.rounding_level(key), new.rounding_level(key)) for key in ("grad", "last_grad")
    }
    for olds, news in alignment.weights:
        shifts += _of_weights(olds, news, owners[news[0]], rounding)
    places: dict[Layer | None, int] = {layer: place for place, layer in enumerate(new.layers)}
    shifts.sort(key=lambda shift: places[shift.layer])
    both = (key for key in new.bands if key in old.bands)
    return shifts + [Shift(None, "loss", key, old.bands[key], new.bands[key]) for key in both]


class Limits:
    """Student's t, strict enough for the number of measures, and never below a floor.

    `luck` is the share of a fresh draw's noise that the seeds could not show, from 0 to 1.
    """

    def __init__(self, measures: int, luck: float, tolerance: Tolerance = None) -> None:
        self._z = -NormalDist().inv_cdf(_FALSE_ALARMS / 2 / max(measures, 1))
        self._luck = luck
        self._tolerance = tolerance

    def of(self, shift: Shift, seeds: int | None = None) -> float:
        """`seeds` asks what the limit would be, once the new model has had that many."""
        before, after = shift.before.seeds, seeds or shift.after.seeds
        degrees, measure = before + after - 2, shift.measure
        if degrees >= _FEWEST_DEGREES:
            noise = _t(self._z, degrees) * shift.spread * math.sqrt(1 / before + 1 / after)
        else:
            noise = 0.0 if self._luck and not degrees else math.inf
        luck = measure.luck
        if luck or measure.phase == "init":
            luck += _SMALL_TENSOR_LUCK / math.sqrt(max(shift.size, 1)) * (shift.before.mean != 0)
        width = math.hypot(measure.floor, noise, self._luck * luck) + shift.slack
        is_exact = measure.phase in ("calls", "size")
        return width * (1.0 if is_exact else factor_of(self._tolerance, shift.subject))


def factor_of(tolerance: Tolerance, path: str) -> float:
    if not isinstance(tolerance, Mapping):
        return tolerance or 1.0
    return max((factor for glob, factor in tolerance.items() if covers(glob, path)), default=1.0)


@lru_cache(maxsize=256)
def _t(z: float, degrees: int) -> float:
    """The value of Student's t that is as rare as `z` is for a normal, to a few percent."""
    return math.sqrt(degrees * math.expm1(z * z * (degrees - 1.5) / (degrees - 1) ** 2))


def _of_layers(olds: list[Layer], news: list[Layer]) -> list[Shift]:
    both = [*olds, *news]
    is_pair = len(both) == 2
    # Another class of the user's may draw the layer's boundary elsewhere.
    is_alike = len({one.module for one in both}) == 1 or (is_pair and all(x.is_stock for x in both))
    if not (is_pair or is_alike):
        return []
    # The pieces of a fused layer share its input and divide its output.
    shifts = [
        *_of_activation("input_size", ("input", "input_mean", "input_zeros"), olds[:1], news[:1]),
        *_of_activation("output_size", ("output",), olds, news),
    ]
    for key in ("input_size", "output_size", "calls") if is_pair else ():
        shifts += _pooled_shift(news[0], news[0].name, key, [[(one, 1.0)] for one in both])
    for shift in shifts:
        shift.is_binding = is_alike or shift.key == "calls"
    return shifts


def _of_activation(
    size_key: str, keys: Sequence[str], olds: list[Layer], news: list[Layer]
) -> Iterator[Shift]:
    """Nothing, unless both sides cover as many values."""
    if not all(size_key in one.bands for one in (*olds, *news)):
        return
    sized = [[(one, _elements(one, size_key)) for one in side] for side in (olds, news)]
    before, after = (sum(size for _, size in side) for side in sized)
    spread = max(one.bands[size_key].spread for one in (*olds, *news))
    if abs(math.log(after / before)) <= 0.01 + 2 * spread:
        for key in keys:
            yield from _pooled_shift(news[0], news[0].name, key, sized)


def _elements(layer: Layer, key: str) -> float:
    return max(MEASURES[key].unscaled(layer.bands[key].mean), 1.0)


def _of_weights(
    olds: list[Weight], news: list[Weight], layer: Layer, rounding: dict[str, tuple[float, float]]
) -> list[Shift]:
    keys = news[0].bands if len(olds) == len(news) == 1 else _POOLED
    sized = [[(weight, max(weight.size, 1)) for weight in side] for side in (olds, news)]
    shifts = {
        key: shift for key in keys for shift in _pooled_shift(layer, news[0].name, key, sized)
    }
    meaningless = {
        key
        for key, (before, after) in rounding.items()
        if key in shifts and shifts[key].before.mean <= before and shifts[key].after.mean <= after
    }
    return [shift for key, shift in shifts.items() if _GRADIENT_BEHIND.get(key) not in meaningless]


def _pooled_shift(
    layer: Layer, subject: str, key: str, sides: Sequence[Sequence[tuple[Layer | Weight, float]]]
) -> Iterator[Shift]:
    """One shift, unless some part lacks the measure."""
    if not all(key in part.bands for side in sides for part, _ in side):
        return
    before, after = (pooled([(part.bands[key], size) for part, size in side]) for side in sides)
    # The pooled RMS of typical values falls short of the typical pooled RMS.
    is_pooled = len(sides[0]) + len(sides[1]) > 2
    slack = max(before.spread, after.spread) ** 2 if is_pooled else 0.0
    yield Shift(layer, subject, key, before, after, sum(size for _, size in sides[1]), slack)
