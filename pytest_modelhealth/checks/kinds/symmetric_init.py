"""Units, and whole layers, that are copies of each other and stay so."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pytest_modelhealth.checks.check import Evaluation, NumericCheck, Probe
from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.checks.relations import OF_SIGNAL, OF_TRAINING, OF_UNITS, Pair
from pytest_modelhealth.compare.adapter import (
    Adapter,
    UnitWeights,
)
from pytest_modelhealth.compare.traces import Array
from pytest_modelhealth.dump.facts import Fact
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import common_ancestor, parent_of

KIND = "symmetric-init"
SYMMETRIC = 0.5
DOUBTFUL_SHARE = 0.4  # the probe looks closer past this
UNPARTED = 0.9  # of the units that started as copies
SAME = 1e-3  # relative to a row's largest value; rounding differs from row to row


@dataclass(frozen=True, kw_only=True)
class DuplicateUnits(Fact):
    """Of a weight's units that get a gradient from a random push, how many still learn alike."""

    table = "symmetry"
    about = "whether units are copies"
    parameter: str
    copies: int
    active: int
    units: int


class RandomPush(Probe):
    kind, gives = KIND, DuplicateUnits
    # By parameter and axis: for each unit, the first one that it started equal to.
    _unsettled: dict[tuple[str, int], Array] | None = None

    def at_start(self, model: Adapter) -> Iterator[DuplicateUnits]:
        if self._unsettled is None:
            found = ((one, _first_copies(one)) for one in model.unit_weights())
            self._unsettled = {(w.name, w.axis): ids for w, ids in found if ids is not None}
        return self._push(model)

    def at_end(self, trained: Evaluation) -> Iterator[DuplicateUnits]:
        """Units behind a zero head get their first gradient only once that has moved."""
        return self._push(trained.model)

    def _push(self, model: Adapter) -> Iterator[DuplicateUnits]:
        if not (unsettled := self._unsettled):
            return
        alike = {
            key: _matching(one.columns(slice(None)), unsettled[key])
            for one in model.unit_weights()
            if (key := (one.name, one.axis)) in unsettled
        }
        alike = {key: units for key, units in alike.items() if units.mean() > DOUBTFUL_SHARE}
        gradients = model.pushed_gradients([name for name, _ in alike]) if alike else {}
        for (name, axis), units in alike.items():
            if name in gradients and gradients[name].any():
                rows = np.moveaxis(gradients[name], axis, 0).reshape(len(units), -1)
                firsts, active = unsettled.pop((name, axis)), rows.any(1)
                copies = int((units & _matching(rows, firsts)).sum())
                # Where some copies have parted, the rest follow, as with streams that mix.
                if copies > UNPARTED * (active & (np.bincount(firsts)[firsts] > 1)).sum():
                    yield DuplicateUnits(
                        parameter=name, copies=copies, active=int(active.sum()), units=len(units)
                    )


class SymmetricInit(NumericCheck):
    kind, order, needs, probe = KIND, 20, (DuplicateUnits,), RandomPush
    summary = "Units or layers start as copies and get equal gradients, so they stay copies."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        if not run.poor_batch:
            yield from _cloned_layers(run)
        for fact in run.facts(DuplicateUnits):
            if fact.copies > SYMMETRIC * fact.active:
                name, owner = fact.parameter, run.module_of(fact.parameter)
                yield run.finding(
                    KIND,
                    parent_of(name) if owner and owner.is_leaf and owner.name else name,
                    f"{fact.copies} of {fact.units} units are copies and get equal gradients",
                    "its weights and the next layer's start at a constant, or are broadcast.",
                    share=fact.copies / fact.active,
                    limit=SYMMETRIC,
                )

    def explains(self, pair: Pair) -> bool:
        if pair.effect_is(KIND):
            return pair.is_after and pair.is_linked
        if pair.effect_is(*OF_UNITS):  # copies are all on, or all off
            return pair.is_near
        return pair.effect_is("exploding", *OF_SIGNAL, *OF_TRAINING)


def _first_copies(weight: UnitWeights) -> Array | None:
    """None where too few units have a copy to matter. One column mostly settles that."""
    column = weight.columns(slice(1))[:, 0].tolist()
    most_distinct = (1 - DOUBTFUL_SHARE / 2) * len(column)
    if len(column) < 2 or len(set(column)) > most_distinct:
        return None
    first: dict[bytes, int] = {}
    rows = weight.columns(slice(None)) + 0.0  # which makes -0.0 equal to 0.0
    ids = [first.setdefault(row.tobytes(), index) for index, row in enumerate(rows)]
    return None if len(first) > most_distinct else np.array(ids)


def _matching(rows: Array, firsts: Array) -> Array:
    """The units whose non-zero rows equal that of a unit that started as their copy."""
    # Sorting by start, then by a weighted sum, makes equal rows neighbours.
    order = np.lexsort((np.abs(rows) @ np.linspace(1, 2, rows.shape[1]), firsts))
    rows, firsts = rows[order], firsts[order]
    sizes = np.abs(rows[1:]).max(1)
    same = (np.abs(rows[1:] - rows[:-1]).max(1) <= SAME * sizes) & (sizes > 0)
    same &= firsts[1:] == firsts[:-1]
    return np.isin(np.arange(len(order)), [order[1:][same], order[:-1][same]])


def _cloned_layers(run: Evidence) -> Iterator[Finding]:
    """Separate layers that start as copies and get the same gradients in every step."""
    by_start = defaultdict(list)
    for one in run.trainable:
        start = tuple(run.first(name, one.name, "weight") for name in ("norm", "mean"))
        # Constant gains on both sides of a product learn alike, and lose nothing by it.
        is_drawn = run.first("min", one.name, "weight") < run.first("max", one.name, "weight")
        if len(one.shape) > 1 and is_drawn and run.ever_nonzero(one.name, "grad"):
            by_start[(*one.shape, *start)].append(one.name)
    reported: set[str] = set()
    for first, *others in by_start.values():
        clones = [name for name in others if _learn_alike(run, first, name)]
        if clones and (layer := common_ancestor([first, *clones])) not in reported:
            reported.add(layer)
            yield run.finding(
                KIND,
                layer or parent_of(clones[0]),
                f"{first} and {clones[0]} start as copies and get equal gradients",
                "parallel layers were made with deepcopy, or under one seed, and not drawn again.",
                copies=len(clones) + 1,
            )


def _learn_alike(run: Evidence, first: str, second: str) -> bool:
    return all(
        math.isclose(one, other, rel_tol=1e-5)
        for name in ("norm", "abs_mean", "min", "max")
        for one, other in zip(
            run.series(name, first, "grad"), run.series(name, second, "grad"), strict=True
        )
    )
