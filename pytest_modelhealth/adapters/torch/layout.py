"""The modules and parameters of a model under their dump names, free of wrapper prefixes."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.locations import Locator
from pytest_modelhealth.adapters.tensors.sharding import WHOLE, Shard, Sharding
from pytest_modelhealth.adapters.tensors.unpacking import dtype_name
from pytest_modelhealth.dump.names import class_id, join
from pytest_modelhealth.dump.records import Header, Node, Parameter
from pytest_modelhealth.errors import ModelHealthError

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


@dataclass(eq=False, slots=True)
class Layer:
    name: str
    module: nn.Module
    node: Node
    is_stock: bool  # one of torch's own leaves: the calls inside it are not the user's
    tensor_ids: dict[tuple[str, int], int] = field(default_factory=dict)  # by role and slot
    keep: bool = False


@dataclass(eq=False, slots=True)
class Weight:
    name: str
    tensor: nn.Parameter
    info: Parameter
    owner: Layer
    shard: Shard = WHOLE
    tensor_ids: dict[tuple[str, int], int] = field(default_factory=dict)
    keep: bool = False


def unwrapped(module: nn.Module) -> nn.Module:
    children = private.children(module)
    if not children:
        return module
    for name in ("module",) if isinstance(module, _PARALLEL) else private.WRAPPED:
        if name in children and (inner := children[name]) is not None:
            return unwrapped(inner)
    return module


class Layout:
    """One model's place in a header. Its root path is "", unless the dump holds several models."""

    def __init__(self, model: nn.Module, header: Header, locator: Locator, root: str = "") -> None:
        self.model = unwrapped(model)
        self.header = header
        self.locator = locator
        self.root = root
        self.layers: dict[int, Layer] = {}  # by id of the module
        self.weights: dict[str, Weight] = {}  # by name
        self._classes: dict[type, tuple[list[str], str | None]] = {}
        header.run.models[root] = type(self.model).__name__
        self.refresh()

    def modules(self) -> list[nn.Module]:
        return [layer.module for layer in self.layers.values()]

    def trainable(self) -> list[Weight]:
        return [weight for weight in self.weights.values() if weight.tensor.requires_grad]

    @property
    def is_sharded(self) -> bool:
        return any(weight.shard.is_managed for weight in self.weights.values())

    def refresh(self) -> None:
        """Look again, since modules and parameters can appear or be replaced."""
        by_name = {layer.node.name: layer for layer in self.layers.values()}
        self.layers.clear()
        found: dict[object, Weight] = {}
        sharding = Sharding()
        for path, module in _modules(self.model, self.root):
            layer = self.layers.get(id(module))
            if layer is None:
                layer = self.layers[id(module)] = by_name.get(path) or self._new_layer(path, module)
                layer.module = module
            elif path not in layer.node.aliases:
                layer.node.aliases.append(path)
            for name, tensor, shard in sharding.held(module, _own_parameters(module)):
                self._note_parameter(join(path, name), tensor, shard, layer, found)
        self.header.revision += 1

    def _new_layer(self, path: str, module: nn.Module) -> Layer:
        cls = type(module)
        _refuse_keras(module)
        if cls not in self._classes:
            forward = inspect.unwrap(inspect.getattr_static(cls, "forward"))
            self._classes[cls] = list(map(class_id, cls.__mro__)), self.locator.of_function(forward)
        classes, definition = self._classes[cls]
        is_leaf = not private.children(module) or next(_children(module), None) is None
        node = Node(path, classes, self.root, is_leaf=is_leaf, definition=definition)
        self.header.nodes[path] = node
        return Layer(path, module, node, is_stock=is_leaf and definition is None)

    def _note_parameter(
        self,
        name: str,
        tensor: nn.Parameter,
        shard: Shard,
        layer: Layer,
        found: dict[object, Weight],
    ) -> None:
        weight = found.get((id(tensor), shard.index))
        if weight is None:
            if name not in self.weights:
                info = self.header.parameters[name] = Parameter(name, [], "", False)
                self.weights[name] = Weight(name, tensor, info, layer)
            weight = found[id(tensor), shard.index] = self.weights[name]
            weight.tensor, weight.shard = tensor, shard
            if not nn.parameter.is_lazy(tensor):
                shard.describe(weight.info, tensor)
            weight.info.dtype, weight.info.trainable = (
                dtype_name(tensor.dtype),
                tensor.requires_grad,
            )
        elif name not in weight.info.aliases:
            weight.info.aliases.append(name)
        if weight.info.name not in layer.node.parameters:
            layer.node.parameters.append(weight.info.name)


def _refuse_keras(module: nn.Module) -> None:
    """Keras lists a layer's parts where torch does not look, and ignores `train()` and `eval()`."""
    if vars(module).get("_layers") and any(
        base.__module__.startswith("keras.") for base in type(module).__mro__
    ):
        raise ModelHealthError(
            f"{type(module).__name__} is a Keras model, whose layers torch cannot list, so most "
            "checks would see nothing. Keras is not supported: pass a model of torch.nn layers."
        )


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    # A parametrization computes a weight. It is a module, but not a layer.
    for name, child in private.children(module).items():
        if child is not None and name != "parametrizations":
            yield name, child


def _modules(model: nn.Module, root: str) -> Iterator[tuple[str, nn.Module]]:
    """Depth first, under every path, but never round a cycle."""
    waiting: list[tuple[str, nn.Module, tuple[int, ...]]] = [(root, model, ())]
    while waiting:
        path, module, above = waiting.pop()
        module = unwrapped(module)
        if id(module) not in above:
            yield path, module
            if private.children(module):
                above = (*above, id(module))
                waiting += [(join(path, name), one, above) for name, one in _children(module)][::-1]


def _own_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    for name, tensor in private.parameters(module).items():
        if tensor is not None:
            yield name, tensor
    if "parametrizations" in private.children(module):
        yield from module.get_submodule("parametrizations").named_parameters("parametrizations")
