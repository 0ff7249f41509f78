"""Dataclasses to JSON and back, checked against their annotations."""

from __future__ import annotations

import dataclasses
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
_Decoder = Callable[[Any], Any]


class SchemaError(ValueError):
    """The data does not have the form that the annotations ask for."""


def plain(value: Any) -> Any:
    """For `json.dumps(default=...)`: a dataclass as a mapping, numpy values as Python's."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"A dump holds plain data only, not {value!r:.80}.")


def decode(cls: type[T], data: Any) -> T:
    """Absent fields take their defaults and unknown ones are dropped, so fields can be added."""
    return typing.cast(T, _decoder(typing.cast(Any, cls))(data))


def _expect(data: Any, *kinds: type) -> Any:
    if type(data) not in kinds:
        raise SchemaError(f"{data!r:.40} is not of type {kinds[0].__name__}")
    return data


@cache
def _decoder(annotation: Any) -> _Decoder:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is Any:
        return lambda data: data
    if origin in (types.UnionType, typing.Union):
        convert = _union_decoder([_decoder(one) for one in arguments])
        is_optional = type(None) in arguments
        return lambda data: None if data is None and is_optional else convert(data)
    if origin is dict:
        key, entry = arguments[0], _decoder(arguments[1])
        return lambda data: {key(name): entry(one) for name, one in _expect(data, dict).items()}
    if origin in (list, tuple):
        item = _decoder(arguments[0])
        return lambda data: origin(map(item, _expect(data, list)))
    if annotation is float:
        return lambda data: float(_expect(data, float, int))
    if dataclasses.is_dataclass(annotation):
        return _dataclass_decoder(annotation)
    return lambda data: _expect(data, annotation)


def _union_decoder(choices: list[_Decoder]) -> _Decoder:
    def convert(data: Any) -> Any:
        errors = []
        for choice in choices:
            try:
                return choice(data)
            except SchemaError as error:
                errors.append(str(error))
        raise SchemaError(errors[0])

    return convert


def _dataclass_decoder(cls: Any) -> _Decoder:
    hints = typing.get_type_hints(cls)
    decoders = {field.name: _decoder(hints[field.name]) for field in dataclasses.fields(cls)}

    def convert(data: Any) -> Any:
        arguments = {}
        for name, value in _expect(data, dict).items():
            try:
                if name in decoders:
                    arguments[name] = decoders[name](value)
            except SchemaError as error:
                raise SchemaError(f"{name}: {error}") from None
        try:
            return cls(**arguments)
        except TypeError:
            raise SchemaError(f"a {cls.__name__} lacks one of its fields") from None

    return convert
