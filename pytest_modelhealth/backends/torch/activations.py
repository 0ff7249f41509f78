"""Measures each module's inputs, outputs and output gradients as they pass."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from typing import Any
from weakref import ref

import torch
from torch import nn
from torch._C import DisableTorchFunction, _current_graph_task_id
from torch.utils.hooks import RemovableHandle

from pytest_modelhealth.backends.torch.intercept import Call
from pytest_modelhealth.backends.torch.layout import Layer, Layout, dtype_name
from pytest_modelhealth.backends.torch.ledger import Ledger, to_array
from pytest_modelhealth.backends.torch.trees import tensors_in

# Told of each outermost call before it runs. It answers whether to record the call.
Gatekeeper = Callable[[Layer, tuple[Any, ...], dict[str, Any]], bool]


class _Seen:
    """A tensor in one state. Most inputs are an earlier output, and are measured only once."""

    __slots__ = ("readers", "row", "tensor", "version")

    def __init__(self, tensor: torch.Tensor, version: int, row: int) -> None:
        self.tensor = ref(tensor)
        self.version = version
        self.row = row
        self.readers: list[tuple[Layer, int]] | None = None  # who gets its gradient, in which slot


class Activations:
    def __init__(self, layout: Layout, ledger: Ledger, admits: Gatekeeper) -> None:
        self._layout = layout
        self._ledger = ledger
        self._admits = admits
        self._seen: dict[int, _Seen] = {}
        self._leaf_hooks: list[RemovableHandle] = []
        self._clock = count()
        self._depth = 0
        self._muted = False
        self._first_step: set[Layer] = set()  # layers whose calls are still being counted
        self._round = 0

    def listener(self, call: Call) -> Call:
        layers = self._layout.layers

        def recorded_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            layer = layers.get(id(module))
            if layer is None:
                return call(module, *args, **kwargs)
            if _current_graph_task_id() != -1:
                return self._recomputed(layer, call(module, *args, **kwargs))
            with DisableTorchFunction():
                self._enter(layer, args, kwargs)
            self._depth += 1
            try:
                output = call(module, *args, **kwargs)
            except Exception as error:
                _say_where(error, layer, args, kwargs)
                raise
            finally:
                self._depth -= 1
            if not self._muted:
                with DisableTorchFunction():
                    self._leave(layer, output)
            return output

        return recorded_call

    def end_step(self) -> None:
        self._seen.clear()
        self._first_step.clear()
        self._round += 1
        while self._leaf_hooks:
            self._leaf_hooks.pop().remove()

    def measure(self, layer: Layer, role: str, value: Any) -> None:
        """Enter every tensor of a value. Outputs also get their gradient entered, later."""
        for slot, tensor in enumerate(_slots(value)):
            seen = self._sight(tensor)
            self._enter_row(layer, role, slot, tensor, seen.row)
            if role == "output" and tensor.requires_grad and seen.row >= 0:
                self._await_gradient(tensor, seen, layer, slot)

    def _enter(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._depth:
            self._seen.clear()
            self._muted = not self._admits(layer, args, kwargs)
        if self._muted:
            return
        node = layer.node
        if node.entered is None:
            node.entered = next(self._clock)
            node.location = self._layout.locator.here(outside=layer.module)
            self._first_step.add(layer)
        if layer in self._first_step:
            node.calls += 1
        self.measure(layer, "input", (args, kwargs) if kwargs else args)

    def _leave(self, layer: Layer, output: Any) -> None:
        if layer.node.left is None:
            layer.node.left = next(self._clock)
        self.measure(layer, "output", output)

    def _recomputed(self, layer: Layer, output: Any) -> Any:
        """A checkpoint's second forward. With the reentrant kind, only it gets gradients."""
        with DisableTorchFunction():
            for slot, tensor in enumerate(_slots(output)):
                if tensor.requires_grad:
                    self._await_gradient(tensor, _Seen(tensor, 0, -1), layer, slot)
        return output

    def _sight(self, tensor: torch.Tensor) -> _Seen:
        version = -1 if tensor.is_inference() else tensor._version
        seen = self._seen.get(id(tensor))
        if seen is None or seen.tensor() is not tensor or seen.version != version or version < 0:
            seen = self._seen[id(tensor)] = _Seen(tensor, version, self._ledger.meter.add(tensor))
        return seen

    def _enter_row(
        self, layer: Layer, role: str, slot: int, tensor: torch.Tensor, row: int
    ) -> None:
        if row < 0:
            return
        tensor_id = layer.tensor_ids.get((role, slot))
        if tensor_id is None:
            tensor_id = self._ledger.register(layer.node.name, role, slot, tensor)
            layer.tensor_ids[role, slot] = tensor_id
        self._ledger.enter(tensor_id, row, to_array(tensor) if layer.keep else None)

    def _await_gradient(self, tensor: torch.Tensor, seen: _Seen, layer: Layer, slot: int) -> None:
        if seen.readers is not None:
            seen.readers.append((layer, slot))
            return
        readers = seen.readers = [(layer, slot)]
        round_ = self._round

        def arrived(gradient: torch.Tensor | None) -> None:
            # A graph that outlives its step, such as a GAN's, must not write into a later one.
            if gradient is not None and round_ == self._round:
                with DisableTorchFunction():
                    row = self._ledger.meter.add(gradient)
                    for reader, place in readers:
                        self._enter_row(reader, "output_grad", place, gradient, row)

        if tensor.grad_fn is None:
            self._leaf_hooks.append(tensor.register_hook(arrived))
        elif tensor._base is None:
            tensor.register_hook(arrived)
        else:
            _hook_view(tensor, tensor._base, arrived)


