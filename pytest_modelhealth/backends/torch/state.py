"""Puts a model back as it was, after a probe or after a run on the user's own instance."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

_CONTAINERS = (list, dict, set)
_REGISTRIES = ("_parameters", "_buffers", "_modules")
_HOOKS = frozenset(name for name in vars(nn.Module()) if "hook" in name)


def tensors_of(model: nn.Module) -> list[torch.Tensor]:
    """Each parameter and buffer once, several times faster than torch's named walks."""
    modules, seen = [model], {id(model)}
    found: dict[int, torch.Tensor] = {}
    for module in modules:
        for _, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                found[id(tensor)] = tensor
        for _, child in module._modules.items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return list(found.values())


class ModelState:
    """Attributes, modes, buffers and gradients. Parameters' values are copied only on request.

    Taking the state also sets the gradients aside, so that a backward pass starts from none.
    """

    def __init__(self, model: nn.Module) -> None:
        self._attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._containers: list[tuple[Any, Any]] = []
        self._parameters: dict[int, tuple[nn.Parameter, torch.Tensor, Any, bool]] = {}
        self._values: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._versions: list[tuple[torch.Tensor, int]] = []
        for module in model.modules():
            self._note_module(module)
        for parameter, *_ in self._parameters.values():
            parameter.grad = None

    def _note_module(self, module: nn.Module) -> None:
        attributes = vars(module)
        self._attributes.append((attributes, attributes.copy()))
        for name, value in attributes.items():
            if name in _HOOKS:
                continue
            if isinstance(value, _CONTAINERS):
                if type(value) in _CONTAINERS or name in _REGISTRIES:
                    self._containers.append((value, value.copy()))
            elif isinstance(value, torch.Tensor) and not value.requires_grad:
                self._copy(value)
        for _, buffer in module._buffers.items():
            if buffer is not None:
                self._copy(buffer)
        for _, tensor in module._parameters.items():
            if tensor is not None:
                state = tensor, tensor.data, tensor.grad, tensor.requires_grad
                self._parameters[id(tensor)] = state

    def _copy(self, tensor: torch.Tensor) -> None:
        if id(tensor) not in self._values and _is_writable(tensor):
            self._values[id(tensor)] = tensor.data, tensor.detach().clone()
            self._versions.append((tensor, tensor._version))

    def copy_trainable(self) -> None:
        """Also keep the values of the parameters that are trainable now."""
        for key, (parameter, data, *_) in self._parameters.items():
            if parameter.requires_grad and key not in self._values:
                self._values[key] = data, data.clone()

    def has_changed(self) -> bool:
        """Whether a pass has left anything behind, its mode apart."""
        for live, saved in (*self._attributes, *self._containers):
            if len(live) != len(saved):
                return True
            if isinstance(live, dict) and any(
                live.get(key) is not value for key, value in saved.items() if key != "training"
            ):
                return True
        return any(tensor._version != version for tensor, version in self._versions)

    def restore(self) -> None:
        for live, saved in (*self._attributes, *self._containers):
            live.clear()
            (live.extend if isinstance(live, list) else live.update)(saved)
        for data, value in self._values.values():
            if data.shape == value.shape:
                data.copy_(value)
        for parameter, data, gradient, trainable in self._parameters.values():
            parameter.grad = None
            parameter.data = data
            parameter.grad, parameter.requires_grad = gradient, trainable


def _is_writable(tensor: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.is_inference() or tensor.is_nested:
        return False
    return tensor.layout == torch.strided and not tensor.is_meta and 0 not in tensor.stride()
