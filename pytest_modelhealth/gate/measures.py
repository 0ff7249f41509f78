"""What the gate measures, and the band that sums a measure up over seeds."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

Phase = Literal["size", "calls", "init", "rate", "forward", "loss", "backward", "update", "later"]

_TINY = 1e-20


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
