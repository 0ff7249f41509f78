"""The layers and parameters of a Thinc model under their dump names, and listening to their calls.

A layer goes by the reference that a model above has to it, such as `tok2vec`, and else
by its kind, numbered where siblings share one. `chain` and the `with_*` adapters only pass data
along, so they add no segment.
"""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from thinc.api import Model, to_numpy

from pytest_modelhealth.adapters.listeners import Call, Listeners
from pytest_modelhealth.adapters.locations import Locator
from pytest_modelhealth.adapters.tensors.unpacking import to_array
from pytest_modelhealth.adapters.thinc.private import drop_gradient, forward_of, wrapped_modules
from pytest_modelhealth.adapters.thinc.values import Array, as_tensor
from pytest_modelhealth.dump.names import class_id, join
from pytest_modelhealth.dump.records import Header, Node, Parameter

_JOINING = {"chain": ">>", "concatenate": "|", "add": "+"}
_ADAPTERS = re.compile(r"(with_\w+|resizable)\(")
Backprop = Callable[[Any], Any]


def stock_module(model: Any) -> str | None:
    """The last part of the module name of a forward function that is Thinc's or spaCy's."""
    module = str(getattr(forward_of(model), "__module__", ""))
    is_stock = module.partition(".")[0] in ("thinc", "spacy", "spacy_legacy")
    return module.rpartition(".")[2] if is_stock else None


def kind_of(model: Any) -> str:
    """`maxout`, `residual`, `chain`: the name without the children's that Thinc writes into it."""
    stock = stock_module(model)
    if stock in _JOINING:
        first = model.layers[0].name if model.layers else ""
        if _JOINING[stock] in model.name or model.name == first:
            return stock
    return _segment(model.name.partition("(")[0])


def named_layers(model: Any) -> Iterator[tuple[str, Any]]:
    """Each layer that has a path, parents first. A shared one comes once for each of its paths."""
    return _below(model, "", {})


def _below(model: Any, path: str, references: dict[int, str]) -> Iterator[tuple[str, Any]]:
    yield path, model
    children = list(_children(model, references))
    totals = Counter(name for name, *_ in children)
    taken = {name for name, total in totals.items() if total == 1}
    for name, child, known in children:
        if totals[name] > 1:
            name = next(n for i in range(len(children)) if (n := f"{name}_{i}") not in taken)
            taken.add(name)
        yield from _below(child, join(path, name), known)


def _children(model: Any, references: dict[int, str]) -> Iterator[tuple[str, Any, dict[int, str]]]:
    own = {id(model.maybe_get_ref(name)): _segment(name) for name in reversed(model.ref_names)}
    # An outer model's name for a layer is the one that its config uses.
    references = own | references
    for child in model.layers:
        if id(child) not in references and _only_passes_data(child):
            yield from _children(child, references)
        else:
            yield references.get(id(child)) or kind_of(child), child, references


def _only_passes_data(model: Any) -> bool:
    if stock_module(model) is None or model.param_names:
        return False
    return kind_of(model) == "chain" or _ADAPTERS.match(model.name) is not None


def _segment(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_") or "layer"


def _shortcuts(call: Call) -> tuple[Call, Call]:
    """`call(model, X, is_train)` returns the output and its `Backprop`."""
    return lambda model, X: call(model, X, True), lambda model, X: call(model, X, False)[0]


listening = Listeners(Model, ("__call__", "begin_update", "predict"), _shortcuts).listening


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
        drop_gradient(self.model, self.name)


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


def is_initialised(model: Any) -> bool:
    declared = [layer.has_param(name) for layer in model.walk() for name in layer.param_names]
    return bool(declared) and all(declared)


def params_of(model: Any) -> Iterator[Param]:
    yield from (Param(model, name) for name in model.param_names)
    for module in wrapped_modules(model):
        yield from (WrappedParam(model, name, tensor) for name, tensor in module.named_parameters())


def users_forward(model: Any) -> Any:
    """The layer's forward function, unless it is Thinc's or spaCy's."""
    if stock_module(model) is not None:
        return None
    return inspect.unwrap(getattr(forward_of(model), "func", forward_of(model)))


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
