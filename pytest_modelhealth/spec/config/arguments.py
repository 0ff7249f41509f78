"""A target's signature as the schema of its config."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from inspect import Parameter
from typing import Any

from pytest_modelhealth.errors import ArgumentError, did_you_mean
from pytest_modelhealth.spec.config.tree import Unclear, clear, key_path, leaves

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_VALUE = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?|true|false", re.IGNORECASE)


def parameters_of(target: Callable[..., Any]) -> dict[str, Parameter]:
    """The named parameters. There are none to be seen in a function written in C."""
    found = _signature(target)
    every = found.parameters.values() if found else ()
    return {one.name: one for one in every if one.kind not in _VARIADIC}


def missing_arguments(
    target: Callable[..., Any], positional: int, keywords: Mapping[str, Any]
) -> list[str]:
    return [
        name
        for position, (name, one) in enumerate(parameters_of(target).items())
        if one.default is one.empty
        and name not in keywords
        and (position >= positional or one.kind is one.KEYWORD_ONLY)
    ]


def check_arguments(
    target: Callable[..., Any],
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    where: str,
    *,
    complete: bool,
) -> None:
    """Refuse a call that the signature would refuse, by its key path."""
    signature, names = _signature(target), parameters_of(target)
    if signature is None:
        return
    title = _title(target)
    takes_any = any(one.kind is one.VAR_KEYWORD for one in signature.parameters.values())
    for key in keywords:
        if not isinstance(key, str) or (key not in names and not takes_any):
            raise unknown_argument(target, key, where)
    if complete and (missing := missing_arguments(target, len(args), keywords)):
        raise ArgumentError(
            f"{key_path(where, missing[0])} is missing: {title} needs {', '.join(missing)}."
        )
    try:
        signature.bind_partial(*args, **keywords)
    except TypeError as error:
        raise ArgumentError(f"{key_path(where, '_args_')} do not fit {title}: {error}.") from None


def unknown_argument(target: Callable[..., Any], key: object, where: str) -> ArgumentError:
    names = parameters_of(target)
    near = did_you_mean(key, names) or (f" It takes: {', '.join(names)}." if names else "")
    return ArgumentError(f"{key_path(where, key)} is not an argument of {_title(target)}.{near}")


def as_declared(value: str | float, parameter: Parameter | None, where: str) -> Any:
    """A value as the type that the parameter declares: "3" or 3.0 for 3, and `no` for False."""
    if isinstance(value, str):
        return _text_as_declared(value, parameter, where)
    wants_integer = parameter is not None and parameter.annotation in (int, "int")
    return int(value) if wants_integer and value.is_integer() else value


def _text_as_declared(text: str, parameter: Parameter | None, where: str) -> Any:
    kinds, word = declared_kinds(parameter), text.strip().lower()
    if kinds == {"bool"} and word in _BOOLEANS:
        return as_boolean(text)
    if kinds == {"str"} and word in _BOOLEANS:
        return str(text)
    if isinstance(text, Unclear) or not takes_numbers(parameter):
        return clear(text)
    if re.fullmatch(r"\([-+\d.e_ ]+,[-+\d.e_, ]*\)", word):
        raise ArgumentError(f"{where} is the text {text!r:.60}. Write a list: [{word[1:-1]}].")
    if re.fullmatch(r"[-+]?\d+,\d+", word):
        raise ArgumentError(f"{where} is {text!r}. Write a number with a point and no comma.")
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    if parameter is not None and parameter.annotation in (int, float, "int", "float"):
        raise ArgumentError(f"{where} is {text!r:.60}, but it must be a number.")
    return text


def as_boolean(text: str) -> bool | str:
    """The boolean that the text spells, or the text."""
    return _BOOLEANS.get(text.strip().lower(), text)


def takes_numbers(parameter: Parameter | None) -> bool:
    kinds = declared_kinds(parameter)
    return bool(kinds) and kinds <= {"int", "float"}


def declared_kinds(parameter: Parameter | None) -> set[str]:
    if parameter is None:
        return set()
    if parameter.annotation is parameter.empty:
        return {type(parameter.default).__name__} & {"bool", "int", "float", "str"}
    return set(re.findall(r"\b(?:bool|int|float|str|Literal|Any)\b", str(parameter.annotation)))


def _title(target: Callable[..., Any]) -> str:
    return str(getattr(target, "__name__", "its target"))


def _signature(target: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(target)
    except (TypeError, ValueError):
        return None


@contextmanager
def minding_quotes(
    target: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any], where: str
) -> Iterator[None]:
    """Around the call. Such text stays text, as in Hydra, but the user is told."""
    doubts = " ".join(_doubts(target, args, keywords, where))
    advice = "If text is not meant, remove the quotes. If it is, annotate the parameter as str."
    try:
        yield
    except TypeError as error:
        if doubts:
            raise ArgumentError(f"{doubts} {advice}") from error
        raise
    if doubts:
        warnings.warn(f"{doubts} {advice}", stacklevel=1)


def _doubts(
    target: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any], where: str
) -> Iterator[str]:
    parameters = parameters_of(target)
    by_position = dict(enumerate(parameters.values()))
    given = [(f"_args_.{i}", value, by_position.get(i)) for i, value in enumerate(args)]
    given += [(key, value, parameters.get(key)) for key, value in keywords.items()]
    for key, value, parameter in given:
        texts = [one for one in leaves(value) if isinstance(one, str) and _VALUE.fullmatch(one)]
        if texts and not declared_kinds(parameter) & {"str", "Literal"}:
            yield f"{key_path(where, key)} holds {texts[0]!r}, which is passed as text."
