"""Measures each parameter's value, gradient and update, with one reused snapshot."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter, is_
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from pytest_modelhealth.backends.torch.layout import Layout, Weight
from pytest_modelhealth.backends.torch.ledger import Ledger, to_array
from pytest_modelhealth.backends.torch.meter import Pairs, local
from pytest_modelhealth.dump.statistics import Rows

Value = NDArray[Any] | None


@dataclass
class _Snapshot:
    """The weights that one optimizer trains, and their values before its latest update."""

    weights: list[Weight]
    pairs: Pairs

    def fits(self, tensors: list[torch.Tensor]) -> bool:
        if not all(map(is_, tensors, self.pairs.tensors)):
            return False
        shards = tensors if self.pairs.is_plain else map(local, tensors)
        return list(map(_form, shards)) == list(map(_form, self.pairs.copies))


_form = attrgetter("shape", "dtype", "device")


class Weights:
    """Rows wait here until the update, since only then is it known which of them count."""

    def __init__(self, layout: Layout, ledger: Ledger) -> None:
        self._layout = layout
        self._ledger = ledger
        self._snapshots: list[_Snapshot] = []
        self._taken: list[_Snapshot] = []  # in this step
        self._last_updated: list[_Snapshot] = []
        self._gradients: dict[Weight, int | Rows] = {}
        self._kept_gradients: dict[Weight, Value] = {}
        self._before: dict[Weight, int] = {}
        self._kept_before: dict[Weight, Value] = {}

    @property
    def has_gradients(self) -> bool:
        return bool(self._gradients)

    def note_gradients(self) -> None:
        """Call after a backward pass, before any clipping. The last call of a step counts."""
        add, weights = self._ledger.meter.add, self._layout.weights.values()
        gradients = [(w, gradient) for w in weights if (gradient := w.tensor.grad) is not None]
        self._gradients = {weight: add(gradient) for weight, gradient in gradients}
        self._kept_gradients = {w: to_array(gradient) for w, gradient in gradients if w.keep}

    def before_update(self, weights: Iterable[Weight]) -> None:
        """Measure and copy those not yet taken in this step."""
        meter, lazy = self._ledger.meter, nn.parameter.UninitializedParameter
        new = [w for w in weights if w not in self._before and not issubclass(type(w.tensor), lazy)]
        trainable = [weight for weight in new if weight.tensor.requires_grad]
        if trainable:
            self._taken.append(self._snapshot_of(trainable))
            self._before.update(
                zip(trainable, meter.add_copies(self._taken[-1].pairs), strict=True)
            )
        self._before.update({w: meter.add(w.tensor) for w in new if w not in self._before})
        self._kept_before.update({w: to_array(w.tensor) for w in new if w.keep})

    def after_update(self) -> None:
        self._enter("weight", self._before, self._kept_before)
        gradients = {w: row for w, row in self._gradients.items() if w in self._before}
        self._enter("grad", gradients, self._kept_gradients)
        for snapshot in self._taken:
            rows = self._ledger.meter.add_differences(snapshot.pairs)
            kept = {
                weight: to_array(weight.tensor) - to_array(before)
                for weight, before in zip(snapshot.weights, snapshot.pairs.copies, strict=True)
                if weight.keep
            }
            self._enter("update", dict(zip(snapshot.weights, rows, strict=True)), kept)
        self._last_updated = self._taken

    def forget_step(self, table: Rows | None = None) -> None:
        """Given what the meter read, the gradients of other optimizers' weights are kept."""
        self._gradients = {
            weight: table[row] if isinstance(row, int) else row
            for weight, row in self._gradients.items()
            if table is not None and weight not in self._before and _is_measured(row)
        }
        self._before, self._kept_before, self._taken = {}, {}, []

    def release(self) -> None:
        self._snapshots, self._last_updated = [], []

    @contextmanager
    def as_before_update(self) -> Iterator[None]:
        """Lend the model the weights that it had in the step just finished."""
        swaps = [
            (tensor, tensor.data, before)
            for snapshot in self._last_updated
            for tensor, before in zip(snapshot.pairs.tensors, snapshot.pairs.copies, strict=True)
        ]
        try:
            for tensor, _, before in swaps:
                tensor.data = before
            yield
        finally:
            for tensor, data, _ in swaps:
                tensor.data = data

    def _snapshot_of(self, weights: list[Weight]) -> _Snapshot:
        tensors: list[torch.Tensor] = [weight.tensor for weight in weights]
        for snapshot in self._snapshots:
            if snapshot.weights == weights and snapshot.fits(tensors):
                return snapshot
        # One copy of each weight at most: a snapshot of another set of them gives way.
        wanted = set(weights)
        self._snapshots = [old for old in self._snapshots if wanted.isdisjoint(old.weights)]
        self._last_updated = []
        self._snapshots.append(_Snapshot(weights, Pairs(tensors)))
        return self._snapshots[-1]

    def _enter(
        self, role: str, rows: Mapping[Weight, int | Rows], kept: Mapping[Weight, Value]
    ) -> None:
        ledger, key = self._ledger, (role, 0)
        for weight, row in rows.items():
            tensor_id = weight.tensor_ids.get(key)
            if tensor_id is None:
                tensor_id = ledger.register(weight.info.name, role, 0, weight.tensor)
                weight.tensor_ids[key] = tensor_id
            if isinstance(row, int):
                ledger.enter(tensor_id, row, kept.get(weight) if kept else None)
            else:
                ledger.enter_earlier(tensor_id, row, kept.get(weight))


def _is_measured(row: int | Rows) -> bool:
    return not isinstance(row, int) or row >= 0
