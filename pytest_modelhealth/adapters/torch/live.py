"""A torch model's modules as `LiveLayer`s."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from torch import nn

from pytest_modelhealth.adapters.locations import Locator
from pytest_modelhealth.adapters.tensors.unpacking import to_array
from pytest_modelhealth.adapters.torch.layout import Layer, Layout
from pytest_modelhealth.dump.records import Header
from pytest_modelhealth.errors import ModelHealthError

_PLAIN = (bool, int, float, str, tuple, type(None))


class TorchLayer:
    def __init__(self, layer: Layer) -> None:
        self._module = layer.module
        self.paths = [layer.node.name, *layer.node.aliases]
        self.kind = layer.node.class_name
        self.forward = inspect.unwrap(inspect.getattr_static(type(layer.module), "forward"))
        self.is_stock = layer.node.definition is None

    def dimensions(self) -> dict[str, Any]:
        return {
            name: None if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
            for name, tensor in self._module.named_parameters(recurse=False)
        }

    def attributes(self) -> dict[str, Any]:
        public = ((name, value) for name, value in vars(self._module).items() if name[0] != "_")
        return {name: value for name, value in public if isinstance(value, _PLAIN)}

    def parameters(self) -> dict[str, NDArray[Any] | None]:
        return {
            name: None if nn.parameter.is_lazy(tensor) else to_array(tensor)
            for name, tensor in self._module.named_parameters(recurse=False)
        }

    def gradients(self) -> dict[str, NDArray[Any] | None]:
        return {
            name: None if tensor.grad is None else to_array(tensor.grad)
            for name, tensor in self._module.named_parameters(recurse=False)
        }

    @contextmanager
    def watched(self, enter: Callable[[], None], leave: Callable[[], None]) -> Iterator[None]:
        with (
            self._module.register_forward_pre_hook(lambda *_: enter()),
            self._module.register_forward_hook(lambda *_: leave(), always_call=True),
        ):
            yield


def torch_layers(model: Any) -> Iterator[TorchLayer]:
    if not isinstance(model, nn.Module):
        raise ModelHealthError(
            f"Only torch and Thinc models can be looked into, and this is {type(model).__name__}."
        )
    header = Header()
    return map(TorchLayer, Layout(model, header, Locator(Path.cwd(), header)).layers.values())
