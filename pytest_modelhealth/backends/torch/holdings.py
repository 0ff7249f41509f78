"""Finds the objects in which a model can keep state from one call to the next."""

from __future__ import annotations

import dis
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from traceback import walk_stack
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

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
                elif name in ("_modules", "_parameters", "_buffers"):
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
