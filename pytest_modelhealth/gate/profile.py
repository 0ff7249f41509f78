"""A model as the gate sees it: its layers in running order, each with its bands."""

from __future__ import annotations

import math
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from statistics import median

from pytest_modelhealth.gate.measures import MEASURES, Band, Bands

SEEDS = 16
_SAME_DRAW = 2e-4
# A gradient this far below the median one is rounding error, as that of a key's bias is.
_ROUNDING = {"fp32": 1e-4}
_ROUNDING_IN_HALF_PRECISION = 5e-3


@dataclass(eq=False)
class Weight:
    name: str  # the whole path
    shape: tuple[int, ...]
    trainable: bool
    bands: Bands = field(default_factory=dict)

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
