"""The ranks of a distributed run, merged into what one process on the whole batch would record."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pytest_modelhealth.dump.names import ACTIVATIONS
from pytest_modelhealth.dump.records import Chunk, Header, ReadOnly, Record, Tensor
from pytest_modelhealth.dump.statistics import (
    COUNT,
    empty_rows,
    nonfinite_rows,
    pool,
    unscale,
)

if TYPE_CHECKING:
    from pytest_modelhealth.dump.analyzer import DumpAnalyzer

_CACHED_STEPS = 64


def whole(dump: DumpAnalyzer) -> Record:
    """The one-process view of all ranks. Steps are merged when they are read."""
    return dump._whole


def merge(records: Sequence[Record]) -> Record:
    if len(records) == 1:
        return records[0]
    header, ids = _merge_headers(records)
    return Record(header, _MergedStore(records, header, ids))


def _merge_headers(records: Sequence[Record]) -> tuple[Header, list[NDArray[np.int64]]]:
    """The union of the headers, and for each rank the merged id of each of its tensors."""
    header = replace(records[0].header, nodes={}, parameters={}, tensors=[], skipped={}, sources={})
    merged = Record(header)
    ids: list[NDArray[np.int64]] = []
    for index, record in enumerate(records):
        for section in ("nodes", "parameters", "skipped", "sources"):
            union, own = getattr(header, section), getattr(record.header, section)
            union.update({name: entry for name, entry in own.items() if name not in union})
        if index and record.header.tensors == records[index - 1].header.tensors:
            ids.append(ids[-1])
        else:
            ids.append(np.array([_adopt(merged, one) for one in record.header.tensors], np.int64))
    return header, ids


def _adopt(merged: Record, tensor: Tensor) -> int:
    known = merged.tensor_id(tensor.owner, tensor.role, tensor.slot)
    if known is not None:
        return known
    merged.header.tensors.append(tensor)
    return len(merged.header.tensors) - 1


def _is_split(header: Header, tensor: Tensor) -> bool:
    """Whether each rank holds a piece of the tensor, rather than a copy."""
    if tensor.role in ACTIVATIONS:
        return True
    return tensor.owner in header.parameters and header.parameters[tensor.owner].sharded


class _Total:
    """The running merge of one optimizer's step, which holds one rank's rows at a time."""

    def __init__(self, split: NDArray[np.bool_]) -> None:
        self._split = split
        self.rows = empty_rows(len(split))
        self.seen = np.zeros(len(split), dtype=bool)
        self.losses: list[float] = []
        self.rates: tuple[float, ...] = ()

    def add(self, chunk: Chunk, ids: NDArray[np.int64]) -> None:
        so_far, split = self.rows[ids], self._split[ids]
        both = np.tile(np.arange(len(ids)), 2)
        pooled = pool(np.concatenate([so_far, chunk.rows]), both, len(ids))
        # One copy stands for all, but a NaN on a single rank must not be hidden.
        better = (so_far[:, COUNT] == 0) | (~nonfinite_rows(so_far) & nonfinite_rows(chunk.rows))
        copy = np.where(better[:, None], chunk.rows, so_far)
        self.rows[ids] = np.where(split[:, None], pooled, copy)
        self.seen[ids] = True
        self.rates = self.rates or chunk.rates
        if chunk.loss is not None:
            self.losses.append(chunk.loss)


class _MergedStore(ReadOnly):
    def __init__(
        self, records: Sequence[Record], header: Header, ids: Sequence[NDArray[np.int64]]
    ) -> None:
        self._records, self._tensors, self._ids = records, header.tensors, ids
        self._split = np.array([_is_split(header, one) for one in header.tensors], dtype=bool)
        # Each rank differentiates the mean loss of its own share of the batch.
        world_size = max(header.run.world_size, len(records))
        self._divisors = np.array(
            [world_size if one.role == "output_grad" else 1 for one in header.tensors], dtype=float
        )
        common = set(records[0].store.steps())
        for record in records[1:]:
            common.intersection_update(record.store.steps())
        self._steps = sorted(common)
        self._cached = lru_cache(_CACHED_STEPS)(self._merge_step)

    def steps(self) -> list[int]:
        return list(self._steps)

    def chunks(self, step: int) -> list[Chunk]:
        return self._cached(step)

    def value(self, tensor: int, step: int) -> NDArray[Any] | None:
        """The first rank's copy, or the pieces joined along the first axis."""
        about, pieces = self._tensors[tensor], []
        for record in self._records:
            own = record.tensor_id(about.owner, about.role, about.slot)
            piece = None if own is None else record.store.value(own, step)
            if piece is not None and not self._split[tensor]:
                return piece
            if piece is not None and piece.size:
                pieces.append(np.atleast_1d(piece))
        if not pieces:
            return None
        aligned = len({piece.shape[1:] for piece in pieces}) == 1
        joined = np.concatenate(pieces, axis=0 if aligned else None)
        return joined / self._divisors[tensor] if about.role == "output_grad" else joined

    def _merge_step(self, step: int) -> list[Chunk]:
        totals: dict[int, _Total] = {}
        for record, ids in zip(self._records, self._ids, strict=True):
            for chunk in record.store.chunks(step):
                if chunk.optimizer not in totals:
                    totals[chunk.optimizer] = _Total(self._split)
                totals[chunk.optimizer].add(chunk, ids[chunk.ids])
        return [
            Chunk(
                step,
                optimizer,
                np.flatnonzero(total.seen),
                unscale(total.rows, self._divisors)[total.seen],
                sum(total.losses) / len(total.losses) if total.losses else None,
                total.rates,
            )
            for optimizer, total in totals.items()
        ]