def _slots(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    tensors = tensors_in(value)
    if len(tensors) > 1:
        tensors.sort(key=lambda tensor: not (tensor.is_floating_point() or tensor.is_complex()))
    return tensors


def _hook_view(
    view: torch.Tensor, base: torch.Tensor, arrived: Callable[[torch.Tensor | None], None]
) -> None:
    """An in-place op on a view silences the view's hook, so its base stands in for it then."""
    if base.grad_fn is None or base.dtype != view.dtype or type(view) is not torch.Tensor:
        view.register_hook(arrived)
        return
    if view.is_nested or base.is_nested or view.layout != torch.strided:
        view.register_hook(arrived)
        return
    window = view.shape, view.stride(), view.storage_offset() - base.storage_offset()
    strides, version, fired = base.stride(), view._version, False
    # Shares the view's version counter without keeping its memory alive.
    witness = view.detach()
    witness.data = witness.new_empty(0)

    def on_view(gradient: torch.Tensor | None) -> None:
        nonlocal fired
        fired = True
        arrived(gradient)

    def on_base(gradient: torch.Tensor | None) -> None:
        if not fired and gradient is not None and witness._version != version:
            laid_out = gradient.new_empty_strided(gradient.shape, strides).copy_(gradient.detach())
            arrived(laid_out.as_strided(*window))

    view.register_hook(on_view)
    base.register_hook(on_base)


def _say_where(error: Exception, layer: Layer, args: Any, kwargs: dict[str, Any]) -> None:
    """Name the innermost layer, leaving the error's type and traceback as they are."""
    notes = list(getattr(error, "__notes__", ()))
    if any(note.startswith("Raised in ") for note in notes):
        return
    shapes = ", ".join(
        f"{'nested' if tensor.is_nested else tuple(tensor.shape)} {dtype_name(tensor)}"
        for tensor in tensors_in((args, kwargs))
    )
    where = f"layer {layer.node.name}" if layer.node.name else "the model's own forward"
    note = f"Raised in {where} ({layer.node.class_name}), with inputs of shape {shapes or 'none'}"
    vars(error)["__notes__"] = [*notes, note]
