"""A model as the gate sees it: its layers in running order, each with its bands."""

from __future__ import annotations

import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Literal, NamedTuple

from pytest_modelhealth.compare.values import Values

Phase = Literal["size", "calls", "init", "rate", "forward", "loss", "backward", "update", "later"]

_TINY = 1e-20
SEEDS = 16
_SAME_DRAW = 2e-4
# A gradient this far below the median one is rounding error, as that of a key's bias is.
_ROUNDING = {"fp32": 1e-4}
_ROUNDING_IN_HALF_PRECISION = 5e-3


@dataclass(frozen=True)
class Measure:
    title: str
    phase: Phase
    floor: float = 0.1  # a shift this small never counts, however steady the measure is
    luck: float = 0.0  # how far a second draw of the weights can move it, in a large tensor
    is_ratio: bool = True  # compared by ratio rather than by difference

    def scaled(self, value: float) -> float:
        """A logarithm that also takes zero and negative values."""
        return math.asinh(value / _TINY) if self.is_ratio else value

    def unscaled(self, value: float) -> float:
        return math.sinh(value) * _TINY if self.is_ratio else value


MEASURES = {
    # Of a layer, in the first step.
    "calls": Measure("calls", "calls", floor=0.01, is_ratio=False),
    "input_size": Measure("input size", "size", floor=0.01),
    "output_size": Measure("output size", "size", floor=0.01),
    "input": Measure("input rms", "forward", luck=0.45),
    "input_mean": Measure("input mean/rms", "forward", luck=0.3, is_ratio=False),
    "input_zeros": Measure("input zeros", "forward", floor=0.05, luck=0.2, is_ratio=False),
    "output": Measure("output rms", "forward", luck=0.5),
    # Of a parameter.
    "init": Measure("initial rms", "init"),
    "rate": Measure("learning rate", "rate"),
    "reached": Measure("has a gradient", "backward", floor=0.2, is_ratio=False),
    "grad": Measure("gradient rms", "backward", luck=1.1),
    # These show a change in the quiet part of a matrix, such as a fused projection's queries.
    "grad_balance": Measure("median unit's share of the gradient", "backward", floor=0.2, luck=0.7),
    "grad_evenness": Measure("gradient evenness", "backward", floor=0.03, luck=0.4),
    "update": Measure("update rms", "update", luck=1.1),
    "last_grad": Measure("last gradient rms", "later", luck=1.3),
    "last_update": Measure("last update rms", "later", luck=1.1),
    # Of the run.
    "loss": Measure("loss", "loss", floor=0.05, luck=0.5),
    "finite": Measure("share of finite runs", "loss", floor=0.2, is_ratio=False),
    "last_loss": Measure("last loss", "later", luck=0.7),
}


class Band(NamedTuple):
    """A measure over seeds, on the scale of `Measure.scaled`."""

    mean: float
    spread: float  # the standard deviation
    seeds: int  # those that measured it: a layer can sit a step out
    first: float | None  # under the profile's own seed

    @classmethod
    def of(cls, value: float) -> Band:
        return cls(value, 0.0, 1, value)

    @property
    def scatter(self) -> float:
        """The sum of squared distances from the mean."""
        return self.spread**2 * (self.seeds - 1)

    def including(self, value: float) -> Band:
        seeds = self.seeds + 1
        mean = self.mean + (value - self.mean) / seeds
        scatter = self.scatter + (value - self.mean) * (value - mean)
        return Band(mean, math.sqrt(max(scatter, 0.0) / self.seeds), seeds, self.first)


Bands = dict[str, Band]  # by the keys of MEASURES


def pooled(parts: list[tuple[Band, float]]) -> Band:
    """The band of the RMS of several tensors together, given each one's band and size.

    The parts are taken to move together, which can only overstate the spread.
    """
    if len(parts) == 1:
        return parts[0][0]
    total = sum(size for _, size in parts)

    def energies(values: list[float]) -> list[float]:
        return [math.sinh(x) ** 2 * size for x, (_, size) in zip(values, parts, strict=True)]

    def joint(values: list[float]) -> float:
        return math.asinh(math.sqrt(sum(energies(values)) / total))

    means = [band.mean for band, _ in parts]
    firsts = [band.first for band, _ in parts if band.first is not None]
    # A noisy part can lead under some seeds, although it is the smaller one under most.
    shares = energies([band.mean + min(band.spread, 2.0) for band, _ in parts])
    spread = sum(share * band.spread for share, (band, _) in zip(shares, parts, strict=True))
    return Band(
        joint(means),
        spread / (sum(shares) or 1.0),
        min(band.seeds for band, _ in parts),
        joint(firsts) if len(firsts) == len(parts) else None,
    )


