"""Faults that show only when the ranks of a distributed run are compared."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from pytest_modelhealth.checks.check import Check
from pytest_modelhealth.checks.evidence import Evidence, skip
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import covers, parent_of
from pytest_modelhealth.dump.records import Record
from pytest_modelhealth.dump.shards import TOLERANCE, Indices, Shards, relative_gap
from pytest_modelhealth.dump.statistics import ABS_SUM, COUNT, nonfinite_rows

KIND = "rank-divergence"
_ROLES = ("weight", "grad", "update")
_WEIGHT, _GRADIENT, _UPDATE = range(3)
_MESSAGES = {
    _WEIGHT: (
        "its weights differ",
        "each rank draws or changes it for itself: it is ignored by DDP, was added or reset after "
        "wrapping, or is written to outside the optimizer.",
    ),
    _GRADIENT: (
        "its gradients differ",
        "they are not averaged: the loop calls the module inside the DDP wrapper, steps under "
        "no_sync(), or this parameter was added or unfrozen after wrapping.",
    ),
    _UPDATE: (
        "equal gradients give updates that differ",
        "the ranks use different learning rates, clipping or optimizer states.",
    ),
}


@dataclass(frozen=True)
class _Gap:
    """Where the copies of a parameter first differ."""

    parameter: str
    role: int
    step: int
    ranks: tuple[int, int]
    size: float


class RankDivergence(Check):
    kind, order = KIND, 50
    summary = "The ranks of a distributed run hold different copies of a parameter."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        return _divergence(run, run.ranks)


def _divergence(run: Evidence, records: Sequence[Record]) -> Iterator[Finding]:
    if len(records) < 2:
        if run.info.world_size > 1 or run.info.checks == [KIND]:
            yield skip(KIND, "the dump holds only one rank")
        return
    shards = Shards(records)
    if by_hand := shards.split_by_hand:
        more = f" and {len(by_hand) - 1} more parameters" if len(by_hand) > 1 else ""
        message = (
            f"the ranks start with different values of {by_hand[0]}{more} and train them apart, "
            "so these are taken for shards and are not compared"
        )
        yield run.note(KIND, _layer(run, by_hand[0]), message)
    names = _copied(run, shards)
    if not names:
        yield skip(KIND, "every parameter is sharded, so the ranks hold no copies to compare")
        return
    gaps, is_in_doubt = _first_gaps(shards, names)
    # One cause reaches many layers, so they make one finding, but none shares another's waiver.
    waivers = [one["layers"] for one in run.info.allow if one["kind"] == KIND]
    groups: dict[tuple[bool, ...], list[_Gap]] = defaultdict(list)
    for gap in gaps:
        layer = _layer(run, gap.parameter)
        groups[tuple(covers(one, layer) for one in waivers)].append(gap)
    yield from (_finding(run, group) for group in groups.values())
    if is_in_doubt and not gaps:
        yield skip(KIND, "the ranks' gradients differ, but no weight has moved yet to confirm it")


def _copied(run: Evidence, shards: Shards) -> list[str]:
    """The parameters of which ranks hold copies, in the order in which their layers run."""

    def start(name: str) -> float:
        node = run.module_of(name)
        return np.inf if node is None or node.entered is None else node.entered

    names = sorted(run.header.parameters, key=start)
    firsts = shards.firsts[:, shards.ids_of(names, "weight")]
    has_copy = (firsts != np.arange(len(firsts))[:, None]).any(axis=0)
    return [name for name, is_copied in zip(names, has_copy, strict=True) if is_copied]


def _first_gaps(shards: Shards, names: list[str]) -> tuple[list[_Gap], bool]:
    """Earliest first, and whether gradients differ in a run that has not moved any weight.

    An optimizer may average as it steps, so gradients prove nothing until the weights drift apart.
    """
    ids = np.stack([shards.ids_of(names, role) for role in _ROLES])
    found: dict[int, _Gap] = {}
    suspects: dict[int, _Gap] = {}  # where gradients began to differ
    has_moved = False
    for step in shards.steps:
        sizes, ranks, moved = _compare(shards, ids, step)
        has_moved |= moved
        differ = sizes > TOLERANCE
        suspects = {index: gap for index, gap in suspects.items() if differ[:, index].any()}
        for index in np.flatnonzero(differ.any(axis=0)).tolist():
            weight, gradient, update = (
                _Gap(names[index], role, step, tuple(ranks[role, index]), sizes[role, index])
                for role in range(len(_ROLES))
            )
            if differ[_WEIGHT, index]:
                found.setdefault(index, suspects.get(index, weight))
            if differ[_GRADIENT, index]:
                suspects.setdefault(index, gradient)
            if differ[_UPDATE, index]:
                found.setdefault(index, suspects.get(index, update))
    order = sorted(found, key=lambda index: (found[index].step, found[index].role, index))
    return [found[index] for index in order], bool(suspects) and not has_moved


def _compare(shards: Shards, ids: Indices, step: int) -> tuple[NDArray[np.float64], Indices, bool]:
    """For each role and parameter, the worst gap between copies and the two ranks that show it."""
    rows_of = lru_cache(64)(lambda index: shards.rows(index, step)[ids])
    numbers = [record.header.run.rank for record in shards.records]
    sizes, ranks, has_moved = np.zeros(ids.shape), np.zeros((*ids.shape, 2), np.int64), False
    for index, firsts in enumerate(shards.firsts):
        own, firsts = rows_of(index), firsts[ids]
        has_moved |= bool(own[_UPDATE, :, ABS_SUM].any())
        # A gradient that one rank lacks is compared too, but the terms of a partial one are not.
        firsts[_GRADIENT] = np.where(shards.is_partial[ids[_GRADIENT]], index, firsts[_WEIGHT])
        firsts[_UPDATE] = firsts[_WEIGHT]
        for first in sorted(set(firsts.ravel().tolist()) - {index}):
            theirs = rows_of(first)
            is_held = (own[_WEIGHT, :, COUNT] > 0) & (theirs[_WEIGHT, :, COUNT] > 0)
            is_copy = (firsts == first) & is_held & ~nonfinite_rows(own) & ~nonfinite_rows(theirs)
            gaps = np.where(is_copy, relative_gap(theirs, own), 0.0)
            ranks[gaps > sizes], sizes = (numbers[first], numbers[index]), np.maximum(sizes, gaps)
    return sizes, ranks, has_moved


def _layer(run: Evidence, parameter: str) -> str:
    owner = run.nodes.get(parent_of(parameter))
    return owner.name if owner and owner.is_leaf and owner.name else parameter


def _finding(run: Evidence, gaps: list[_Gap]) -> Finding:
    gap, count = gaps[0], sum(one.role == gaps[0].role for one in gaps)
    what, hint = _MESSAGES[gap.role]
    more = f", as do those of {count - 1} more parameters" if count > 1 else ""
    return run.finding(
        KIND,
        _layer(run, gap.parameter),
        f"{what} between rank {gap.ranks[0]} and rank {gap.ranks[1]}{more}",
        hint,
        step=gap.step,
        rank=gap.ranks[1],
        relative_gap=gap.size,
        parameters=count,
    )
