"""How a fused projection's gradient is shared among its units, for the gate.

Queries and keys are two thirds of such a matrix, yet hold so little of its gradient that a
changed attention scale moves none of the whole tensor's statistics.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

import torch
from numpy.typing import NDArray
from torch.nn.parameter import is_lazy
from torch.nn.utils import clip_grad

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.tensors.meter import NOTHING
from pytest_modelhealth.adapters.tensors.sharding import WHOLE, addend
from pytest_modelhealth.adapters.tensors.step_buffer import StepBuffer
from pytest_modelhealth.adapters.tensors.unpacking import form_of, local, to_array
from pytest_modelhealth.adapters.torch.layout import Layout, Weight
from pytest_modelhealth.dump.statistics import Rows

_GRADIENT = ("grad", 0)


class _Clipping:
    """Tells its listeners of gradients that are about to be clipped.

    The helper that all of torch's clipping starts with is patched, as a program may hold the
    public functions under its own names.
    """

    def __init__(self) -> None:
        self._listeners: set[Callable[[list[torch.Tensor]], None]] = set()
        self._original = getattr(clip_grad, private.STARTS_CLIPPING)

    def listen(self, listener: Callable[[list[torch.Tensor]], None], *, wanted: bool) -> None:
        if wanted != (listener in self._listeners):
            self._listeners ^= {listener}
            setattr(
                clip_grad,
                private.STARTS_CLIPPING,
                self._tell if self._listeners else self._original,
            )

    def _tell(self, lists: list[list[torch.Tensor]], *args: Any, **kwargs: Any) -> Any:
        for listener in list(self._listeners):
            listener(lists[0])
        return self._original(lists, *args, **kwargs)


_clipping = _Clipping()


def _values(weight: Weight) -> torch.Tensor:
    return weight.shard.of(weight.tensor)


class _Snapshot:
    """The weights that one optimizer trains, and their values before its latest update."""

    def __init__(self, weights: list[Weight]) -> None:
        self.weights = weights
        self.tensors = [weight.tensor for weight in weights]
        self._forms = list(map(form_of, self.tensors))
        self._is_flat = any(weight.shard.window for weight in weights)
        self.copies = list(map(torch.empty_like, map(local, self.values())))

    def values(self) -> Iterable[torch.Tensor]:
        return map(_values, self.weights) if self._is_flat else self.tensors

    def fits(self, weights: list[Weight]) -> bool:
        tensors = [weight.tensor for weight in weights]
        is_same = weights == self.weights and all(map(is_, tensors, self.tensors))
        return is_same and list(map(form_of, tensors)) == self._forms


class Weights:
    """Rows wait here until the update, since only then is it known which of them count."""

    def __init__(self, layout: Layout, step_buffer: StepBuffer) -> None:
        self._layout, self._step_buffer, self._meter = layout, step_buffer, step_buffer.meter
        self._snapshots: list[_Snapshot] = []
        self._taken: list[_Snapshot] = []  # in this step
        self._last_updated: list[_Snapshot] = []
        self._gradients: dict[Weight, int] = {}
        self._before: dict[Weight, int] = {}
        self._kept_gradients: dict[Weight, NDArray[Any]] = {}
        self._kept_before: dict[Weight, NDArray[Any]] = {}
        self._unaveraged: set[Weight] = set()  # the loop may yet average their gradients by hand
        self._unscaled: set[Weight] = set()
        self._first_dtensors: dict[Weight, torch.Tensor] = {}  # gradients not yet described

    @property
    def has_gradients(self) -> bool:
        return bool(self._gradients)

    def note_gradients(self) -> None:
        """Call after a backward pass, before any clipping. The last call of a step counts."""
        weights = self._layout.weights.values()
        self._gradients, self._kept_gradients, self._unscaled = {}, {}, set()
        with self._meter.together():
            self._read_gradients(weights)
        if self._layout.header.run.world_size > 1:
            self._await_averaging({w for w in weights if not w.shard.is_averaged})

    def before_update(self, weights: Iterable[Weight], *, is_scaled: bool = False) -> None:
        """Measure and copy those not yet taken. `is_scaled`: gradients still have a loss scale."""
        before = self._before
        new = [w for w in weights if w not in before and (w.info.shape or not is_lazy(w.tensor))]
        if self._unaveraged:
            self._read_again(new, is_scaled=is_scaled)
        with self._meter.together():
            if trainable := [weight for weight in new if weight.tensor.requires_grad]:
                self._taken.append(snapshot := self._snapshot_of(trainable))
                rows = map(self._meter.add_copy, snapshot.values(), snapshot.copies)
                before.update(zip(trainable, rows, strict=True))
            before.update({w: self._meter.add(_values(w)) for w in new if w not in before})
        self._kept_before.update({w: to_array(_values(w)) for w in new if w.keep})

    def after_update(self) -> None:
        enter = self._step_buffer.enter_weights
        enter("weight", self._before, self._kept_before)
        gradients = {w: row for w, row in self._gradients.items() if w in self._before}
        for weight in [w for w in self._first_dtensors if w in gradients]:
            self._step_buffer.register(weight, _GRADIENT, self._first_dtensors.pop(weight))
        enter("grad", gradients, self._kept_gradients)
        self._step_buffer.unscaled = {
            w.tensor_ids[_GRADIENT] for w in self._unscaled if w in gradients
        }
        for snapshot in self._taken:
            with self._meter.together():
                rows = list(map(self._meter.add_difference, snapshot.values(), snapshot.copies))
            pairs = zip(snapshot.weights, snapshot.copies, strict=True)
            kept = {w: to_array(_values(w)) - to_array(before) for w, before in pairs if w.keep}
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
        self._await_averaging(self._unaveraged & self._gradients.keys())

    def release(self) -> None:
        self._snapshots, self._last_updated, self._first_dtensors = [], [], {}
        self._await_averaging(set())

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

    def _read_gradients(self, weights: Iterable[Weight]) -> None:
        add, rows = self._meter.add, self._gradients
        for weight in weights:
            if (gradient := weight.tensor.grad) is None:
                continue
            term = None
            if weight.shard is not WHOLE:
                if local(gradient) is not gradient and _GRADIENT not in weight.tensor_ids:
                    self._first_dtensors[weight] = gradient
                term, gradient = addend(gradient), weight.shard.of(gradient)
            rows[weight] = add(gradient)
            if weight.keep or term is not None:  # only values can be added up across ranks
                self._kept_gradients[weight] = to_array(gradient if term is None else term)

    def _await_averaging(self, weights: set[Weight]) -> None:
        self._unaveraged = weights
        _clipping.listen(self._before_clipping, wanted=bool(weights))

    def _before_clipping(self, gradients: list[torch.Tensor]) -> None:
        clipped = set(map(id, gradients))
        with private.DisableTorchFunction():
            self._read_again(
                w for w in self._layout.weights.values() if id(w.tensor.grad) in clipped
            )

    def _read_again(self, weights: Iterable[Weight], *, is_scaled: bool = False) -> None:
        """Averaging is over once gradients are clipped or used, and so is unscaling."""
        due = [w for w in weights if w in self._unaveraged and w.tensor.grad is not None]
        with self._meter.together():
            self._read_gradients(due)
        self._unscaled.update(() if is_scaled else due)
        self._await_averaging(self._unaveraged.difference(due))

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


def gradient_balances(layout: Layout) -> dict[str, torch.Tensor]:
    """The median unit's gradient over the RMS of all, for each matrix of three square parts."""
    balances = {}
    for name, weight in layout.weights.items():
        shape = weight.info.shape
        if len(shape) == 2 and max(shape) == 3 * min(shape) > 0 and not weight.shard.is_managed:
            gradient = weight.tensor.grad
            if type(gradient) is torch.Tensor and gradient.layout == torch.strided:
                wide = torch.promote_types(gradient.dtype, torch.float32)  # float16 would overflow
                norms = gradient.detach().norm(dim=shape.index(min(shape)), dtype=wide).float()
                balances[name] = norms.sort().values[len(norms) // 2] / norms.square().mean().sqrt()
    return balances
