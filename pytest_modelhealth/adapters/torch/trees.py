"""Find and replace the tensors in nested inputs and outputs.

Both walks read containers through `_container`, so they meet the same tensors in the same order.
Anything that is not a known container, such as a module or a key-value cache, is opaque.
"""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.nn.utils.rnn import PackedSequence


def tensors_in(obj: Any) -> list[Tensor]:
    """Every tensor in `obj`, depth first. One that stands in two places is listed twice."""
    if isinstance(obj, Tensor):
        return [obj]
    found: list[Tensor] = []
    if type(obj) is tuple:  # the arguments of each module call
        for item in obj:
            if isinstance(item, Tensor):
                found.append(item)
            elif item is not None:
                _collect(item, found, (id(obj),))
    else:
        _collect(obj, found, ())
    return found


def map_tensors(fn: Callable[[Tensor], Any], obj: Any) -> Any:
    """`obj` with `fn` applied to each tensor. Containers that hold a tensor are new objects."""
    return _map(fn, obj, ())


def copied(value: Any) -> Any:
    """Clones outside any graph, in which a tensor that stood in two places still does."""
    clones: dict[int, Tensor] = {}

    def clone(tensor: Tensor) -> Tensor:
        if id(tensor) not in clones:
            clones[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return clones[id(tensor)]

    return map_tensors(clone, value)


def field(output: Any, key: str | int) -> Any:
    """The part of the output under a key, an attribute or an index, or None."""
    if isinstance(output, Tensor):
        return None
    if isinstance(key, str):
        return output.get(key) if isinstance(output, Mapping) else getattr(output, key, None)
    if isinstance(output, Mapping):
        return output[key] if key in output else field(tuple(output.values()), key)
    is_there = isinstance(output, tuple | list) and -len(output) <= key < len(output)
    return output[key] if is_there else None


def _collect(obj: Any, found: list[Tensor], parents: tuple[int, ...]) -> None:
    container = _container(type(obj))  # type: ignore[arg-type]
    if container is None or id(obj) in parents:
        return
    parents = (*parents, id(obj))
    for _, child in container.children(obj):
        if isinstance(child, Tensor):
            found.append(child)
        else:
            _collect(child, found, parents)


def _map(fn: Callable[[Tensor], Any], obj: Any, parents: tuple[int, ...]) -> Any:
    if isinstance(obj, Tensor):
        return fn(obj)
    container = _container(type(obj))  # type: ignore[arg-type]
    if container is None or id(obj) in parents:
        return obj
    parents = (*parents, id(obj))
    changes = {}
    for key, child in list(container.children(obj)):
        mapped = _map(fn, child, parents)
        if mapped is not child or isinstance(child, Tensor):
            changes[key] = mapped
    return container.replace(obj, changes) if changes else obj


class _Container(NamedTuple):
    children: Callable[[Any], Iterable[tuple[Any, Any]]]
    replace: Callable[[Any, dict[Any, Any]], Any]  # a copy, with these children changed


@lru_cache(maxsize=1024)
def _container(kind: type) -> _Container | None:
    if issubclass(kind, nn.Module):
        return None
    if issubclass(kind, PackedSequence):
        return _Container(lambda packed: [(0, packed.data)], _replace_in_tuple)
    if issubclass(kind, tuple):
        return _Container(enumerate, _replace_in_tuple)
    if issubclass(kind, list):
        return _Container(enumerate, _replace_items)
    if issubclass(kind, Mapping):
        return _Container(lambda mapping: mapping.items(), _replace_in_mapping)
    if dataclasses.is_dataclass(kind):
        return _Container(_fields, _replace_attributes)
    if issubclass(kind, SimpleNamespace | Distribution | Transform):
        return _Container(_attributes, _replace_attributes)
    if any(base.__module__ == "torch_geometric.data.data" for base in kind.__mro__):
        return _Container(_graph_fields, _replace_in_graph)
    return None


def _attributes(obj: Any) -> Iterable[tuple[str, Any]]:
    return list(vars(obj).items())


def _fields(obj: Any) -> list[tuple[str, Any]]:
    return [(one.name, getattr(obj, one.name, None)) for one in dataclasses.fields(obj)]


def _graph_fields(graph: Any) -> list[tuple[tuple[int, str], Any]]:
    return [
        ((index, key), value)
        for index, store in enumerate(graph.stores)
        for key, value in store.items()
    ]


def _replace_in_tuple(obj: Any, changes: dict[int, Any]) -> Any:
    items = [changes.get(index, item) for index, item in enumerate(obj)]
    return obj._make(items) if hasattr(obj, "_make") else type(obj)(items)


def _replace_items(obj: Any, changes: dict[Any, Any]) -> Any:
    result = copy.copy(obj)
    for key, value in changes.items():
        result[key] = value
    return result


def _replace_in_mapping(obj: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(obj, dict | UserDict):
        return _replace_items(obj, changes)
    # A shallow copy of any other mapping may share its storage with the original.
    items = {**obj, **changes}
    try:
        return type(obj)(items)
    except TypeError:
        if not isinstance(obj, MutableMapping):
            return items
        shared = {id(value): value for value in obj.values()}
        result = copy.deepcopy(obj, shared)
        result.update(changes)
        return result


def _replace_attributes(obj: Any, changes: dict[str, Any]) -> Any:
    result = copy.copy(obj)
    for name, value in changes.items():
        object.__setattr__(result, name, value)  # frozen dataclasses too
    return result


def _replace_in_graph(graph: Any, changes: dict[tuple[int, str], Any]) -> Any:
    result = copy.copy(graph)
    for (index, key), value in changes.items():
        result.stores[index][key] = value
    return result
