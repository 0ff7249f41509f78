"""Records one model, step by step, into a `Record`. Whoever drives the loop tells it what happens.

with recorder.listening():
    ...forward, backward...
    recorder.note_loss(loss)
    recorder.weights.note_gradients()
    recorder.before_update(optimizer, 0)
    optimizer.step()
    chunk = recorder.after_update(step)
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from pytest_modelhealth.adapters.selection import selected
from pytest_modelhealth.adapters.tensors.step_buffer import StepBuffer
from pytest_modelhealth.adapters.torch.capture.activations import Activations
from pytest_modelhealth.adapters.torch.capture.weights import Weights, gradient_balances
from pytest_modelhealth.adapters.torch.intercept import announcing_forward, listening
from pytest_modelhealth.adapters.torch.layout import Layer, Layout
from pytest_modelhealth.adapters.torch.trees import copied, tensors_in
from pytest_modelhealth.dump.names import lineage
from pytest_modelhealth.dump.records import Chunk, Record
from pytest_modelhealth.dump.statistics import statistic
from pytest_modelhealth.errors import ModelHealthError

# The scaler starts at 65,536 and halves on each overflow. Below this, the fault is the model's.
_SMALLEST_SCALE = 2.0**-4
_marks: WeakKeyDictionary[nn.Module, tuple[int, bool]] = WeakKeyDictionary()
_calls = 0


def may_retry(scale: float, loss: Tensor | None) -> bool:
    """Whether an overflow is the loss scale's doing rather than the model's."""
    return scale > _SMALLEST_SCALE and (loss is None or bool(loss.isfinite()))


def set_dump(target: nn.Module, enabled: bool = True) -> None:
    """Keep, or stop keeping, the full values of a module and of all below it.

    That covers inputs, outputs, weights, their gradients and the updates. The last call wins, and
    it takes effect at the next forward pass.
    """
    global _calls
    if not isinstance(target, nn.Module):
        raise ModelHealthError(f"set_dump takes a torch.nn.Module, not {type(target).__name__}.")
    if not isinstance(enabled, bool):
        raise ModelHealthError(f"set_dump takes enabled=True or False, not {enabled!r:.80}.")
    _calls += 1
    for module in target.modules():
        _marks[module] = (_calls, enabled)


class Keeping:
    """Sets `keep` on a layout's layers and weights. `keep=` counts as a call made at the start."""

    def __init__(self, layout: Layout, keep: Any) -> None:
        self._layout = layout
        self._started = _calls
        self._applied: int | None = None if keep or _marks else _calls
        self._selected = selected(layout.header, keep) if keep else set()

    def update(self) -> None:
        if self._applied == _calls:
            return
        self._applied = _calls
        for layer in self._layout.layers.values():
            layer.keep = self._wanted(layer.module, layer.node.name)
        for name, weight in self._layout.weights.items():
            weight.keep = self._wanted(weight.owner.module, name)

    def _wanted(self, module: nn.Module, path: str) -> bool:
        call, enabled = _marks.get(module, (0, False))
        if call > self._started:
            return enabled
        return enabled or not self._selected.isdisjoint(lineage(path))


@dataclass(frozen=True)
class ModelCall:
    """An outermost call, with a copy of its arguments, for probes to make again."""

    layer: Layer
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Recorder:
    def __init__(self, layout: Layout, record: Record, keep: Any = None) -> None:
        self.layout = layout
        self.record = record
        self.step_buffer = StepBuffer(record.header)
        self.activations = Activations(layout, self.step_buffer, self.admits)
        self.weights = Weights(layout, self.step_buffer)
        self.first_calls: dict[Layer, ModelCall] = {}
        self._keeping = Keeping(layout, keep)
        self._loss_rows: list[int] = []
        self._has_stepped = False
        self._holdings: dict[int, set[int]] = {}  # the ids of each optimizer's parameters
        self._update: tuple[int, tuple[float, ...]] = (0, ())

    @contextmanager
    def listening(self) -> Iterator[None]:
        # Compiled code would pass over the inner layers without a word.
        with (
            torch.compiler.set_stance("force_eager"),
            listening(self.activations.listener),
            announcing_forward(self.layout.modules()),
        ):
            yield

    def admits(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether to record an outermost call. One with no gradients is not training."""
        self._keeping.update()
        if not torch.is_grad_enabled():
            return False
        if layer not in self.first_calls:
            self.first_calls[layer] = ModelCall(layer, *copied((args, kwargs)))
            run = self.record.header.run
            run.input_shapes = run.input_shapes or [
                list(tensor.shape) for tensor in tensors_in((args, kwargs)) if not tensor.is_nested
            ]
        return True

    def note_loss(self, loss: torch.Tensor) -> None:
        """A step's loss is the sum of those noted for it, without any loss scale."""
        self._loss_rows.append(self.step_buffer.meter.add(loss))

    def before_update(self, optimizer: torch.optim.Optimizer, index: int) -> None:
        """`index` numbers the optimizer. Parameters that none holds go with each of them."""
        held = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        if self._holdings.get(index) != held:
            self._holdings[index] = held
            self.note_holdings(optimizer, index)
        self._keeping.update()
        rates = (group.get("lr") for group in optimizer.param_groups)
        self._update = index, tuple(float("nan" if rate is None else rate) for rate in rates)
        weights = self.layout.weights.values()
        self.weights.before_update(
            (w for w in weights if id(w.tensor) in held or w.info.optimizer is None),
            is_scaled=getattr(optimizer, "grad_scale", None) is not None,  # a fused step unscales
        )

    def note_holdings(self, optimizer: torch.optim.Optimizer, index: int) -> None:
        groups = enumerate(optimizer.param_groups)
        numbers = {id(tensor): number for number, group in groups for tensor in group["params"]}
        for weight in self.layout.weights.values():
            if id(weight.tensor) in numbers:
                weight.info.optimizer, weight.info.group = index, numbers[id(weight.tensor)]
        self.record.header.revision += 1

    def after_update(self, step: int, loss_scale: float = 1.0, *, is_last: bool = True) -> Chunk:
        """Close the step and store it. This is the step's one transfer from the device.

        Unless it `is_last`, a further optimizer may still use the same graphs and gradients.
        """
        self.weights.after_update()
        balances = {} if self._has_stepped else gradient_balances(self.layout)
        with (meter := self.step_buffer.meter).together():
            balance_rows = {name: meter.add(one) for name, one in balances.items()}
        table, self._has_stepped = meter.read(), True
        for name, row in balance_rows.items():
            facts = {"parameter": name, "balance": float(statistic("mean", table[row]))}
            self.record.header.probes.setdefault("balance", []).append(facts)
        self.weights.forget_step(None if is_last else table)
        ids, rows, values = self.step_buffer.close(table, loss_scale)
        losses = statistic("mean", table[[row for row in self._loss_rows if row >= 0]])
        optimizer, rates = self._update
        chunk = Chunk(
            step, optimizer, ids, rows, sum(losses.tolist()) if len(losses) else None, rates
        )
        self._loss_rows.clear()
        if is_last:
            self.activations.end_step()
        self.record.store.append(self.record.header, chunk, values)
        return chunk

    def discard_step(self) -> None:
        """Forget a step that did not count, such as one that the loss scaler skipped."""
        self.step_buffer.meter.read()
        self.step_buffer.drop_since(0)
        self.weights.forget_step()
        self._loss_rows.clear()
        self.activations.end_step()
