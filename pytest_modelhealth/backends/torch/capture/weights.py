"""Measures each parameter's value, gradient and update, with one reused snapshot."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter, is_
from typing import Any

import torch
from numpy.typing import NDArray
from torch.nn.parameter import is_lazy

from pytest_modelhealth.backends.tensors.ledger import Ledger
from pytest_modelhealth.backends.tensors.meter import NOTHING
from pytest_modelhealth.backends.tensors.unpacking import local, to_array
from pytest_modelhealth.backends.torch.layout import Layout, Weight
from pytest_modelhealth.dump.statistics import Rows

_form = attrgetter("shape", "dtype", "device")


class _Snapshot:
    """The weights that one optimizer trains, and their values before its latest update."""

    def __init__(self, weights: list[Weight]) -> None:
        self.weights = weights
        self.tensors = [weight.tensor for weight in weights]
        self.copies = list(map(torch.empty_like, map(local, self.tensors)))
        self._forms = list(map(_form, self.tensors))

    def fits(self, weights: list[Weight]) -> bool:
        tensors = [weight.tensor for weight in weights]
        is_same = weights == self.weights and all(map(is_, tensors, self.tensors))
        return is_same and list(map(_form, tensors)) == self._forms


class Weights:
    """Rows wait here until the update, since only then is it known which of them count."""

    def __init__(self, layout: Layout, ledger: Ledger) -> None:
        self._layout, self._ledger, self._meter = layout, ledger, ledger.meter
        self._snapshots: list[_Snapshot] = []
        self._taken: list[_Snapshot] = []  # in this step
        self._last_updated: list[_Snapshot] = []
        self._gradients: dict[Weight, int] = {}
        self._before: dict[Weight, int] = {}
        self._kept_gradients: dict[Weight, NDArray[Any]] = {}
        self._kept_before: dict[Weight, NDArray[Any]] = {}

    @property
    def has_gradients(self) -> bool:
        return bool(self._gradients)

    def note_gradients(self) -> None:
        """Call after a backward pass, before any clipping. The last call of a step counts."""
        add, weights = self._meter.add, self._layout.weights.values()
        gradients = {w: gradient for w in weights if (gradient := w.tensor.grad) is not None}
        self._gradients = dict(zip(gradients, map(add, gradients.values()), strict=True))
        self._kept_gradients = {w: to_array(gradients[w]) for w in gradients if w.keep}

    def before_update(self, weights: Iterable[Weight], *, is_scaled: bool = False) -> None:
        """Measure and copy those not yet taken in this step."""
        before = self._before
        new = [w for w in weights if w not in before and (w.info.shape or not is_lazy(w.tensor))]
        if trainable := [weight for weight in new if weight.tensor.requires_grad]:
            self._taken.append(snapshot := self._snapshot_of(trainable))
            rows = map(self._meter.add_copy, snapshot.tensors, snapshot.copies)
            before.update(zip(trainable, rows, strict=True))
        before.update({w: self._meter.add(w.tensor) for w in new if w not in before})
        self._kept_before.update({w: to_array(w.tensor) for w in new if w.keep})

    def after_update(self) -> None:
        enter = self._ledger.enter_weights
        enter("weight", self._before, self._kept_before)
        gradients = {w: row for w, row in self._gradients.items() if w in self._before}
        enter("grad", gradients, self._kept_gradients)
        for snapshot in self._taken:
            rows = map(self._meter.add_difference, snapshot.tensors, snapshot.copies)
            pairs = zip(snapshot.weights, snapshot.copies, strict=True)
            kept = {w: to_array(w.tensor) - to_array(before) for w, before in pairs if w.keep}
            enter("update", dict(zip(snapshot.weights, rows, strict=True)), kept)
        self._last_updated = self._taken

    def forget_step(self, table: Rows | None = None) -> None:
        """Given what the meter read, the gradients of other optimizers' weights are kept."""
        self._gradients = {
            weight: self._meter.add_row(table[row])
            for weight, row in self._gradients.items()
            if table is not None and weight not in self._before and row != NOTHING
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
            for tensor, before in zip(snapshot.tensors, snapshot.copies, strict=True)
        ]
        try:
            for tensor, _, before in swaps:
                tensor.data = before
            yield
        finally:
            for tensor, data, _ in swaps:
                tensor.data = data

    def _snapshot_of(self, weights: list[Weight]) -> _Snapshot:
        for snapshot in self._snapshots:
            if snapshot.fits(weights):
                return snapshot
        # One copy of each weight at most: a snapshot of another set of them gives way.
        wanted = set(weights)
        self._snapshots = [old for old in self._snapshots if wanted.isdisjoint(old.weights)]
        self._last_updated = []
        self._snapshots.append(_Snapshot(weights))
        return self._snapshots[-1]
