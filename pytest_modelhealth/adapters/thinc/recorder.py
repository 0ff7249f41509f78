"""Records a Thinc model, step by step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

from pytest_modelhealth.adapters.listeners import Call
from pytest_modelhealth.adapters.locations import say_where
from pytest_modelhealth.adapters.selection import require_match, selected
from pytest_modelhealth.adapters.tensors.step_buffer import StepBuffer
from pytest_modelhealth.adapters.thinc.layout import Backprop, Layer, Layout, Weight, listening
from pytest_modelhealth.adapters.thinc.values import Array, arrays_in, as_tensor, floats_in
from pytest_modelhealth.dump.names import lineage
from pytest_modelhealth.dump.records import Chunk, Record


class Recorder:
    def __init__(self, layout: Layout, record: Record, keep: Any) -> None:
        self._layout, self._record = layout, record
        self._step_buffer = StepBuffer(record.header)
        self._clock = count()
        self._running: list[Layer] = []
        self._first_step: set[Layer] = set()  # layers whose calls are still being counted
        self._before: dict[Weight, Array] = {}
        if keep:
            require_match(record.header, keep)
            self._mark_kept(keep)

    @contextmanager
    def listening(self) -> Iterator[None]:
        with listening(self._listener):
            yield

    def before_update(self) -> None:
        """Thinc's optimizers clip and zero gradients, and change weights in place."""
        for weight in self._layout.weights:
            value = self._before[weight] = weight.value().copy()
            self._measure(weight, "weight", [value])
            if weight.info.trainable and (gradient := weight.param.gradient()) is not None:
                self._measure(weight, "grad", [gradient])

    def after_update(self, step: int, loss: float | None, rate: float) -> Chunk:
        for weight in self._layout.trainable():
            self._measure(weight, "update", [weight.value() - self._before[weight]])
        ids, rows, values = self._step_buffer.close(self._step_buffer.meter.read(), 1.0)
        chunk = Chunk(step, 0, ids, rows, loss, (rate,))
        self._before.clear()
        self._first_step.clear()
        self._record.store.append(self._record.header, chunk, values)
        return chunk

    def _listener(self, call: Call) -> Call:
        def recorded(model: Any, X: Any, is_train: bool) -> Any:
            __tracebackhide__ = True
            layer = self._layout.layers.get(id(model))
            if layer is None:
                return call(model, X, is_train)
            self._enter(layer, X)
            self._running.append(layer)
            try:
                Y, backprop = call(model, X, is_train)
            except Exception as error:
                say_where(error, layer.node, _shapes(X))
                raise
            finally:
                self._running.pop()
            return Y, self._leave(layer, Y, backprop)

        return recorded

    def _enter(self, layer: Layer, X: Any) -> None:
        node, arrays = layer.node, arrays_in(X)
        if node.entered is None:
            node.entered = next(self._clock)
            if self._running and self._running[-1].node.definition:
                node.location = self._layout.locator.here()
            self._first_step.add(layer)
        node.calls += layer in self._first_step
        self._measure(layer, "input", arrays)

    def _leave(self, layer: Layer, Y: Any, backprop: Backprop) -> Backprop:
        if layer.node.left is None:
            layer.node.left = next(self._clock)
        outputs = arrays_in(Y)
        self._measure(layer, "output", outputs)
        if not outputs or outputs[0].dtype.kind != "f":
            return backprop

        def recorded(dY: Any) -> Any:
            __tracebackhide__ = True
            self._measure(layer, "output_grad", floats_in(dY))
            return backprop(dY)

        return recorded

    def _measure(self, owner: Layer | Weight, role: str, arrays: list[Array]) -> None:
        # Unsigned integers are spaCy's hashes, whose size says nothing.
        for slot, array in enumerate(one for one in arrays if one.dtype.kind != "u"):
            tensor = as_tensor(array)
            self._step_buffer.enter(
                owner, (role, slot), tensor, self._step_buffer.meter.add(tensor)
            )

    def _mark_kept(self, keep: Any) -> None:
        chosen = selected(self._layout.header, keep)
        owners: list[Layer | Weight] = [*self._layout.layers.values(), *self._layout.weights]
        for owner in owners:
            owner.keep = not chosen.isdisjoint(lineage(owner.name))


def _shapes(X: Any) -> str:
    return ", ".join(f"{one.shape} {one.dtype}" for one in arrays_in(X)) or type(X).__name__
