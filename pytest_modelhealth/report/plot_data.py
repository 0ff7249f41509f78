"""The few numbers that the plots need, small enough to travel from a worker."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import TypedDict, TypeVar

import numpy as np

from pytest_modelhealth.dump.names import is_under
from pytest_modelhealth.dump.records import Record, Step
from pytest_modelhealth.dump.statistics import COUNT, statistic
from pytest_modelhealth.gate.comparison import Comparison
from pytest_modelhealth.gate.profile import Layer
from pytest_modelhealth.gate.reading import profile_of
from pytest_modelhealth.gate.shifts import Shift

T = TypeVar("T")
_MOST_LAYERS, _MOST_STEPS = 500, 10
_VISIBLE = 0.05  # by value no band judges, so one is drawn only to show what moved
_WIDEST_LOSS_BAND = 2.0  # any wider, and it would flatten the curve


class Point(TypedDict):
    name: str
    value: float | None  # None where there is none
    band: list[float] | None  # the baseline's least, typical and greatest value


class LayerPoint(Point):
    by_step: list[float | None]
    guilty: bool


class PlotData(TypedDict):
    steps: list[int]
    layers: list[LayerPoint]  # gradient norms in running order
    layers_in_all: int
    seeds: int  # that the values against a band are the mean of
    loss: list[Point]


def plot_data(record: Record, comparison: Comparison | None, guilty: Collection[str]) -> PlotData:
    steps = _spaced(record.store.steps(), _MOST_STEPS)
    recorded = list(map(record.step, steps))
    norms = [
        np.where(step.rows[:, COUNT] > 0, statistic("norm", step.rows), -1).tolist()
        for step in recorded
    ]
    shifts: dict[tuple[str | None, str], list[Shift]] = defaultdict(list)
    is_exact = (
        comparison and comparison.old.has_values and comparison.old.same_start(comparison.new)
    )
    for shift in comparison.shifts if comparison else ():
        if is_exact and guilty:
            shift = replace(shift, limit=min(shift.limit, _VISIBLE))
        shifts[shift.layer.name if shift.layer else None, shift.key].append(shift)
    originals = {x: one.name for one in record.header.parameters.values() for x in one.aliases}

    def layer_point(layer: Layer) -> LayerPoint:
        names = (originals.get(weight.name, weight.name) for weight in layer.weights)
        ids = [i for name in names if (i := record.tensor_id(name, "grad")) is not None]
        by_step = [_norm(column[i] for i in ids if column[i] != -1) for column in norms]
        point = _against(layer.name, by_step[0], shifts[layer.name, "grad"])
        is_guilty = any(path and _is_within(path, layer.name) for path in guilty)
        return {**point, "by_step": by_step, "guilty": is_guilty}

    layers = [layer_point(layer) for layer in profile_of(record).layers if layer.weights]
    judged = {steps[-1]: shifts[None, "last_loss"], steps[0]: shifts[None, "loss"]}
    losses = [_loss(step, judged.get(step.index, [])) for step in recorded if step.losses]
    return PlotData(
        steps=steps,
        layers=_thinned(layers),
        layers_in_all=len(layers),
        seeds=comparison.new.seeds if comparison else 1,
        loss=losses,
    )


def is_outside(point: Point) -> bool:
    value, band = point["value"], point["band"]
    return value is not None and band is not None and not band[0] <= value <= band[2]


def _is_within(path: str, layer: str) -> bool:
    return is_under(layer, path) or path.rpartition(".")[0] == layer


def _against(name: str, value: float | None, shifts: list[Shift]) -> Point:
    """With a band, the value is the one that the gate judged: the mean over its seeds."""
    if not shifts or any(math.isinf(shift.limit) for shift in shifts):
        return {"name": name, "value": value and _short(value), "band": None}

    def joint(levels: Iterable[float]) -> float:
        values = [s.measure.unscaled(min(x, 300)) for s, x in zip(shifts, levels, strict=True)]
        sized = zip(shifts, values, strict=True)
        return _norm(max(rms, 0) * math.sqrt(shift.size) for shift, rms in sized) or 0.0

    band = [joint(s.before.mean + side * s.limit for s in shifts) for side in (-1, 0, 1)]
    return {"name": name, "value": joint(s.after.mean for s in shifts), "band": band}


def _loss(step: Step, shifts: list[Shift]) -> Point:
    """The curve is that of one run, so its band also takes in the spread of single runs."""
    band = None
    for shift in (one for one in shifts if one.limit < _WIDEST_LOSS_BAND):
        reach = math.hypot(shift.limit, 4 * shift.before.spread)
        levels = (shift.before.mean + side * reach for side in (-1, 0, 1))
        band = [_short(shift.measure.unscaled(level)) for level in levels]
    return {"name": f"step {step.index}", "value": _short(sum(step.losses.values())), "band": band}


def _norm(parts: Iterable[float]) -> float | None:
    values = list(parts)
    return _short(math.hypot(*values)) if values else None


def _short(value: float) -> float:
    return float(f"{value:.3g}")


def _spaced(things: Sequence[T], most: int) -> list[T]:
    if len(things) <= most:
        return list(things)
    return [things[round(i * (len(things) - 1) / (most - 1))] for i in range(most)]


def _thinned(layers: list[LayerPoint]) -> list[LayerPoint]:
    """Of each run of neighbours, the one that most deserves a look."""

    def interest(layer: LayerPoint) -> tuple[bool, bool, bool]:
        is_broken = any(x is not None and not math.isfinite(x) for x in layer["by_step"])
        return layer["guilty"], is_broken, is_outside(layer)

    count = min(len(layers), _MOST_LAYERS)
    edges = [index * len(layers) // max(count, 1) for index in range(count + 1)]
    return [max(layers[edges[i] : edges[i + 1]], key=interest) for i in range(count)]
