"""Which ranks hold copies of a tensor, which hold shards of it, and which share a batch.

DTensor and FSDP say so in the header. For plain tensors it follows from the first step's numbers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pytest_modelhealth.dump.names import ACTIVATIONS, parent_of
from pytest_modelhealth.dump.records import Header, Record, Tensor
from pytest_modelhealth.dump.statistics import (
    ABS_SUM,
    COUNT,
    MAX,
    MIN,
    SQUARE_SUM,
    SUM,
    Rows,
    empty_rows,
    nonfinite_rows,
)

# Copies are equal bit for bit, but machines of different kinds round their statistics apart.
TOLERANCE = 1e-5

Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]


def relative_gap(first: Rows, other: Rows) -> NDArray[np.float64]:
    """For each pair of rows, the largest relative difference of their sums and extremes."""
    scale = np.maximum(np.abs(first), np.abs(other))
    scale[..., SUM] = scale[..., ABS_SUM]
    scale[..., [MIN, MAX]] = scale[..., [MIN, MAX]].max(axis=-1, keepdims=True)
    with np.errstate(all="ignore"):
        gaps = np.abs(first - other) / scale
    return np.asarray(np.nan_to_num(gaps[..., [MIN, MAX, SUM, ABS_SUM, SQUARE_SUM]]).max(axis=-1))


def are_alike(first: Rows, other: Rows) -> Mask:
    if np.array_equal(first, other):
        return np.ones(first.shape[:-1], bool)
    is_same_size = first[..., COUNT] == other[..., COUNT]
    is_same_kind = nonfinite_rows(first) == nonfinite_rows(other)
    return np.asarray(is_same_size & is_same_kind & (relative_gap(first, other) <= TOLERANCE))


def varies(rows: Rows) -> Mask:
    """Constant tensors are alike by chance, so only the others tell anything."""
    return rows[..., MIN] < rows[..., MAX]


class Shards:
    """Ranks go by their position in `records`, and tensors by their id in the merged header."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = records
        self.merged = Record(_union([record.header for record in records]))
        self.ids: list[Indices] = []  # for each rank, the merged id of each of its tensors
        for index, record in enumerate(records):
            is_same = index and record.header.tensors == records[index - 1].header.tensors
            own = self.ids[-1] if is_same else list(map(self._adopt, record.header.tensors))
            self.ids.append(np.asarray(own, np.int64))
        tensors = self.merged.header.tensors
        self.is_partial = np.array([*(bool(one.summed_over) for one in tensors), False])
        self.steps = sorted(set.intersection(*(set(one.store.steps()) for one in records)))
        self.batches = self._find_batches()  # for each rank, the first rank with its batch
        self.split_by_hand: list[str] = []
        # For each rank and tensor of a parameter, the first rank that holds the same values.
        self.firsts = self._find_firsts()

    def rows(self, index: int, step: int) -> Rows:
        """A rank's rows by merged id. One more stays empty, for the id -1."""
        rows = empty_rows(len(self.merged.header.tensors) + 1)
        rows[self.ids[index]] = self.records[index].step(step).rows
        return rows

    def ids_of(self, owners: Sequence[str], role: str) -> Indices:
        found = (self.merged.tensor_id(owner, role) for owner in owners)
        return np.array([-1 if one is None else one for one in found], np.int64)

    def place(self, index: int, groups: tuple[int, ...]) -> tuple[int, ...]:
        """A rank's position in each of these groups of its header."""
        header = self.records[index].header
        return tuple(header.groups[group].index(header.run.rank) for group in groups)

    def _adopt(self, tensor: Tensor) -> int:
        known = self.merged.tensor_id(tensor.owner, tensor.role, tensor.slot)
        if known is not None:
            return known
        self.merged.header.tensors.append(tensor)
        return len(self.merged.header.tensors) - 1

    def _find_batches(self) -> list[int]:
        """An equal loss may be chance, so the model's input or its output must be equal too."""
        firsts: dict[object, int] = {}
        batches = []
        for index, record in enumerate(self.records):
            signs = _signs_of_batch(record, self.steps[0]) if self.steps else []
            batches.append(min((firsts.get(sign, index) for sign in signs), default=index))
            firsts.update(dict.fromkeys(signs, batches[-1]))
        return batches

    def _find_firsts(self) -> Indices:
        header = self.merged.header
        labels = self._declared_labels()
        names = [name for name, one in header.parameters.items() if not one.replicated]
        by_hand = np.zeros((len(self.records), len(names) + 1), np.int64)
        peers: dict[bytes, list[int]] = defaultdict(list)
        for index, own in enumerate(labels[:, self.ids_of(names, "weight")]):
            peers[own.tobytes()].append(index)
        for indices in peers.values():
            if names and self.steps and len(indices) > 1:
                by_hand[indices, :-1] = self._labels_by_hand(names, indices)
        self.split_by_hand = [names[one] for one in np.flatnonzero(by_hand.any(axis=0))]
        positions = {name: position for position, name in enumerate(names)}
        firsts = np.zeros_like(labels)
        for tensor_id, tensor in enumerate(header.tensors):
            if tensor.role not in ACTIVATIONS:
                own = by_hand[:, positions.get(tensor.owner, -1)]
                both = labels[:, tensor_id] * len(self.records) + own
                _, first, inverse = np.unique(both, return_index=True, return_inverse=True)
                firsts[:, tensor_id] = first[inverse]
        return firsts

    def _declared_labels(self) -> Indices:
        """For each rank and tensor, a number for the part that it holds, or -1 for none."""
        labels = np.full((len(self.records), len(self.merged.header.tensors) + 1), -1)
        numbers: dict[tuple[int, ...], int] = {(): 0}
        for index, record in enumerate(self.records):
            header = record.header
            sharded = {name for name, one in header.parameters.items() if one.sharded}
            if not header.groups and not sharded:
                labels[index, self.ids[index]] = 0
                continue
            if header.groups:
                groups = [(*one.split_over, *one.summed_over) for one in header.tensors]
                known = {one: self.place(index, one) for one in set(groups)}
                places = [known[one] for one in groups]
            else:  # shards whose groups are not recorded are spread over all ranks
                places = [(index,) if one.owner in sharded else () for one in header.tensors]
            labels[index, self.ids[index]] = [numbers.setdefault(p, len(numbers)) for p in places]
        return labels

    def _labels_by_hand(self, names: list[str], indices: list[int]) -> Indices:
        """Weights that start apart and get different gradients were never copies.

        That holds only among ranks that work together. Others have merely forgotten to.
        """
        ids = np.stack([self.ids_of(names, "weight"), self.ids_of(names, "grad")])
        copies, gradients = Copies(_are_copies), Copies(are_alike)
        table, gradient_labels = np.zeros((2, len(indices), len(names)), np.int64)
        first = self.rows(indices[0], self.steps[0])[ids]
        for position, index in enumerate(indices):
            rows = self.rows(index, self.steps[0])[ids]
            if copies.kept and (
                np.array_equal(rows, first)
                or not any(self._work_together(index, rows, *one) for one in copies.kept.values())
            ):
                continue
            table[position] = copies.label(index, rows)
            gradient_labels[position] = gradients.label(index, rows[1])
        # A split bias starts as zeros on every rank, so it goes with its layer's matrix.
        split = {parent_of(names[one]): one for one in np.flatnonzero(table.any(axis=0))}
        for one in np.flatnonzero(~varies(first[0]) & np.any(gradient_labels, axis=0)):
            table[:, one] = table[:, split.get(parent_of(names[one]), one)]
        return np.asarray(table)

    def _work_together(self, index: int, rows: Rows, other: int, theirs: Rows) -> bool:
        """They share a batch or a gradient, or one is a pipeline's stage with no loss."""
        if self.batches[index] == self.batches[other] or _share_gradient(rows, theirs).any():
            return True
        chunks = (self.records[one].store.chunks(self.steps[0]) for one in (index, other))
        return any(all(chunk.loss is None for chunk in own) for own in chunks)


