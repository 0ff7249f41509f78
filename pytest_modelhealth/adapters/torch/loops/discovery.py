"""Finds the models that a program trains, and the names that it has for them."""

from __future__ import annotations

import dis
import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, pairwise
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.tensors.state import MOST_OBJECTS, is_users_module
from pytest_modelhealth.adapters.torch.layout import unwrapped
from pytest_modelhealth.adapters.torch.loops.patching import patched
from pytest_modelhealth.errors import ModelHealthError, did_you_mean

_MACHINERY = ("pytest_modelhealth", "_pytest", "pluggy", "logging")
_NOT_THE_PROGRAM = ("torch", *_MACHINERY)
_MOST_ITEMS = 32
_MOST_REFERENTS = 512  # an object with more of them holds data


def parameter_ids(module: nn.Module) -> set[int]:
    return set(map(id, module.parameters()))


def program_frames() -> list[FrameType]:
    """The innermost first."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).split(".")
        if frames and package[:2] == ["pytest_modelhealth", "run"]:
            break  # we called the program, and what lies beyond is the test's
        frames += [] if package[0] in _NOT_THE_PROGRAM else [frame]
        frame = frame.f_back
    return frames


def variables() -> Iterator[tuple[str, Any]]:
    """What the running code refers to by name, the outermost frame first."""
    for frame in reversed(program_frames()):
        used = [name for name in frame.f_code.co_names if name in frame.f_globals]
        local = dict(frame.f_locals)
        owner = local.pop("self", None)
        yield from local.items()
        yield from ((name, frame.f_globals[name]) for name in used)
        with suppress(AttributeError):  # the attributes of a trainer object
            yield from list(object.__getattribute__(owner, "__dict__").items())


def is_never_stepped(optimizer: object) -> bool:
    """Whether the running code has it in a variable that it neither steps nor hands on."""
    uses = [
        following
        for frame in program_frames()
        for name, value in frame.f_locals.items()
        if value is optimizer
        for following in (*_after_loads(frame.f_code, name), "zero_grad")
    ]
    return optimizer is None or (bool(uses) and {None, "step"}.isdisjoint(uses))


def _after_loads(code: CodeType, name: str) -> Iterator[str | None]:
    """The attribute that each use of a variable reads, or None where it is used whole."""
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    for one, following in pairwise(instructions):
        loaded = one.argval if isinstance(one.argval, tuple) else (one.argval,)
        if "LOAD" in one.opname and one.opname != "LOAD_CONST" and name in loaded:
            is_attribute = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and loaded[-1] == name
            yield following.argval if is_attribute else None
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _after_loads(inner, name)


def within_reach(kind: type, *roots: Any) -> list[Any]:
    """The objects of a class that the roots or the running code lead to, the nearest first."""
    frames = program_frames()
    waiting = deque([*roots, *(one for frame in frames for one in frame.f_locals.values())])
    waiting += (one for frame in frames for one in _globals_used(frame.f_code, frame.f_globals))
    seen, left = {}, MOST_OBJECTS
    while waiting:
        if id(one := waiting.popleft()) not in seen:
            seen[id(one)] = one
            if left and (referents := list(filter(gc.is_tracked, _referents(one)))):
                waiting += referents[:_MOST_REFERENTS]
                left -= 1
    return [one for one in seen.values() if issubclass(type(one), kind)]


def _referents(one: Any) -> Iterable[Any]:
    """A library's globals and classes lead to the whole heap, so only the user's are followed."""
    kind = type(one)
    if kind is FunctionType:
        is_users = is_users_module(one.__globals__.get("__name__"))
        named = _globals_used(one.__code__, one.__globals__) if is_users else ()
        return one.__closure__, one.__defaults__, one.__kwdefaults__, *named
    if kind is ModuleType:
        return vars(one).values() if is_users_module(one.__name__) else ()
    if issubclass(kind, type):
        return (*one.__bases__, *vars(one).values()) if is_users_module(one.__module__) else ()
    if issubclass(kind, (torch.Tensor, ModuleType)) or str(kind.__module__).startswith(_MACHINERY):
        return ()
    return gc.get_referents(one)


def _globals_used(code: CodeType, names: dict[str, Any]) -> list[Any]:
    nested = (_globals_used(one, names) for one in code.co_consts if type(one) is CodeType)
    return [*map(names.get, code.co_names), *chain.from_iterable(nested)]


def modules_within_reach(*roots: Any) -> list[nn.Module]:
    modules = {id(one): one for one in within_reach(nn.Module, *roots) if _is_module(one)}
    for module in (waiting := list(modules.values())):
        children = {id(one): one for one in private.children(module).values() if one is not None}
        waiting += [one for key, one in children.items() if key not in modules]
        modules |= children
    return waiting


class NewModules(WeakValueDictionary[int, nn.Module]):
    """The modules that are built, copied or unpickled inside `noted()`, by their ids."""

    @contextmanager
    def noted(self) -> Iterator[None]:
        def noting(method: Any) -> Any:
            def noted(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
                __tracebackhide__ = True
                self[id(module)] = module
                method(module, *args, **kwargs)

            return noted

        with patched(nn.Module, "__init__", noting), patched(nn.Module, "__setstate__", noting):
            yield


def _holders_and_parents(held: set[int], called: nn.Module | None) -> list[nn.Module]:
    modules = modules_within_reach(called)
    if held <= {id(tensor) for one in modules for tensor in private.parameters(one).values()}:
        return modules
    gc.collect()  # a wrapper that was thrown away must not be found
    return [one for one in gc.get_objects() if _is_module(one)]


def find_models(held: set[int], called: nn.Module | None, args: Any) -> list[nn.Module]:
    """The top-most modules that hold these parameters. A parent need never be called."""
    modules = _holders_and_parents(held, called)
    parents: dict[int, list[nn.Module]] = {}
    for module in modules:
        for child in private.children(module).values():
            parents.setdefault(id(child), []).append(module)
    waiting = [
        one for one in modules if not held.isdisjoint(map(id, private.parameters(one).values()))
    ]
    seen, tops = set(map(id, waiting)), []
    while waiting:
        module = waiting.pop(0)
        above = parents.get(id(module), [])
        tops += [] if above else [module]
        waiting += [one for one in above if id(one) not in seen]
        seen.update(map(id, above))
    takes_one_tensor = len(args) == 1 and isinstance(args[0], torch.Tensor)
    named = _variable_names()
    models = [
        unwrapped(top) if top is called and takes_one_tensor else _past_criterion(top, named)
        for top in tops
    ]
    return _distinct(models, held, called)


def _past_criterion(module: nn.Module, named: dict[int, str]) -> nn.Module:
    """The model inside a module that only adds a loss to it."""
    module = unwrapped(module)
    parameters = parameter_ids(module)
    inner = [one for one in map(unwrapped, module.children()) if parameter_ids(one) == parameters]
    if not inner or hasattr(module, "configure_optimizers"):
        return module
    is_criterion = isinstance(module, private.Loss) or id(inner[0]) in named
    return inner[0] if is_criterion else module


def _distinct(models: list[nn.Module], held: set[int], called: nn.Module | None) -> list[nn.Module]:
    """Leave out views of another model, such as a slice of a Sequential or a second wrapper."""

    def claim(model: nn.Module) -> tuple[int, bool, int]:
        is_called = called is not None and model is unwrapped(called)
        parameters = parameter_ids(model)
        return -len(parameters & held), not is_called, len(parameters)

    chosen, covered = set(), set[int]()
    for model in sorted(models, key=claim):
        if not (parameters := parameter_ids(model) & held) <= covered:
            chosen.add(id(model))
            covered |= parameters
    return list({id(model): model for model in models if id(model) in chosen}.values())


def name_models(models: Iterable[nn.Module], taken: Iterable[str] = ()) -> dict[str, nn.Module]:
    """Each goes by its variable, or else by its class."""
    names, result, used = _variable_names(), {}, set(taken)
    for model in map(unwrapped, models):
        name = stem = names.get(id(model), type(model).__name__)
        repeat = 1
        while name in used:
            repeat += 1
            name = f"{stem}_{repeat}"
        used.add(name)
        result[name] = model
    return result


def unnamed(models: list[nn.Module]) -> list[nn.Module]:
    names = _variable_names()
    return [model for model in models if id(model) not in names]


def pick(models: dict[str, nn.Module], component: str) -> dict[str, nn.Module]:
    """The model with this variable, class or path. Empty if there is none."""
    names = {id(value) for name, value in _named_modules() if name == component}
    for name, model in models.items():
        if component == name or id(model) in names:
            return {name: model}
    matches = {
        name: model
        for name, model in models.items()
        if component in (cls.__name__ for cls in type(model).__mro__)
    }
    if len(matches) > 1:
        raise ModelHealthError(
            f"component={component!r} is the class of several models. "
            f"Name one by its variable: {', '.join(matches)}."
        )
    parts = (
        (component, part)
        for model in models.values()
        for path, part in model.named_modules()
        if component in (path, type(part).__name__) or id(part) in names
    )
    return matches or dict([*parts][:1])


def no_such_component(component: str, offered: dict[str, str]) -> ModelHealthError:
    """`offered` maps each model's name to its class's."""
    listed = ", ".join(f"{name} ({cls})" for name, cls in offered.items())
    near = did_you_mean(component, {*offered, *offered.values()})
    return ModelHealthError(
        f"component={component!r} is no model that the program trains.{near} It trains {listed}."
    )


def _named_modules() -> Iterator[tuple[str, nn.Module]]:
    """Variables first, then the items of small lists and dicts: `nets_0`, or the key."""
    found = list(variables())
    for name, value in found.copy():
        if type(value) in (list, tuple, dict) and len(value) <= _MOST_ITEMS:
            numbered = ((f"{name}_{index}", item) for index, item in enumerate(value))
            found += value.items() if isinstance(value, dict) else numbered
    for name, value in found:
        if _is_module(value) and isinstance(name, str) and name.isidentifier():
            yield name, unwrapped(value)


def _variable_names() -> dict[int, str]:
    names: dict[int, str] = {}
    for name, module in _named_modules():
        names.setdefault(id(module), name)
    return names


def _is_module(value: object) -> bool:
    # `isinstance` would ask lazy proxies for their class, and so wake them.
    return issubclass(type(value), nn.Module) and private.CHILDREN in vars(value)
