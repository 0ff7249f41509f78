"""Puts a model back as it was, after a probe or after a run on the user's own instance."""

from __future__ import annotations

import dis
import random
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from itertools import chain, count, cycle
from operator import is_
from traceback import walk_stack
from types import (
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.tensors.modes import OperationMode, by_name, unobserved
from pytest_modelhealth.adapters.tensors.unpacking import PLAIN, has_values, is_strided

CONTAINERS = (dict, list, set, deque)
MISSING = object()
# Beyond this many objects, beside its modules and weights, what a model refers to is the program.
MOST_OBJECTS = 20_000

_ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes, ModuleType])
_HOOKS = frozenset(name for name in vars(nn.Module()) if "hook" in name)
# Logs, files, queues and the test's machinery are the outside world, which cannot be put back.
_OUTSIDE = sys.stdlib_module_names - {"argparse", "collections", "functools", "types"} | {
    "pytest_modelhealth",
    "_pytest",
    "pluggy",
}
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


class Variable(NamedTuple):
    """A slot, a class attribute, a global or a closure's cell."""

    owner: Any
    name: str

    def get(self) -> Any:
        if isinstance(self.owner, dict | type):
            names = vars(self.owner) if isinstance(self.owner, type) else self.owner
            return names.get(self.name, MISSING)
        try:
            return object.__getattribute__(self.owner, self.name)
        except (AttributeError, ValueError):
            return MISSING

    def set(self, value: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner[self.name] = value
        elif isinstance(self.owner, type):
            setattr(self.owner, self.name, value)
        else:
            object.__setattr__(self.owner, self.name, value)


def holdings(model: nn.Module, *, through_code: bool) -> Iterator[Any]:
    """Each object once, the nearest first, with attributes as their `__dict__` or as `Variable`s.

    `through_code` adds what the user's classes and functions refer to by name.
    """
    waiting, registered, left = deque[Any]([model]), set[int](), MOST_OBJECTS
    seen = {id(one): one for one in _used_by_other_threads()}
    while waiting:
        one = waiting.popleft()
        if id(one) in seen:
            continue
        seen[id(one)] = one
        kind = type(one)  # `isinstance` would wake a lazy proxy
        if issubclass(kind, nn.Module):
            yield (attributes := vars(one))
            for name, value in attributes.items():
                if type(value) in _ATOMS:
                    continue
                if name in _HOOKS:
                    waiting += value.values() if value else ()
                elif name in private.REGISTRIES:
                    yield value
                    parts = [part for _, part in value.items() if part is not None]
                    registered.update(map(id, parts))
                    waiting += parts
                elif type(value) is set and not value:
                    yield value
                else:
                    waiting.append(value)
            if through_code:
                waiting.append(kind)
        elif issubclass(kind, Tensor) and (id(one) in registered or (left := left - 1) > 0):
            yield one
        elif (left := left - 1) > 0:
            yield one
            waiting += _parts(one, through_code)


def _parts(one: Any, through_code: bool) -> Iterable[Any]:
    kind = type(one)
    if kind is Variable:
        return [one.get()]
    if kind is MethodType:
        return one.__self__, one.__func__
    if kind is FunctionType:
        return _named_by(one) if through_code else ()
    if issubclass(kind, type):
        return _class_parts(one) if through_code and is_users_module(one.__module__) else ()
    parts: list[Any] = [one.func, one.args, one.keywords] if issubclass(kind, partial) else []
    if issubclass(kind, (*CONTAINERS, tuple)):
        items = list(dict.values(one) if issubclass(kind, dict) else one)
        parts += () if _ATOMS.issuperset(map(type, items)) else items[:MOST_OBJECTS]
    if (slots := _slots(kind)) is not None:  # type: ignore[arg-type]
        parts += [Variable(one, name) for name in slots]
        parts += [object.__getattribute__(one, "__dict__")] if kind.__dictoffset__ else ()
        parts += [kind] if through_code else ()
    return parts


@lru_cache(maxsize=1024)
def _slots(kind: type) -> tuple[str, ...] | None:
    """None for a class whose objects are not the model's to keep."""
    is_outside = str(kind.__module__).partition(".")[0] in _OUTSIDE
    if is_outside or issubclass(kind, Dataset | DataLoader | ModuleType | threading.Thread):
        return None
    declared = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    members = (item for names in declared for item in names.items())
    return tuple(name for name, member in members if type(member) is MemberDescriptorType)


def _class_parts(cls: type) -> Iterator[Any]:
    yield from cls.__bases__
    for name, value in list(vars(cls).items()):
        if type(value) is FunctionType:
            yield value
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif not name.startswith(("__", "_abc_")):
            yield Variable(cls, name)


def _named_by(function: FunctionType) -> Iterator[Any]:
    yield vars(function).get("__wrapped__")
    if is_users_module(function.__globals__.get("__name__")):
        cells: tuple[CellType, ...] = function.__closure__ or ()
        yield from (Variable(cell, "cell_contents") for cell in cells)
        yield from (Variable(function.__globals__, name) for name in _globals(function.__code__))
        yield function.__defaults__


def is_users_module(module: str | None) -> bool:
    """Not so for installed libraries, whose globals are registries and caches."""
    package = str(module).partition(".")[0]
    if package in _OUTSIDE or package in sys.stdlib_module_names:
        return False
    return "-packages" not in str(getattr(sys.modules.get(package), "__dict__", {}).get("__file__"))


@lru_cache(maxsize=4096)
def _globals(code: CodeType) -> frozenset[str]:
    names = {one.argval for one in dis.get_instructions(code) if one.opname.endswith("_GLOBAL")}
    return frozenset(names).union(*(_globals(c) for c in code.co_consts if type(c) is CodeType))


def _used_by_other_threads() -> Iterator[Any]:
    """Putting these back would undo another thread's work, such as a loader's."""
    for thread, top in sys._current_frames().items():
        for frame, _ in walk_stack(top) if thread != threading.get_ident() else ():
            named = map(frame.f_globals.get, _globals(frame.f_code))
            for one in (*frame.f_locals.values(), *named):
                if not issubclass(type(one), nn.Module | Tensor):
                    yield one


def tensors_of(model: nn.Module) -> list[torch.Tensor]:
    """Each parameter and buffer once, several times faster than torch's named walks."""
    modules, seen = [model], {id(model)}
    found: dict[int, torch.Tensor] = {}
    for module in modules:
        for _, tensor in (*private.parameters(module).items(), *private.buffers(module).items()):
            if tensor is not None:
                found[id(tensor)] = tensor
        for _, child in private.children(module).items():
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
        self._empty: list[Any] = []  # most containers are, and these need no copy
        self._variables: list[tuple[Variable, Any]] = []
        self._undo: list[Callable[[], Any]] = []
        self._tensors: list[_Saved] = []
        self._copies: list[_Copy] = []
        self._uncopied: dict[int, list[_Saved]] = {}  # by storage
        self._room_for_arrays = _ARRAY_BYTES
        with unobserved():
            for one in list(holdings(model, through_code=through_code)):
                self._note(one)
            self._copy_or_defer()

    def _note(self, one: Any) -> None:
        kind = type(one)
        if kind in (dict, set) and not one:
            self._empty.append(one)
        elif issubclass(kind, dict):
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
        alike = defaultdict(list)
        for saved in writable:
            data = saved.data
            if saved.size <= _SMALL and type(data) is Tensor and not data.is_quantized:
                alike[data.device, data.dtype].append(data)
            elif is_small or saved.size <= _SMALL or type(data) is not Tensor:
                self._copies.append(_Copy([data]))
            else:
                self._uncopied.setdefault(_storage(data), []).append(saved)
        self._copies += map(_Copy, alike.values())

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
        self._copies += [_Copy([saved.data]) for saved in self._uncopied.pop(storage, ())]

    def has_changed(self) -> bool:
        """Whether a pass has left anything behind, its mode apart."""
        with unobserved():
            return (
                any(self._empty)
                or any(_differs(live, saved, apart="training") for live, saved in self._containers)
                or any(variable.get() is not value for variable, value in self._variables)
                or any(saved.tensor._version != saved.version for saved in self._tensors)
                or any(copy.was_written() for copy in self._copies)
            )

    def restore(self) -> None:
        """Only what changed is written, since another thread may be reading the rest."""
        with unobserved():
            for live in filter(None, self._empty):
                live.clear()
            for live, saved in self._containers:
                if _differs(live, saved):
                    _refill(live, saved)
            for variable, value in self._variables:
                if value is not MISSING and variable.get() is not value:
                    variable.set(value)
            for undo in self._undo:
                undo()
            for copy in self._copies:
                copy.restore()
            for tensor in self._tensors:
                tensor.restore()


class _Copy:
    """The values of a tensor, or of small ones end to end: a GPU is waited for once for all."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._tensors = tensors
        self._values = tensors[0].clone() if len(tensors) == 1 else self._now()

    def _now(self) -> Tensor:
        tensors = self._tensors
        return tensors[0] if len(tensors) == 1 else torch.cat(list(map(Tensor.flatten, tensors)))

    def was_written(self) -> bool:
        """A write through `.data` leaves the version as it was."""
        now = self._now()
        return type(now) is not Tensor or not torch.equal(now, self._values)

    def restore(self) -> None:
        if not self.was_written():
            return
        if len(self._tensors) == 1:
            self._tensors[0].copy_(self._values)
            return
        parts = self._values.split([tensor.numel() for tensor in self._tensors])
        for tensor, part in zip(self._tensors, parts, strict=True):
            if not torch.equal(tensor, values := part.view(tensor.shape)):
                tensor.copy_(values)


class _Saved:
    """A tensor's memory, gradient and version."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.data = tensor, tensor.data
        self.size = tensor.nbytes if _is_writable(tensor) else 0
        self._gradient, self._is_trainable = tensor.grad, tensor.requires_grad
        self.version = tensor._version
        self._version_keeper = private.version_keeper(tensor)
        if self._gradient is not None:
            tensor.grad = None

    def restore(self) -> None:
        tensor = self.tensor
        if tensor.is_leaf and (self.size or isinstance(tensor, nn.Parameter)):
            tensor.grad = None
            tensor.data = self.data
            tensor.grad, tensor.requires_grad = self._gradient, self._is_trainable
        if tensor._version != self.version:  # a graph of the user's may still need the tensor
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
    if isinstance(saved, dict) and type(live) is not dict:
        live = _entries(live)
    if len(live) != len(saved):
        return True
    if not isinstance(saved, dict):
        return not all(map(is_, live, saved))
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
    for key in [key for key in _entries(live) if key not in saved]:
        del live[key]
    if not all(map(is_, _entries(live), saved)):  # their order has changed
        live.clear()
    for key, value in saved.items():
        if dict.get(live, key, MISSING) is not value:
            live[key] = value


@lru_cache(maxsize=4096)
def _written(operation: Any) -> list[str]:
    arguments = private.schema(operation).arguments
    return [one.name for one in arguments if one.alias_info and one.alias_info.is_write]


def _storage(tensor: Tensor) -> int:
    return int(private.storage_address(tensor.untyped_storage()))


def _is_writable(tensor: Tensor) -> bool:
    if type(tensor) is nn.Parameter and is_strided(tensor) and not tensor.is_meta:
        return 0 not in tensor.stride() and tensor.untyped_storage().nbytes() > 0
    if nn.parameter.is_lazy(tensor) or tensor.is_nested or tensor.is_meta:
        return False
    if isinstance(tensor, nn.Parameter) and type(tensor.data) is not Tensor:
        return tensor.requires_grad  # a frozen one is quantised, and may refuse to be copied
    return tensor.layout == torch.strided and 0 not in tensor.stride() and has_values(tensor)
