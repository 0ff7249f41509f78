"""A trace of layers, for comparing by value: what each took and gave, and the gradients."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pytest_modelhealth.adapters.devices import tf32_epsilon
from pytest_modelhealth.adapters.tensors.unpacking import is_strided, to_array
from pytest_modelhealth.adapters.torch.layout import Layout
from pytest_modelhealth.adapters.torch.probes.calls import Frame, Stack, TensorMap
from pytest_modelhealth.adapters.torch.trees import tensors_in
from pytest_modelhealth.compare.canonical import canonical, noise, nudges
from pytest_modelhealth.compare.traces import Array, Event, Sketch, Trace


class LayerTracer:
    """Notes the calls that `stack` hears inside its `with` block. `keep` may be `sketch`."""

    def __init__(
        self,
        stack: Stack,
        keep: Callable[[Array], Array | Sketch] = lambda array: array,
        *,
        backflow: bool = False,  # also the gradient that reaches each of the user's own layers
    ) -> None:
        self.trace = Trace([])
        self._stack, self._keep, self._backflow = stack, keep, backflow
        self._counts: Counter[tuple[str, str]] = Counter()
        self._known: TensorMap[tuple[int, Array | Sketch]] = TensorMap()
        self._lines: list[str | None] = [None]  # the last that each open call is known to have run

    def __enter__(self) -> LayerTracer:
        self._stack.on_enter.append(self._enter)
        self._stack.on_leave.append(self._leave)
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.on_enter.remove(self._enter)
        self._stack.on_leave.remove(self._leave)

    def note(
        self, role: str, layer: str, tensor: Tensor | None, location: str | None = None
    ) -> None:
        value = None if tensor is None else self._kept(tensor)
        event = Event.of(role, layer, value, self._counts[layer, role])
        event.location = location
        self._counts[layer, role] += 1
        self.trace.events.append(event)

    def note_prediction(self, output: Any) -> None:
        for tensor in values_in(output):
            self.note("prediction", self._stack.layout.root, tensor)

    def note_gradients(self, loss: Tensor) -> None:
        """Run the backward pass. Gradients are noted from the last layer to the first."""
        weights = self._stack.layout.trainable()
        for weight in weights:
            weight.tensor.grad = None
        if loss.requires_grad:
            loss.backward()
        ends = {e.layer: at for at, e in enumerate(self.trace.events) if e.operation == "output"}
        for weight in sorted(weights, key=lambda one: -ends.get(one.owner.name, -1)):
            gradient = weight.tensor.grad
            gradient = torch.zeros_like(weight.tensor) if gradient is None else gradient
            self.note("gradient", weight.name, gradient, weight.owner.node.location)

    def _kept(self, tensor: Tensor) -> Array | Sketch:
        """One layer's output is most often the next one's input."""
        if tensor.is_inference() or tensor.is_leaf:
            return self._keep(to_array(tensor))
        known = self._known.get(tensor)
        if known is None or known[0] != tensor._version:
            self._known.set(tensor, known := (tensor._version, self._keep(to_array(tensor))))
        return known[1]

    def _enter(self, frame: Frame) -> None:
        first = next(iter(values_in(frame.arguments)), None)
        self._lines[-1] = self._stack.location()
        self.note("input", frame.layer.name, first, self._lines[-1])
        self._lines.append(frame.layer.node.definition or self._lines[-1])

    def _leave(self, frame: Frame, output: Any) -> None:
        location = self._lines.pop()
        name, first = frame.layer.name, next(iter(values_in(output)), None)
        is_wanted = self._backflow and not frame.layer.is_stock and not self._counts[name, "output"]
        if is_wanted and first is not None and first.grad_fn is not None:
            first.register_hook(partial(self.note, "backflow", name))
        self.note("output", name, first, location)


def values_in(value: Any) -> list[Tensor]:
    """Its floating-point tensors, or its other ones if it has none."""
    tensors = [one for one in tensors_in(value) if is_strided(one) and not one.is_meta]
    return [one for one in tensors if one.is_floating_point() or one.is_complex()] or tensors


def pushed(output: Any) -> Tensor:
    """A stand-in for a loss, which sends a fixed random gradient into each output."""
    total = torch.zeros(())
    for tensor in (one for one in values_in(output) if one.requires_grad):
        push = torch.from_numpy(noise("push", tensor.numel())).to(tensor.device)
        total = total + (tensor.flatten() * push).real.sum()
    return total


def parameters_of(layout: Layout) -> dict[str, Tensor]:
    """Those that can take any value, unlike quantised ones."""
    tensors = ((name, weight.tensor) for name, weight in layout.weights.items())
    return {name: one for name, one in tensors if one.is_floating_point() or one.is_complex()}


def set_canonical(tensors: Mapping[str, Tensor]) -> None:
    """For use on a copy, or inside `Subject.trial`, which puts the old values back."""
    for name, tensor in tensors.items():
        tensor.data = torch.from_numpy(canonical(name, tensor.shape)).to(tensor)


def nudge(tensors: Mapping[str, Tensor], direction: int = 1) -> None:
    """Move each value by as much as rounding would: in autocast's dtype, if that is on."""
    for name, tensor in tensors.items():
        change = nudges(name, tensor.shape, epsilon_of(name, tensor)) * direction
        tensor.data = tensor.data + tensor.data * torch.as_tensor(change).to(tensor)


def epsilon_of(name: str, tensor: Tensor) -> float:
    """Of the coarsest format that a weight is multiplied in."""
    device = tensor.device.type
    cast = [torch.get_autocast_dtype(device)] * torch.is_autocast_enabled(device)
    return max(tf32_epsilon(name, tensor), *(torch.finfo(one).eps for one in (tensor.dtype, *cast)))
