"""Measures each module's inputs, outputs and output gradients as they pass."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction, _current_graph_task_id
from torch.utils.hooks import RemovableHandle

from pytest_modelhealth.backends.torch.intercept import Call
from pytest_modelhealth.backends.torch.layout import Layer, Layout, dtype_name
from pytest_modelhealth.backends.torch.ledger import Ledger
from pytest_modelhealth.backends.torch.trees import tensors_in

# Told of each outermost call before it runs. It answers whether to record the call.
Gatekeeper = Callable[[Layer, tuple[Any, ...], dict[str, Any]], bool]


class _Gradient:
    """The hook of one output. Every layer that returned that tensor gets the one measurement."""

    __slots__ = ("activations", "readers", "round")

    def __init__(self, activations: Activations, layer: Layer, slot: int) -> None:
        self.activations = activations
        self.readers = [(layer, slot)]
        self.round = activations.round

    def arrived(self, gradient: Tensor | None) -> None:
        activations = self.activations
        # A graph that outlives its step, such as a GAN's, must not write into a later one.
        if gradient is not None and self.round == activations.round:
            with DisableTorchFunction():
                row = activations.ledger.meter.add(gradient)
                for layer, slot in self.readers:
                    activations.ledger.enter_tensor(layer, "output_grad", slot, gradient, row)


class Activations:
    def __init__(self, layout: Layout, ledger: Ledger, admits: Gatekeeper) -> None:
        self.ledger = ledger
        self.round = 0
        self._layout = layout
        self._admits = admits
        # Most inputs are an earlier output, and are measured only once. By the tensor's id:
        # a weak reference, its version, its row and its hook.
        self._seen: dict[int, list[Any]] = {}
        self._leaf_hooks: list[RemovableHandle] = []
        self._clock = count()
        self._depth = 0
        self._muted = False
        self._first_step: set[Layer] = set()  # layers whose calls are still being counted

    def listener(self, call: Call) -> Call:
        layers, measure = self._layout.layers, self.measure

        def recorded_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            layer = layers.get(id(module))
            if layer is None:
                return call(module, *args, **kwargs)
            if _current_graph_task_id() != -1:
                return self._recomputed(layer, call(module, *args, **kwargs))
            if not self._depth:
                self._begin(layer, args, kwargs)
            if not self._muted:
                if self._first_step or layer.node.entered is None:
                    self._count_call(layer)
                given = (args, kwargs) if kwargs else args[0] if len(args) == 1 else args
                measure(layer, "input", given)
            self._depth += 1
            try:
                output = call(module, *args, **kwargs)
            except Exception as error:
                _say_where(error, layer, args, kwargs)
                raise
            finally:
                self._depth -= 1
            if not self._muted:
                if layer.node.left is None:
                    layer.node.left = next(self._clock)
                measure(layer, "output", output)
            return output

        return recorded_call

    def end_step(self) -> None:
        self._seen.clear()
        self._first_step.clear()
        self.round += 1
        while self._leaf_hooks:
            self._leaf_hooks.pop().remove()

    def measure(self, layer: Layer, role: str, value: Any) -> None:
        """Enter every tensor of a value. Outputs also get their gradient entered, later."""
        ledger = self.ledger
        with DisableTorchFunction():
            for slot, tensor in ((0, value),) if type(value) is Tensor else _slots(value):
                try:
                    version: object = tensor._version
                except RuntimeError:  # an inference tensor has none, so it always counts as new
                    version = object()
                seen = self._seen.get(id(tensor))
                if seen is None or seen[0]() is not tensor or seen[1] != version:
                    seen = [ref(tensor), version, ledger.meter.add(tensor), None]
                    self._seen[id(tensor)] = seen
                ledger.enter_tensor(layer, role, slot, tensor, seen[2])
                if role == "output" and tensor.requires_grad and seen[2] >= 0:
                    if seen[3] is None:
                        seen[3] = self._await_gradient(tensor, layer, slot)
                    else:
                        seen[3].readers.append((layer, slot))

    def _begin(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._seen.clear()
        with DisableTorchFunction():
            self._muted = not self._admits(layer, args, kwargs)

    def _count_call(self, layer: Layer) -> None:
        node = layer.node
        if node.entered is None:
            node.entered = next(self._clock)
            node.location = self._layout.locator.here(outside=layer.module)
            self._first_step.add(layer)
        if layer in self._first_step:
            node.calls += 1

    def _recomputed(self, layer: Layer, output: Any) -> Any:
        """A checkpoint's second forward. With the reentrant kind, only it gets gradients."""
        with DisableTorchFunction():
            for slot, tensor in _slots(output):
                if tensor.requires_grad:
                    self._await_gradient(tensor, layer, slot)
        return output

    def _await_gradient(self, tensor: Tensor, layer: Layer, slot: int) -> _Gradient:
        hook, node = _Gradient(self, layer, slot), tensor.grad_fn
        if node is None:
            self._leaf_hooks.append(tensor.register_hook(hook.arrived))
        elif tensor._base is None:
            _hook(tensor, hook.arrived)
        else:
            _hook_view(tensor, tensor._base, hook.arrived)
        return hook


def _hook(tensor: Tensor, arrived: Callable[[Tensor | None], None]) -> None:
    """`register_hook` without the handle, which is most of its cost and is never used."""
    if tensor._backward_hooks is None:
        hooks = tensor._backward_hooks = OrderedDict()
        hooks[-1] = arrived
        tensor.grad_fn._register_hook_dict(tensor)  # type: ignore[union-attr]
    else:
        tensor.register_hook(arrived)


def _slots(value: Any) -> Iterable[tuple[int, Tensor]]:
    tensors = tensors_in(value)
    if len(tensors) > 1:
        tensors.sort(key=lambda tensor: not (tensor.is_floating_point() or tensor.is_complex()))
    return enumerate(tensors)


def _hook_view(view: Tensor, base: Tensor, arrived: Callable[[Tensor | None], None]) -> None:
    """An in-place op on a view silences the view's hook, so its base stands in for it then."""
    is_plain = type(view) is Tensor and view.layout == torch.strided and base.dtype == view.dtype
    if not is_plain or base.grad_fn is None or view.is_nested or base.is_nested:
        _hook(view, arrived)
        return
    window = view.shape, view.stride(), view.storage_offset() - base.storage_offset()
    strides, version, fired = base.stride(), view._version, False
    # Shares the view's version counter without keeping its memory alive.
    witness = view.detach()
    witness.data = witness.new_empty(0)

    def on_view(gradient: Tensor | None) -> None:
        nonlocal fired
        fired = True
        arrived(gradient)

    def on_base(gradient: Tensor | None) -> None:
        if not fired and gradient is not None and witness._version != version:
            laid_out = gradient.new_empty_strided(gradient.shape, strides).copy_(gradient.detach())
            arrived(laid_out.as_strided(*window))

    _hook(view, on_view)
    _hook(base, on_base)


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