class Copies:
    """Numbers the distinct versions of each tensor from 0, as the ranks come one by one."""

    def __init__(self, alike: Callable[[Rows, Rows], Mask]) -> None:
        self.kept: dict[int, tuple[int, Rows]] = {}  # by label: a rank that had something new
        self._alike = alike

    def label(self, index: int, rows: Rows) -> Indices:
        new = len(self.kept)
        labels = np.full(rows.shape[-2], new)
        for label, (_, theirs) in reversed(self.kept.items()):
            labels[self._alike(theirs, rows)] = label
        if (labels == new).any():
            self.kept[new] = index, rows
        return labels


def _are_copies(first: Rows, other: Rows) -> Mask:
    """Each holds the rows of weights, then those of their gradients."""
    is_broken = nonfinite_rows(first[0]) | nonfinite_rows(other[0])
    return np.asarray(are_alike(first[0], other[0]) | _share_gradient(first, other) | is_broken)


def _share_gradient(first: Rows, other: Rows) -> Mask:
    return np.asarray(are_alike(first[1], other[1]) & (first[1, :, ABS_SUM] > 0))


def _signs_of_batch(record: Record, step_index: int) -> list[object]:
    """Ranks that have any of these in common work on one batch."""
    header = record.header
    ran = [node for node in header.nodes.values() if node.left is not None]
    if not ran:
        return []
    first, last = min(ran, key=lambda n: n.entered or 0), max(ran, key=lambda n: n.left or 0)
    step = record.step(step_index)
    signs: list[object] = []
    for end in (first.name, "input"), (last.name, "output"):
        ids = [i for i, one in enumerate(header.tensors) if (one.owner, one.role) == end]
        if varies(step.rows[ids]).any():
            signs.append((*step.losses.values(), step.rows[ids].tobytes()))
    # The loss of a sharded DTensor is one loss, though each rank sees only its own term.
    outputs = (header.tensors[one] for one in ids)
    return signs + [frozenset(header.groups[g]) for one in outputs for g in one.split_over]


def _union(headers: Sequence[Header]) -> Header:
    union = replace(headers[0], nodes={}, parameters={}, tensors=[], skipped={}, sources={})
    for header in headers:
        for section in ("nodes", "parameters", "skipped", "sources"):
            known, own = getattr(union, section), getattr(header, section)
            known.update({name: entry for name, entry in own.items() if name not in known})
    return union
