"""Building the objects that a config names, by `_target_` or by LightningCLI's `class_path`."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from inspect import Parameter
from types import ModuleType
from typing import Any, get_args

from pytest_modelhealth.errors import (
    ArgumentError,
    ModelHealthError,
    add_note,
    did_you_mean,
    import_extra,
)
from pytest_modelhealth.spec.config.arguments import (
    as_declared,
    check_arguments,
    minding_quotes,
    missing_arguments,
    parameters_of,
    takes_numbers,
    unknown_argument,
)
from pytest_modelhealth.spec.config.tree import clear, copied, key_path, map_leaves

_DIRECTIVES = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_")
_CLASS_PATH_KEYS = ("class_path", "init_args", "dict_kwargs")


class _Section(dict[Any, Any]):
    """A dict with attributes too, as a plain file does not say whether it is meant for Hydra."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def is_call(node: object) -> bool:
    return isinstance(node, Mapping) and ("_target_" in node or "class_path" in node)


def instantiate(node: Any, where: str, *args: Any) -> Any:
    """Build every call in the node, inner ones first. `args` go to the outermost.

    `where` is the node's key path, for messages.
    """
    if is_call(node):
        return _call(node, where, args)
    if isinstance(node, Mapping):
        return _Section({key: instantiate(one, key_path(where, key)) for key, one in node.items()})
    if type(node) in (list, tuple):
        return type(node)(instantiate(one, key_path(where, i)) for i, one in enumerate(node))
    return clear(node)


def function_from(node: Any, where: str) -> Any:
    """A function such as a loss: the one that is named, or the one that the named code returns."""
    node = {"_target_": node} if isinstance(node, str) else node
    if not is_call(node):
        return node
    target = target_of(node, where)
    given = len(node.get("_args_", ()))
    waits = not isinstance(target, type) and missing_arguments(target, given, node)
    return instantiate({**node, "_partial_": True} if waits else node, where)


def target_of(node: Mapping[str, Any], where: str) -> Callable[..., Any]:
    key = "_target_" if "_target_" in node else "class_path"
    where, named = key_path(where, key), clear(node[key])
    target = locate(named, where) if isinstance(named, str) else named
    if not callable(target):
        raise ModelHealthError(f"{where} is {named!r:.80}, which is not a class or a function.")
    return target  # type: ignore[no-any-return]


def locate(dotted: str, where: str) -> Any:
    """Import `package.module.name`. An error in the module's own code keeps its traceback."""
    parts = dotted.strip().replace(":", ".").split(".")
    if not all(part.isidentifier() for part in parts):
        raise ModelHealthError(f"{where} is {dotted!r:.80}. Write it as package.module.Class.")
    found: Any = builtins if len(parts) == 1 and hasattr(builtins, parts[0]) else None
    for count, part in enumerate(parts, start=1):
        if found is not None and hasattr(found, part):
            found = getattr(found, part)
        elif found is None or (isinstance(found, ModuleType) and hasattr(found, "__path__")):
            found = _module(".".join(parts[:count]), found, dotted, where)
        else:
            raise _not_in(found, ".".join(parts[:count]), dotted, where)
    return found


