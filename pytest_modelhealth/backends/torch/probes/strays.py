"""Trainable tensors that the forward pass uses but that `parameters()` does not list."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import nn

from pytest_modelhealth.backends.torch.graphs import leaves_behind
from pytest_modelhealth.backends.torch.probes.calls import Frame, Stack
from pytest_modelhealth.backends.torch.probes.flow import Flow
from pytest_modelhealth.backends.torch.trees import tensors_in
from pytest_modelhealth.checks.kinds.unregistered import UnregisteredTensor
from pytest_modelhealth.dump.names import join

_REGISTRIES = ("_parameters", "_modules")


class Strays:
    def __init__(self, stack: Stack, flow: Flow) -> None:
        self._stack, self._flow = stack, flow
        self._known = {id(weight.tensor) for weight in stack.layout.weights.values()}
        self._visited: set[Any] = set()
        # By id: the leaf, the tensor through which it was used, and where.
        self._found: dict[int, tuple[torch.Tensor, torch.Tensor, str, str | None]] = {}
        stack.on_enter.append(self._enter)

    def _enter(self, frame: Frame) -> None:
        if not self._stack.frames:  # what lies behind the model's inputs is not the model's
            self._visited.update(tensor.grad_fn for tensor in tensors_in(frame.arguments))

    def see(self, tensor: torch.Tensor) -> None:
        """Look at a call's input that requires a gradient."""
        if id(tensor) in self._known:
            return
        self._flow.notice_rewrapping(tensor)
        if self._flow.tags.get(tensor) is not None:
            return
        for leaf in [tensor] if tensor.grad_fn is None else leaves_behind(tensor, self._visited):
            is_new = id(leaf) not in self._known and id(leaf) not in self._found
            if is_new and self._flow.tags.get(leaf) is None:
                self._found[id(leaf)] = leaf, tensor, self._stack.path, self._stack.location()

    def results(self) -> list[UnregisteredTensor]:
        """Call after the backward pass: a tensor that no gradient reached is of no concern."""
        used = [found for found in self._found.values() if found[0].grad is not None]
        holders = self._holders() if used else {}
        results = []
        for leaf, through, layer, location in used:
            holder = holders.get(id(through)) or holders.get(id(leaf))
            if holder or isinstance(leaf, nn.Parameter):
                results.append(
                    UnregisteredTensor(
                        layer=layer, location=location, holder=holder, size=leaf.numel()
                    )
                )
        return results

    def _holders(self) -> dict[int, str]:
        """The attribute under which each tensor hides, by the tensor's id."""
        return {
            id(tensor): join(layer.node.name, name)
            for layer in self._stack.layout.layers.values()
            for name, value in (*vars(layer.module).items(), *layer.module._buffers.items())
            if name not in (*_REGISTRIES, "_buffers")
            for tensor in _tensors_held(value, depth=4)
        }


def _tensors_held(value: Any, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif depth and isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_held(item, depth - 1)
    elif depth and not callable(value) and not isinstance(value, ModuleType):
        yield from _tensors_held(getattr(value, "__dict__", ()), depth - 1)
