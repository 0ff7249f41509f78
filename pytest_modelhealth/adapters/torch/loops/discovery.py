"""Finds the models that a program trains, and the names that it has for them."""

from __future__ import annotations

import dis
import gc
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from pytest_modelhealth.adapters.torch.layout import unwrapped
from pytest_modelhealth.errors import ModelHealthError, did_you_mean

_NOT_THE_PROGRAM = ("torch", "pytest_modelhealth", "_pytest", "pluggy")
_MOST_ITEMS = 32


def parameter_ids(module: nn.Module) -> set[int]:
    return set(map(id, module.parameters()))


def _program_frames() -> list[FrameType]:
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
    for frame in reversed(_program_frames()):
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
        for frame in _program_frames()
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


def live_modules() -> list[nn.Module]:
    return [one for one in gc.get_objects() if _is_module(one)]


def find_models(held: set[int], called: nn.Module | None, args: Any) -> list[nn.Module]:
    """The top-most modules that hold these parameters. A parent need never be called."""
    modules = live_modules()
    parents: dict[int, list[nn.Module]] = {}
    for module in modules:
        for child in module._modules.values():
            parents.setdefault(id(child), []).append(module)
    waiting = [one for one in modules if not held.isdisjoint(map(id, one._parameters.values()))]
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
    is_criterion = isinstance(module, nn.modules.loss._Loss) or id(inner[0]) in named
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
    return issubclass(type(value), nn.Module) and "_modules" in vars(value)
