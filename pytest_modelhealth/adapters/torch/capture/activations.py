"""Measures each module's inputs, outputs and output gradients as they pass.

This runs for every module call, between kernels that leave the caches cold. So one plain tensor
takes a short path, with few calls and few new objects.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any
from weakref import ref

from torch import Tensor, nn
from torch.overrides import has_torch_function_unary
from torch.utils.hooks import RemovableHandle

from pytest_modelhealth.adapters.listeners import Call
from pytest_modelhealth.adapters.locations import say_where
from pytest_modelhealth.adapters.private import dispatch_modes, graph_task_id, is_tracing
from pytest_modelhealth.adapters.tensors.meter import NOTHING
from pytest_modelhealth.adapters.tensors.modes import unobserved
from pytest_modelhealth.adapters.tensors.step_buffer import Key, StepBuffer
from pytest_modelhealth.adapters.tensors.unpacking import dtype_name
from pytest_modelhealth.adapters.torch.graphs import hook_gradient, hook_view
from pytest_modelhealth.adapters.torch.layout import Layer, Layout
from pytest_modelhealth.adapters.torch.trees import tensors_in

INPUT, OUTPUT, _GRADIENT = ("input", 0), ("output", 0), ("output_grad", 0)
# Told of each outermost call before it runs. It answers whether to record the call.
Gatekeeper = Callable[[Layer, tuple[Any, ...], dict[str, Any]], bool]
Readers = list[tuple[Layer, Key]]  # the layers that returned a tensor, and so share its gradient


class Activations:
    def __init__(self, layout: Layout, step_buffer: StepBuffer, admits: Gatekeeper) -> None:
        self._layout, self._step_buffer, self._admits = layout, step_buffer, admits
        self._add = step_buffer.meter.add
        # Most inputs are an earlier output, and are measured only once. By the tensor's id:
        # a weak reference, its version, its row and its readers.
        self._seen: dict[int, tuple[ref[Tensor], object, int, Readers]] = {}
        self._leaf_hooks: list[RemovableHandle] = []
        self._clock = count()
        self._round = self._depth = 0
        self._muted = False
        self._first_step: set[Layer] = set()  # layers whose calls are still being counted

    def listener(self, call: Call) -> Call:
        layers, measure, measure_one = self._layout.layers, self.measure, self._measure_one

        def recorded_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            layer = layers.get(id(module))
            if layer is None:
                return call(module, *args, **kwargs)
            if graph_task_id() != -1:
                return self._recomputed(layer, call(module, *args, **kwargs))
            if not self._depth:
                self._begin(layer, args, kwargs)
            node = layer.node
            if not self._muted:
                if self._first_step or node.entered is None:
                    self._count_call(layer)
                given = args[0] if len(args) == 1 and not kwargs else (args, kwargs)
                is_plain = type(given) is Tensor and not _is_observed(given)
                (measure_one if is_plain else measure)(layer, INPUT, given)
            self._depth += 1
            try:
                output = call(module, *args, **kwargs)
            except Exception as error:
                say_where(error, node, _shapes((args, kwargs)))
                raise
            finally:
                self._depth -= 1
            if not self._muted:
                if node.left is None:
                    node.left = next(self._clock)
                is_plain = type(output) is Tensor and not _is_observed(output)
                (measure_one if is_plain else measure)(layer, OUTPUT, output)
            return output

        return recorded_call

    def end_step(self) -> None:
        self._seen.clear()
        self._first_step.clear()
        self._round += 1
        while self._leaf_hooks:
            self._leaf_hooks.pop().remove()

    def measure(self, layer: Layer, key: Key, value: Any) -> None:
        """Enter every tensor of an INPUT or an OUTPUT. The latter's gradients follow, later."""
        with unobserved():
            for slot, tensor in enumerate(_in_slots(value)):
                self._measure_one(layer, (key[0], slot) if slot else key, tensor)

    def _measure_one(self, layer: Layer, key: Key, tensor: Any) -> None:
        try:
            version: object = tensor._version
        except RuntimeError:  # an inference tensor has none, so it always counts as new
            version = object()
        seen = self._seen.get(id(tensor))
        if seen is not None and seen[0]() is tensor and seen[1] == version:
            _, _, row, readers = seen
        else:
            # Under torch.jit.trace, even a tensor's shape is made of traced tensors.
            row, readers = NOTHING if is_tracing() else self._add(tensor), []
            self._seen[id(tensor)] = ref(tensor), version, row, readers
        self._step_buffer.enter(layer, key, tensor, row)
        if key[0] == "output" and row != NOTHING and tensor.requires_grad:
            if not readers:
                self._await_gradient(tensor, readers)
            readers.append((layer, _GRADIENT if key is OUTPUT else (_GRADIENT[0], key[1])))

    def _begin(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._seen.clear()
        with unobserved():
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
        with unobserved():
            for slot, tensor in enumerate(_in_slots(output)):
                if tensor.requires_grad:
                    self._await_gradient(tensor, [(layer, (_GRADIENT[0], slot))])
        return output

    def _await_gradient(self, tensor: Tensor, readers: Readers) -> None:
        arrived = partial(Activations._arrived, self, self._round, readers)
        if (node := tensor.grad_fn) is None:
            self._leaf_hooks.append(tensor.register_hook(arrived))
        elif (base := tensor._base) is None:
            hook_gradient(tensor, node, arrived)
        else:
            hook_view(tensor, base, arrived)

    def _arrived(self, made_in: int, readers: Readers, gradient: Tensor | None) -> None:
        # A graph that outlives its step, such as a GAN's, must not write into a later one.
        if gradient is None or made_in != self._round:
            return
        if _is_observed(gradient):
            with unobserved():
                self._arrived(made_in, readers, gradient)
            return
        row = self._add(gradient)
        for layer, key in readers:
            self._step_buffer.enter(layer, key, gradient, row)


def _is_observed(tensor: Tensor) -> bool:
    return has_torch_function_unary(tensor) or dispatch_modes() > 0


def _in_slots(value: Any) -> list[Tensor]:
    tensors = tensors_in(value)
    if len(tensors) > 1:
        tensors.sort(key=lambda tensor: not (tensor.is_floating_point() or tensor.is_complex()))
    return tensors


def _shapes(arguments: Any) -> str:
    return ", ".join(
        f"{'nested' if tensor.is_nested else tuple(tensor.shape)} {dtype_name(tensor.dtype)}"
        for tensor in tensors_in(arguments)
    )
