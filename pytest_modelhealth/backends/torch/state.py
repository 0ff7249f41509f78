"""Puts a model back as it was, after a probe or after a run on the user's own instance."""

from __future__ import annotations

import random
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from itertools import chain, count, cycle
from operator import is_
from types import GeneratorType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pytest_modelhealth.backends.tensors.unpacking import PLAIN, has_values
from pytest_modelhealth.backends.torch.holdings import CONTAINERS, MISSING, Variable, holdings
from pytest_modelhealth.backends.torch.modes import OperationMode, by_name, unobserved

# Up to this many bytes, copying all tensors is cheaper than watching each operation for writes.
COPIED_AT_ONCE = 32 << 20
_SMALL = 64 << 10  # always copied: batch normalisation writes its statistics without saying so
_ARRAY_BYTES = 128 << 20  # writes to a numpy array cannot be watched, and more is a data set
_ITERATORS = {
    GeneratorType,
    chain,
    count,
    cycle,
    *map(type, (iter([0]), iter((0,)), iter(range(1)))),
}
_GLOBAL_GENERATORS = (random._inst, np.random.mtrand._rand, torch.default_generator)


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
    """All that a model holds: attributes, containers, helper objects, generators and tensors.

    Taking the state also sets the gradients aside, so that a backward pass starts from none.
    A large model's weights are copied only as they are about to be written, inside `guarded()`.
    """

    def __init__(self, model: nn.Module, *, through_code: bool = False) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._variables: list[tuple[Variable, Any]] = []
        self._undo: list[Callable[[], Any]] = []
        self._tensors: list[_Saved] = []
        self._uncopied: dict[int, list[_Saved]] = {}  # by storage
        self._room_for_arrays = _ARRAY_BYTES
        with unobserved():
            for one in list(holdings(model, through_code=through_code)):
                self._note(one)
            self._copy_or_defer()

    def _note(self, one: Any) -> None:
        kind = type(one)
        if issubclass(kind, dict):
            if not _ITERATORS.isdisjoint(map(type, dict.values(one))):
                self._lend_iterators(one)
            self._containers.append((one, _entries(one)))
        elif issubclass(kind, Tensor):
            if nn.parameter.is_lazy(one) or (one.is_leaf and not one.is_inference()):
                self._tensors.append(_Saved(one))
        elif issubclass(kind, CONTAINERS):
            self._containers.append((one, list(one)))
        elif kind is Variable:
            self._variables.append((one, one.get()))
        elif kind is np.ndarray and one.flags.writeable and one.nbytes <= self._room_for_arrays:
            self._room_for_arrays -= one.nbytes
            self._undo.append(partial(np.copyto, one, one.copy()))
        elif undo := _rewinding(one):
            self._undo.append(undo)

    def _lend_iterators(self, holder: dict[Any, Any]) -> None:
        """An iterator cannot be wound back, so what was drawn from it goes before it."""

        def lend(key: Any, iterator: Iterator[Any]) -> None:
            drawn: list[Any] = []
            holder[key] = (drawn.append(item) or item for item in iterator)  # type: ignore[func-returns-value]
            self._undo.append(
                lambda: holder.update({key: chain(drawn, iterator) if drawn else iterator})
            )

        for key, value in list(holder.items()):
            if type(value) in _ITERATORS:
                lend(key, value)

    def _copy_or_defer(self) -> None:
        writable = [saved for saved in self._tensors if saved.size]
        is_small = sum(saved.size for saved in writable) <= COPIED_AT_ONCE
        for saved in writable:
            if is_small or saved.size <= _SMALL or type(saved.data) is not Tensor:
                saved.copy()
            else:
                self._uncopied.setdefault(_storage(saved.data), []).append(saved)

    def copy_trainable(self) -> None:
        """Copy at once the weights that training is going to write."""
        for storage, sharers in list(self._uncopied.items()):
            if any(saved.tensor.requires_grad for saved in sharers):
                self._copy_storage(storage)

    def guarded(self) -> AbstractContextManager[Any]:
        return OperationMode(self._copy_and_run) if self._uncopied else nullcontext()

    def _copy_and_run(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        for name in _written(operation):
            value = by_name(operation, args, kwargs)[name]
            for tensor in value if isinstance(value, list | tuple) else [value]:
                if type(tensor) in PLAIN and tensor.layout == torch.strided:
                    self._copy_storage(_storage(tensor))
        return operation(*args, **kwargs)

    def _copy_storage(self, storage: int) -> None:
        for saved in self._uncopied.pop(storage, ()):
            saved.copy()

    def has_changed(self) -> bool:
        """Whether a pass has left anything behind, its mode apart."""
        with unobserved():
            return (
                any(_differs(live, saved, apart="training") for live, saved in self._containers)
                or any(variable.get() is not value for variable, value in self._variables)
                or any(saved.has_changed() for saved in self._tensors)
            )

    def restore(self) -> None:
        """Only what changed is written, since another thread may be reading the rest."""
        with unobserved():
            for live, saved in self._containers:
                if _differs(live, saved):
                    _refill(live, saved)
            for variable, value in self._variables:
                if value is not MISSING and variable.get() is not value:
                    variable.set(value)
            for undo in self._undo:
                undo()
            for tensor in self._tensors:
                tensor.restore()


class _Saved:
    """A tensor's memory, gradient and version, and on request its values."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.data = tensor, tensor.data
        self.size = tensor.nbytes if _is_writable(tensor) else 0
        self._gradient, self._is_trainable = tensor.grad, tensor.requires_grad
        self._version = tensor._version
        self._version_keeper = torch.autograd._unsafe_preserve_version_counter(tensor)
        self._values: Tensor | None = None
        if self._gradient is not None:
            tensor.grad = None

    def copy(self) -> None:
        self._values = self.data.clone()

    def has_changed(self) -> bool:
        return self.tensor._version != self._version or self._was_written()

    def _was_written(self) -> bool:
        """A write through `.data` leaves the version as it was."""
        if self._values is None:
            return False
        return type(self.data) is not Tensor or not torch.equal(self.data, self._values)

    def restore(self) -> None:
        tensor = self.tensor
        if self._values is not None and self._was_written():
            self.data.copy_(self._values)
        if tensor.is_leaf and (self.size or isinstance(tensor, nn.Parameter)):
            tensor.grad = None
            tensor.data = self.data
            tensor.grad, tensor.requires_grad = self._gradient, self._is_trainable
        if tensor._version != self._version:  # a graph of the user's may still need the tensor
            self._version_keeper.__exit__()


def _rewinding(one: Any) -> Callable[[], Any] | None:
    """For a random generator of the model's own."""
    kind = type(one)
    if any(one is generator for generator in _GLOBAL_GENERATORS):
        return None
    if issubclass(kind, torch.Generator | np.random.RandomState):
        return partial(one.set_state, one.get_state())
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return partial(one.setstate, one.getstate())
    if issubclass(kind, np.random.Generator):
        return partial(setattr, one.bit_generator, "state", one.bit_generator.state)
    return None


def _entries(mapping: dict[Any, Any]) -> dict[Any, Any]:
    """Past a subclass's own methods, which may load its values lazily."""
    if type(mapping) is dict:
        return mapping.copy()
    return dict((OrderedDict if isinstance(mapping, OrderedDict) else dict).items(mapping))


def _differs(live: Any, saved: Any, apart: str | None = None) -> bool:
    if len(live) != len(saved):
        return True
    if not isinstance(saved, dict):
        return not all(map(is_, live, saved))
    live = live if type(live) is dict else _entries(live)
    if all(map(is_, live.values(), saved.values())):
        return not all(map(is_, live.keys(), saved))
    return apart is None or any(
        live.get(key, MISSING) is not value for key, value in saved.items() if key != apart
    )


def _refill(live: Any, saved: Any) -> None:
    if not isinstance(live, dict):
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(saved)
        return
    for key in [key for key in live if key not in saved]:
        del live[key]
    if not all(map(is_, live, saved)):  # their order has changed
        live.clear()
    for key, value in saved.items():
        if dict.get(live, key, MISSING) is not value:
            live[key] = value


@lru_cache(maxsize=4096)
def _written(operation: Any) -> list[str]:
    arguments = operation._schema.arguments
    return [one.name for one in arguments if one.alias_info and one.alias_info.is_write]


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _is_writable(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.is_nested or tensor.is_meta:
        return False
    if isinstance(tensor, nn.Parameter) and type(tensor.data) is not Tensor:
        return tensor.requires_grad  # a frozen one is quantised, and may refuse to be copied
    return tensor.layout == torch.strided and 0 not in tensor.stride() and has_values(tensor)