def _module(name: str, package: ModuleType | None, dotted: str, where: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if package is not None and error.name == name:
            raise _not_in(package, name, dotted, where) from None
        advice = "Install it, or pass its folder as user_dir."
        if name == "synthetic":
            advice = f"Write 'pytest_modelhealth.{dotted}'."
        raise ModelHealthError(f"{where}: cannot import {dotted!r}: {error}. {advice}") from None


def _not_in(owner: object, name: str, dotted: str, where: str) -> ModelHealthError:
    parent, _, last = name.rpartition(".")
    near = did_you_mean(last, dir(owner))
    return ModelHealthError(f"{where}: cannot import {dotted!r}: {parent} has no {last!r}.{near}")


def _call(node: Mapping[str, Any], where: str, leading: tuple[Any, ...]) -> Any:
    target = target_of(node, where)
    parameters = parameters_of(target)
    if "_target_" in node:
        args, keywords = _hydra_arguments(node, parameters, where)
    else:
        args, keywords = [], _class_path_arguments(node, parameters, where)
        where = key_path(where, "init_args")
    args = [*leading, *args]
    waits = _flag(node, "_partial_", False) and not leading
    check_arguments(target, args, keywords, where, complete=not waits)
    with minding_quotes(target, args, keywords, where):
        if str(node.get("_convert_")).lower() == "none":
            args = list(map(_as_config, args))
            keywords = {key: _as_config(value) for key, value in keywords.items()}
        return partial(target, *args, **keywords) if waits else _made(target, args, keywords, where)


def _as_config(value: Any) -> Any:
    """A section as Hydra passes it, unless it is told to convert."""
    if type(value) not in (dict, _Section, list):
        return value
    create = import_extra("omegaconf", "hydra").OmegaConf.create
    return create(copied(value), flags={"allow_objects": True})


def _inheriting(value: Any, convert: Any) -> Any:
    """The value, with the outer call's `_convert_` in each call that has none."""
    if is_call(value):
        return {"_convert_": convert, **value} if "_target_" in value else value
    if isinstance(value, Mapping):
        return {key: _inheriting(child, convert) for key, child in value.items()}
    return [_inheriting(one, convert) for one in value] if type(value) is list else value


def _made(target: Callable[..., Any], args: list[Any], keywords: dict[str, Any], where: str) -> Any:
    try:
        return target(*args, **keywords)
    except Exception as error:
        # A target that takes **kwargs passes a wrong one on, to fail further in.
        for key in keywords.keys() - parameters_of(target) if isinstance(error, TypeError) else ():
            if f"unexpected keyword argument {key!r}" in str(error):
                raise unknown_argument(target, key, where) from error
        add_note(error, f"While building {where.rstrip(': ')}")
        raise


def _flag(node: Mapping[str, Any], key: str, default: bool) -> bool:
    return bool(clear(node.get(key, default)))


def _hydra_arguments(
    node: Mapping[str, Any], parameters: Mapping[str, Parameter], where: str
) -> tuple[list[Any], dict[str, Any]]:
    args = node.get("_args_", [])
    if not isinstance(args, list | tuple):
        raise ArgumentError(f"{key_path(where, '_args_')} must be a list of arguments.")
    keywords = {key: value for key, value in node.items() if key not in _DIRECTIVES}
    if not _flag(node, "_recursive_", True):
        return map_leaves(clear, list(args)), map_leaves(clear, keywords)
    if "_convert_" in node:
        args, keywords = _inheriting([list(args), keywords], node["_convert_"])
    return instantiate(list(args), key_path(where, "_args_")), {
        key: _argument(value, parameters.get(key), key_path(where, key))
        for key, value in keywords.items()
    }


def _class_path_arguments(
    node: Mapping[str, Any], parameters: Mapping[str, Parameter], where: str
) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for key, value in node.items():
        if key in _CLASS_PATH_KEYS[1:] and isinstance(value, Mapping | None):
            given.update(value or {})
        elif key not in ("class_path", "_partial_"):
            raise ArgumentError(
                f"{key_path(where, key)} is not valid: arguments are a mapping under init_args."
            )
    where = key_path(where, "init_args")
    return {
        key: _injected(value, parameters.get(key), key_path(where, key))
        for key, value in given.items()
    }


def _argument(value: Any, parameter: Parameter | None, where: str) -> Any:
    if isinstance(value, str | float):
        return as_declared(value, parameter, where)
    if type(value) in (list, tuple) and takes_numbers(parameter):
        items = (_argument(one, parameter, key_path(where, i)) for i, one in enumerate(value))
        return type(value)(items)
    return instantiate(value, where)


def _injected(value: Any, parameter: Parameter | None, where: str) -> Any:
    """LightningCLI hands over a class unbuilt where the parameter asks for a way to build one."""
    annotation = parameter.annotation if parameter else None
    if not any(word in str(annotation) for word in ("Callable", "type[", "Type[")):
        return _argument(value, parameter, where)
    if isinstance(value, str) and "." in value:
        return locate(value, where)
    if is_call(value) and _is_built_later(target_of(value, where), annotation):
        value = {**value, "_partial_": True}
    return _argument(value, parameter, where)


def _is_built_later(target: Any, annotation: Any) -> bool:
    if not isinstance(target, type):
        return False
    returned = get_args(annotation)[-1:]
    is_returned = any(isinstance(one, type) and one in target.__mro__ for one in returned)
    return is_returned or not any("__call__" in vars(base) for base in target.__mro__)