@dataclass(eq=False)
class Weight:
    name: str  # the whole path
    shape: tuple[int, ...]
    trainable: bool
    bands: Bands = field(default_factory=dict)
    key: str = ""  # its name among the values: the least, if it is tied

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        return sum(length > 1 for length in self.shape) > 1


@dataclass(eq=False)
class Layer:
    """A module that owns parameters, or one parameter of a module that has further layers.

    A tied parameter belongs to the first layer that runs. The others name it in `shares`.
    """

    name: str
    module: str  # its class, or "" for a lone parameter, which has no input or output
    weights: list[Weight] = field(default_factory=list)
    shares: list[str] = field(default_factory=list)
    aliases: list[str] = field(default_factory=list)  # further paths of a shared module
    bands: Bands = field(default_factory=dict)

    @property
    def is_stock(self) -> bool:
        """The framework's own classes keep their meaning from one commit to the next."""
        return "." in self.module


@dataclass(frozen=True)
class Draw:
    """Identifies the random numbers that the profile's own seed gave."""

    checksum: float
    varies: bool = False  # other seeds gave other numbers

    def equals(self, other: Draw) -> bool:
        return abs(self.checksum - other.checksum) < _SAME_DRAW

    def including(self, other: Draw) -> Draw:
        return Draw(self.checksum, self.varies or not self.equals(other))


@dataclass(eq=False)
class Profile:
    framework: str  # "torch 2.6.0"
    device: str
    precision: str
    steps: int
    inputs: list[list[int | None]]  # shapes; None where a length depends on the seed
    seed: int | None  # its own, which the others count on from
    seeds: int
    weights: Draw
    batch: Draw
    layers: list[Layer]
    bands: Bands
    values: Values | None = None  # None for a baseline of version 1, and for an ungated run

    @property
    def has_values(self) -> bool:
        return bool(self.values and self.values.traces)

    def parameters(self) -> Iterator[Weight]:
        return (weight for layer in self.layers for weight in layer.weights)

    def outline(self) -> list[object]:
        """All that a baseline says of the layers, but for the numbers."""
        return [
            (
                one.name,
                one.module,
                one.shares,
                [(w.name, w.shape, w.trainable) for w in one.weights],
            )
            for one in self.layers
        ]

    def same_start(self, other: Profile) -> bool:
        """Whether the two own seeds gave the same weights and the same batch."""
        return self.weights.equals(other.weights) and self.batch.equals(other.batch)

    def rounding_level(self, key: str) -> float:
        """The level, on the scale of the bands, below which a gradient means nothing."""
        levels = [w.bands[key].mean for w in self.parameters() if key in w.bands]
        typical = MEASURES[key].unscaled(median([level for level in levels if level] or [0.0]))
        share = _ROUNDING.get(self.precision, _ROUNDING_IN_HALF_PRECISION)
        return MEASURES[key].scaled(typical * share)

    def include(self, run: Profile) -> None:
        """Widen the bands by one run of the same code under another seed."""
        self.seeds += 1
        self.weights = self.weights.including(run.weights)
        self.batch = self.batch.including(run.batch)
        for mine, theirs in zip(self.inputs, run.inputs, strict=False):
            mine[:] = [n if theirs[axis : axis + 1] == [n] else None for axis, n in enumerate(mine)]
        known = dict(self._all_bands())
        for owner, bands in run._all_bands():
            if owner in known:
                _widen(known[owner], bands)

    def ignores_seed(self) -> bool:
        return not any(band.spread for _, bands in self._all_bands() for band in bands.values())

    def own_run(self) -> Profile:
        """What the own seed alone gave."""
        run = replace(deepcopy(self), seeds=1)
        for _, bands in run._all_bands():
            firsts = {key: Band.of(x.first) for key, x in bands.items() if x.first is not None}
            bands.clear()
            bands.update(firsts)
        return run

    def _all_bands(self) -> Iterator[tuple[tuple[str, str], Bands]]:
        yield ("run", ""), self.bands
        yield from ((("layer", layer.name), layer.bands) for layer in self.layers)
        yield from ((("weight", weight.name), weight.bands) for weight in self.parameters())


def _widen(bands: Bands, run: Bands) -> None:
    for key, band in run.items():
        known = bands.get(key)
        bands[key] = known.including(band.mean) if known else Band(band.mean, 0.0, 1, None)
