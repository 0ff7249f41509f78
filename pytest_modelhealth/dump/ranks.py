"""The ranks of a distributed run, merged into what one process on the whole batch would record."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pytest_modelhealth.dump.names import ACTIVATIONS
from pytest_modelhealth.dump.records import Chunk, ReadOnly, Record
from pytest_modelhealth.dump.shards import Copies, Mask, Shards, are_alike, varies
from pytest_modelhealth.dump.statistics import (
    COUNT,
    NAN,
    NEGINF,
    Rows,
    empty_rows,
    measure_array,
    nonfinite_rows,
    pool,
    statistic,
    unscale,
)

_CACHED_STEPS = 64


class _Dump(Protocol):
    @property
    def _whole(self) -> Record: ...


def whole(dump: _Dump) -> Record:
    """The one-process view of all ranks. Steps are merged when they are read."""
    return dump._whole


def merge(records: Sequence[Record]) -> Record:
    if len(records) == 1:
        return records[0]
    shards = Shards(records)
    return Record(shards.merged.header, _MergedStore(shards))


class _Total:
    """A running merge, which holds one rank's rows at a time."""

    def __init__(self, compared: Mask) -> None:
        self.rows = empty_rows(len(compared))
        self.all_alike = compared.copy()  # those of them that every rank so far has alike
        self.first: Rows | None = None

    def add(self, rows: Rows, is_new: Mask) -> None:
        """Shards are pooled. One copy stands for all, but never hides a NaN in another."""
        if self.first is None:
            self.first, self.rows = rows, rows.copy()
            return
        if len(alike := np.flatnonzero(self.all_alike)):
            self.all_alike[alike] = are_alike(self.first[alike], rows[alike])
        new, better = np.flatnonzero(is_new), self.rows[:, COUNT] == 0
        pairs = np.concatenate([self.rows.take(new, 0), rows.take(new, 0)])
        if rows[:, NAN : NEGINF + 1].any():
            better |= ~nonfinite_rows(self.rows) & nonfinite_rows(rows)
        self.rows[better] = rows[better]
        self.rows[new] = pool(pairs, np.arange(len(pairs)) % max(len(new), 1), len(new))


