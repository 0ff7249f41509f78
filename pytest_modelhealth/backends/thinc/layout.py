"""The layers and parameters of a Thinc model under their dump names."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from thinc.api import to_numpy

from pytest_modelhealth.backends.locations import Locator
from pytest_modelhealth.backends.tensors.unpacking import to_array
from pytest_modelhealth.backends.thinc.paths import kind_of, named_layers, stock_module
from pytest_modelhealth.backends.thinc.values import Array, as_tensor
from pytest_modelhealth.dump.names import class_id, join
from pytest_modelhealth.dump.records import Header, Node, Parameter


class Param:
    """One of a layer's own parameters."""

    def __init__(self, model: Any, name: str) -> None:
        self.model, self.name = model, name
        self.trainable = True

    def value(self) -> Array | None:
        return _on_host(self.model.maybe_get_param(self.name))

    def gradient(self) -> Array | None:
        return _on_host(self.model.maybe_get_grad(self.name))

    def assign(self, value: Array) -> None:
        dtype = self.model.get_param(self.name).dtype
        self.model.set_param(self.name, self.model.ops.asarray(value, dtype=dtype))

    def clear_gradient(self) -> None:
        # Thinc can only zero a gradient, and then none could be told from a zero one.
        self.model._params._grads.pop((self.model.id, self.name), None)


class WrappedParam(Param):
    """A parameter of a PyTorch module that the layer wraps."""

    def __init__(self, model: Any, name: str, tensor: Any) -> None:
        super().__init__(model, name)
        self.tensor, self.trainable = tensor, tensor.requires_grad

    def value(self) -> Array:
        return to_array(self.tensor)

    def gradient(self) -> Array | None:
        return None if self.tensor.grad is None else to_array(self.tensor.grad)

    def assign(self, value: Array) -> None:
        self.tensor.data = as_tensor(value).to(self.tensor)

    def clear_gradient(self) -> None:
        self.tensor.grad = None


def _on_host(array: Any) -> Array | None:
    return None if array is None else to_numpy(array)


def wrapped_modules(model: Any) -> list[Any]:
    return [shim._model for shim in model.shims if hasattr(shim._model, "named_parameters")]


def params_of(model: Any) -> Iterator[Param]:
    yield from (Param(model, name) for name in model.param_names)
    for module in wrapped_modules(model):
        yield from (WrappedParam(model, name, tensor) for name, tensor in module.named_parameters())


def users_forward(model: Any) -> Any:
    """The layer's forward function, unless it is Thinc's or spaCy's."""
    if stock_module(model) is not None:
        return None
    return inspect.unwrap(getattr(model._func, "func", model._func))


@dataclass(eq=False, slots=True)
class Layer:
    name: str
    model: Any
    node: Node
    tensor_ids: dict[tuple[str, int], int] = field(default_factory=dict)  # by role and slot
    keep: bool = False


@dataclass(eq=False, slots=True)
class Weight:
    name: str
    param: Param
    info: Parameter
    owner: Layer
    tensor_ids: dict[tuple[str, int], int] = field(default_factory=dict)
    keep: bool = False

    def value(self) -> Array:
        value = self.param.value()
        assert value is not None
        return value


class Layout:
    """An initialised model's place in a header. `frozen` holds layers that are not trained."""

    def __init__(
        self, model: Any, header: Header, locator: Locator, frozen: Collection[Any] = ()
    ) -> None:
        self.model, self.header, self.locator = model, header, locator
        self.members = {id(layer) for layer in model.walk()}
        self.layers: dict[int, Layer] = {}  # by id of the Thinc layer
        self.weights: list[Weight] = []
        for path, layer in named_layers(model):
            if known := self.layers.get(id(layer)):
                known.node.aliases.append(path)
                for weight in self.weights_of(known):
                    weight.info.aliases.append(join(path, weight.param.name))
            else:
                self._add(path, layer, trained=layer not in frozen)
        header.revision += 1

    def weights_of(self, layer: Layer) -> list[Weight]:
        return [weight for weight in self.weights if weight.owner is layer]

    def trainable(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.info.trainable]

    def clear_gradients(self) -> None:
        for weight in self.weights:
            weight.param.clear_gradient()

    def _add(self, path: str, model: Any, *, trained: bool) -> None:
        classes = [f"thinc.{kind_of(model)}", *map(class_id, type(model).__mro__)]
        definition = self.locator.of_function(users_forward(model))
        node = Node(path, classes, is_leaf=not model.layers, definition=definition)
        layer = self.layers[id(model)] = Layer(path, model, node)
        self.header.nodes[path] = node
        for param in params_of(model):
            if (value := param.value()) is None:
                continue
            name, trainable = join(path, param.name), trained and param.trainable
            info = Parameter(name, list(value.shape), str(value.dtype), trainable)
            if trainable:
                info.optimizer = info.group = 0
            self.header.parameters[name] = info
            node.parameters.append(name)
            self.weights.append(Weight(name, param, info, layer))
