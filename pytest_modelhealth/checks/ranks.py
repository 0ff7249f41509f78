"""Faults that show only when the ranks of a distributed run are compared."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pytest_modelhealth.checks import nonfinite
from pytest_modelhealth.checks.evidence import Evidence, skip
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import parent_of, rank_names
from pytest_modelhealth.dump.records import Record
from pytest_modelhealth.dump.statistics import (
    ABS_SUM,
    COUNT,
    SQUARE_SUM,
    SUM,
    Rows,
    empty_rows,
    nonfinite_rows,
)

KIND = "rank-divergence"
# Replicas are equal bit for bit, but machines of different kinds round their statistics apart.
TOLERANCE = 1e-5
_ROLES = ("weight", "grad", "update")
_WEIGHT, _GRADIENT, _UPDATE = range(3)
_NAMED_RANKS = 4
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
class _Gaps:
    """For each role and parameter at one step: the worst relative gap to the first rank."""

    step: int
    sizes: NDArray[np.float64]
    ranks: NDArray[np.int64]
    has_moved: bool

    def differ(self, role: int) -> list[int]:
        return list(map(int, np.flatnonzero(self.sizes[role] > TOLERANCE)))

    def at(self, role: int, index: int) -> tuple[int, int, float]:
        """The step, the rank and the gap."""
        return self.step, int(self.ranks[role, index]), float(self.sizes[role, index])


def divergence(evidence: Evidence, records: Sequence[Record]) -> Iterator[Finding]:
    if len(records) < 2:
        if evidence.run.world_size > 1 or evidence.run.checks == [KIND]:
            yield skip(KIND, "the dump holds only one rank")
        return
    names = _replicated(evidence)
    if not names:
        yield skip(KIND, "every parameter is sharded, so the ranks hold no copies to compare")
        return
    ids = [_ids(record, names) for record in records]
    # A loop may average by hand after backward(), so gradients that differ prove nothing until
    # the weights drift apart. `suspect` is where they began to differ, if no move has cleared them.
    suspect: _Gaps | None = None
    has_moved = False
    for step in evidence.indices:
        gaps = _compare(records, ids, step)
        role = _WEIGHT if gaps.differ(_WEIGHT) else _UPDATE
        if role == _UPDATE and (has_moved or suspect is None):
            suspect = gaps if gaps.differ(_GRADIENT) else None
        if drifting := gaps.differ(role):
            if suspect and (local := _unaveraged(suspect, drifting)):
                gaps, role, drifting = suspect, _GRADIENT, local
            yield _finding(
                evidence, records[0], [names[i] for i in drifting], role, gaps.at(role, drifting[0])
            )
            return
        has_moved = gaps.has_moved
    if suspect and not has_moved:
        yield skip(KIND, "the ranks' gradients differ, but no weight has moved yet to confirm it")


def _unaveraged(suspect: _Gaps, drifting: list[int]) -> list[int]:
    """Adam's first update is a sign, so the statistics of a few of them can agree by chance."""
    unequal = suspect.differ(_GRADIENT)
    return unequal if 2 * len(drifting) > len(unequal) else [i for i in unequal if i in drifting]


def _replicated(evidence: Evidence) -> list[str]:
    """The parameters of which each rank holds a copy, in the order in which their layers run."""

    def start(name: str) -> float:
        node = evidence.module_of(name)
        return np.inf if node is None or node.entered is None else node.entered

    parameters = evidence.header.parameters.values()
    return sorted((one.name for one in parameters if not one.sharded), key=start)


def _ids(record: Record, names: list[str]) -> NDArray[np.int64]:
    found = [[record.tensor_id(name, role) for name in names] for role in _ROLES]
    return np.array([[-1 if one is None else one for one in row] for row in found], dtype=np.int64)


def _compare(records: Sequence[Record], ids: list[NDArray[np.int64]], step: int) -> _Gaps:
    def rows_of(index: int) -> Rows:
        return np.concatenate([records[index].step(step).rows, empty_rows(1)])[ids[index]]

    first = rows_of(0)
    sizes, ranks = np.zeros(first.shape[:2]), np.zeros(first.shape[:2], dtype=np.int64)
    for index in range(1, len(records)):
        gaps = _relative_gap(first, rows_of(index))
        ranks[gaps > sizes], sizes = records[index].header.run.rank, np.maximum(sizes, gaps)
    return _Gaps(step, sizes, ranks, bool(first[_UPDATE, :, ABS_SUM].any()))


def _relative_gap(first: Rows, other: Rows) -> NDArray[np.float64]:
    """0 where a rank lacks the tensor, as a pipeline's stage does, or holds NaN in it."""
    scale = np.maximum(np.abs(first), np.abs(other))
    scale[..., SUM] = scale[..., ABS_SUM]
    with np.errstate(all="ignore"):
        gaps = np.abs(first - other) / scale
    gaps = np.nan_to_num(gaps[..., [SUM, ABS_SUM, SQUARE_SUM]]).max(axis=-1)
    is_held = (first[_WEIGHT, :, COUNT] > 0) & (other[_WEIGHT, :, COUNT] > 0)
    return np.where(is_held & ~nonfinite_rows(first) & ~nonfinite_rows(other), gaps, 0.0)


def _finding(
    evidence: Evidence, first: Record, names: list[str], role: int, worst: tuple[int, int, float]
) -> Finding:
    name, (step, rank, gap) = names[0], worst
    owner = evidence.nodes.get(parent_of(name))
    what, hint = _MESSAGES[role]
    more = f", as do those of {len(names) - 1} more parameters" if len(names) > 1 else ""
    return evidence.finding(
        KIND,
        owner.name if owner and owner.is_leaf and owner.name else name,
        f"{what} between rank {first.header.run.rank} and rank {rank}{more}",
        hint,
        step=step,
        rank=rank,
        relative_gap=gap,
        parameters=len(names),
    )


def nonfinite_by_rank(evidence: Evidence, records: Sequence[Record]) -> Iterator[Finding]:
    """Averaging spreads a NaN to every rank's gradients, so look for where it was born."""
    for merged in nonfinite.check(evidence):
        if len(records) < 2 or merged.step is None:
            yield merged
            continue
        sources = _sources(records, merged.step)
        own = next(nonfinite.check(Evidence(sources[0])), merged)
        numbers = [record.header.run.rank for record in sources]
        where = rank_names(numbers[:_NAMED_RANKS], len(numbers))
        facts = {**own.evidence, "rank": float(numbers[0]), "ranks": float(len(numbers))}
        yield replace(own, message=f"on {where}, {own.message}", evidence=facts)


def _sources(records: Sequence[Record], step: int) -> list[Record]:
    """The ranks that have the earliest sign of it: a loss, a traced origin, or any tensor."""

    def earliness(record: Record) -> tuple[bool, bool, int]:
        own = record.step(step)
        traced = any(one["step"] == step for one in record.header.probes.get("nonfinite", ()))
        in_loss = not np.isfinite(list(own.losses.values())).all()
        return in_loss, traced, 0 if in_loss or traced else int(nonfinite_rows(own.rows).sum())

    signs = list(map(earliness, records))
    earliest = max(signs)
    return [record for record, sign in zip(records, signs, strict=True) if sign == earliest]