class _MergedStore(ReadOnly):
    def __init__(self, shards: Shards) -> None:
        self._shards, self._records, merged = shards, shards.records, shards.merged
        self._tensors = tensors = merged.header.tensors
        self._is_activation = np.array([one.role in ACTIVATIONS for one in tensors], bool)
        self._is_gradient = np.array([one.role == "output_grad" for one in tensors], bool)
        self._is_partial = shards.is_partial[:-1]
        self._is_scalar = self._is_activation & np.array([not one.shape for one in tensors], bool)
        pairs = [
            (output, index)
            for index, one in enumerate(tensors)
            if one.role == "output_grad"
            and (output := merged.tensor_id(one.owner, "output", one.slot)) is not None
        ]
        self._outputs, self._gradients = np.array(pairs, np.int64).reshape(-1, 2).T
        batch_size = [shape[:1] for shape in merged.header.run.input_shapes][:1]
        self._is_unbatched = self._is_activation & np.array(
            [batch_size not in ([], [list(one.shape[:1])]) for one in tensors], bool
        )
        self._batches: dict[int, list[int]] = defaultdict(list)
        for index, batch in enumerate(shards.batches):
            self._batches[batch].append(index)
        self._divisors: dict[int, float] = {}  # by step
        self._cached = lru_cache(_CACHED_STEPS)(self._merge_step)

    def steps(self) -> list[int]:
        return list(self._shards.steps)

    def chunks(self, step: int) -> list[Chunk]:
        return self._cached(step)

    def value(self, tensor: int, step: int) -> NDArray[Any] | None:
        """One copy of each shard, joined. An activation has one for each batch."""
        about, shards = self._tensors[tensor], self._distinct_values(tensor, step)
        if not shards or about.role not in ACTIVATIONS:
            return _joined(shards, about.shape) if shards else None
        # What `_finish` made of its statistics tells what to make of its values.
        count = sum(chunk.rows[chunk.ids == tensor, COUNT].sum() for chunk in self.chunks(step))
        if count == 1:
            return np.asarray(np.mean(shards))
        value = shards[0] if count == shards[0].size else _joined(shards, about.shape)
        return value / self._divisors[step] if self._is_gradient[tensor] else value

    def _distinct_values(self, tensor: int, step: int) -> list[NDArray[Any]]:
        """The kept values of each shard. The terms of a partial gradient are added up."""
        about, shards = self._tensors[tensor], self._shards
        found: dict[object, NDArray[Any]] = {}
        for index, record in enumerate(self._records):
            own = record.tensor_id(about.owner, about.role, about.slot)
            is_copy = about.role not in ACTIVATIONS and shards.firsts[index, tensor] != index
            if own is None or is_copy or (value := record.store.value(own, step)) is None:
                continue
            if about.role in ACTIVATIONS:
                found[shards.batches[index], value.tobytes()] = value
            elif about.summed_over:
                place = shards.place(index, record.header.tensors[own].split_over)
                found[place] = found.get(place, 0) + value
            else:
                found[index] = value
        return [value for value in found.values() if value.size]

    def _merge_step(self, step: int) -> list[Chunk]:
        count = len(self._tensors)
        totals: dict[int, _Total] = defaultdict(lambda: _Total(self._is_unbatched))
        unknown: dict[int, Mask] = defaultdict(self._is_partial.copy)
        losses: dict[int, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        rates: dict[int, tuple[float, ...]] = {}
        for batch, indices in self._batches.items():
            copies: dict[int, Copies] = defaultdict(lambda: Copies(are_alike))
            for index, chunk, rows in self._chunks_of(indices, step):
                is_new = self._is_activation | (self._shards.firsts[index, :count] == index)
                if len(indices) > 1:
                    seen = copies[chunk.optimizer]
                    activations = np.where(self._is_activation[:, None], rows, 0)
                    new_label, labels = len(seen.kept), seen.label(index, activations)
                    is_new &= ~self._is_activation | (labels == new_label)
                    unknown[chunk.optimizer] |= self._addends(labels > 0, varies(rows))
                totals[chunk.optimizer].add(rows, is_new)
                rates[chunk.optimizer] = rates.get(chunk.optimizer) or chunk.rates
                if chunk.loss is not None:
                    losses[chunk.optimizer][batch].append(chunk.loss)
        chunks = []
        for optimizer, total in totals.items():
            by_batch = [sum(own) / len(own) for own in losses[optimizer].values()]
            rows = self._finish(total, unknown[optimizer], step, len(by_batch))
            ids = np.flatnonzero(rows[:, COUNT])
            loss = sum(by_batch) / len(by_batch) if by_batch else None
            chunks.append(Chunk(step, optimizer, ids, rows[ids], loss, rates[optimizer]))
        return chunks

    def _chunks_of(self, indices: list[int], step: int) -> Iterator[tuple[int, Chunk, Rows]]:
        """Each rank's chunk of each optimizer, with its rows by merged id."""
        for index in indices:
            found: dict[int, tuple[int, Chunk, Rows]] = {}
            for chunk in self._records[index].store.chunks(step):  # one for each of its models
                empty = index, chunk, empty_rows(len(self._tensors))
                _, _, rows = found.setdefault(chunk.optimizer, empty)
                rows[self._shards.ids[index][chunk.ids]] = chunk.rows
            yield from found.values()

    def _addends(self, differs: Mask, is_varied: Mask) -> Mask:
        """The terms of a sum have one gradient, and the gradients of copies are terms of a sum."""
        found, is_copy = np.zeros_like(differs), ~differs & is_varied
        found[self._outputs] = differs[self._outputs] & is_copy[self._gradients]
        found[self._gradients] = differs[self._gradients] & is_copy[self._outputs]
        return found

    def _finish(self, total: _Total, unknown: Mask, step: int, batches: int) -> Rows:
        rows = total.rows
        # One process computes once what does not depend on the batch, such as a position table.
        once = total.all_alike & varies(rows) & ~self._is_gradient
        if total.first is not None and len(self._batches) > 1:
            rows[once] = total.first[once]
            unknown[self._gradients] |= once[self._outputs]
        # No statistic of a sum follows from those of its terms, except that NaN stays.
        summed = np.flatnonzero(self._is_partial & ~self._is_activation & (rows[:, COUNT] > 0))
        rows[unknown & ~nonfinite_rows(rows)] = empty_rows(1)
        for tensor in summed.tolist():  # the values of a partial gradient are always kept
            if (value := self.value(tensor, step)) is not None:
                rows[tensor] = measure_array(value)
        # Each batch's ranks differentiate the mean loss of that batch alone.
        present = min(len(self._records) / self._shards.merged.header.run.world_size, 1)
        divisor = self._divisors[step] = (batches or len(self._batches)) / present
        # Like the loss, any scalar is a mean over the batch.
        scalars = self._is_scalar & (rows[:, COUNT] == len(self._batches))
        for tensor in np.flatnonzero(scalars).tolist():
            rows[tensor] = measure_array(statistic("mean", rows[tensor]))
        return unscale(rows, np.where(self._is_gradient & ~scalars, divisor, 1.0))


def _joined(shards: list[NDArray[Any]], shape: tuple[int, ...]) -> NDArray[Any]:
    """Along the axis on which they fall short of the whole, else the first, else flat."""
    short = [
        axis for axis, (a, b) in enumerate(zip(shards[0].shape, shape, strict=False)) if a != b
    ]
    try:
        joined = np.concatenate(shards, axis=short[0] if short else 0)
    except ValueError:
        joined = np.concatenate(shards, axis=None)
    return joined.reshape(shape) if joined.size == math.prod(shape) else joined
