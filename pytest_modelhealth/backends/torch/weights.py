"""Measures each parameter's value, gradient and update, with one reused snapshot."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from pytest_modelhealth.backends.torch.layout import Layout, Weight
from pytest_modelhealth.backends.torch.ledger import Ledger, to_array
from pytest_modelhealth.backends.torch.meter import local
from pytest_modelhealth.dump.statistics import Rows


class Weights:
    """Rows wait here until the update, since only then is it known which of them count."""

    def __init__(self, layout: Layout, ledger: Ledger) -> None:
        self._layout = layout
        self._ledger = ledger
        self._snapshots: dict[Weight, torch.Tensor] = {}
        self._gradients: dict[Weight, tuple[int | Rows, NDArray[Any] | None]] = {}
        self._before: dict[Weight, tuple[int, NDArray[Any] | None]] = {}
        self._last_updated: list[Weight] = []

    @property
    def has_gradients(self) -> bool:
        return bool(self._gradients)

    def note_gradients(self) -> None:
        """Call after a backward pass, before any clipping. The last call of a step counts."""
        add = self._ledger.meter.add
        self._gradients = {
            weight: (add(gradient), to_array(gradient) if weight.keep else None)
            for weight in self._layout.weights.values()
            if (gradient := weight.tensor.grad) is not None
        }

    def before_update(self, weights: Iterable[Weight]) -> None:
        """Measure and copy those not yet taken in this step."""
        meter = self._ledger.meter
        for weight in weights:
            tensor = weight.tensor
            if weight in self._before or nn.parameter.is_lazy(tensor):
                continue
            if tensor.requires_grad:
                row = meter.add_copy(tensor, self._snapshot(weight))
            else:
                row = meter.add(tensor)
                self._snapshots.pop(weight, None)
            self._before[weight] = row, to_array(tensor) if weight.keep else None

    def after_update(self) -> None:
        meter = self._ledger.meter
        self._last_updated = []
        for weight, before in self._before.items():
            self._enter(weight, "weight", *before)
            if weight in self._gradients:
                self._enter(weight, "grad", *self._gradients[weight])
            if (snapshot := self._snapshots.get(weight)) is not None:
                change = to_array(weight.tensor) - to_array(snapshot) if weight.keep else None
                self._enter(weight, "update", meter.add_difference(weight.tensor, snapshot), change)
                self._last_updated.append(weight)

    def forget_step(self, table: Rows | None = None) -> None:
        """Given what the meter read, the gradients of other optimizers' weights are kept."""
        self._gradients = {
            weight: (table[row] if isinstance(row, int) else row, value)
            for weight, (row, value) in self._gradients.items()
            if table is not None and weight not in self._before and _is_measured(row)
        }
        self._before = {}

    def release(self) -> None:
        self._snapshots.clear()

    @contextmanager
    def as_before_update(self) -> Iterator[None]:
        """Lend the model the weights that it had in the step just finished."""
        current = [(weight.tensor, weight.tensor.data) for weight in self._last_updated]
        try:
            for weight in self._last_updated:
                weight.tensor.data = self._snapshots[weight]
            yield
        finally:
            for tensor, data in current:
                tensor.data = data

    def _snapshot(self, weight: Weight) -> torch.Tensor:
        tensor, old = local(weight.tensor), self._snapshots.get(weight)
        if old is None or (old.shape, old.dtype) != (tensor.shape, tensor.dtype):
            old = self._snapshots[weight] = torch.empty_like(tensor)
        return old

    def _enter(
        self, weight: Weight, role: str, row: int | Rows, value: NDArray[Any] | None
    ) -> None:
        tensor_id = weight.tensor_ids.get((role, 0))
        if tensor_id is None:
            tensor_id = self._ledger.register(weight.info.name, role, 0, weight.tensor)
            weight.tensor_ids[role, 0] = tensor_id
        if isinstance(row, int):
            self._ledger.enter(tensor_id, row, value)
        else:
            self._ledger.enter_earlier(tensor_id, row, value)


def _is_measured(row: int | Rows) -> bool:
    return not isinstance(row, int) or row >= 0
