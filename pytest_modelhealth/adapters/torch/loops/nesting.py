"""The `for` loops that the program is in just now, and how many rounds each is going to make."""

from __future__ import annotations

import ast
import linecache
import operator
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from inspect import getattr_static
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from pytest_modelhealth.adapters.torch.loops.discovery import program_frames

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


class ForLoop(NamedTuple):
    rounds: int | None
    position: int | None  # the value of its variable, if that is a number
    may_end_early: bool


def enclosing_loops() -> Iterator[ForLoop]:
    """The innermost first. Python hides a loop's iterator, so this reads the source."""
    for frame in program_frames():
        code, names = frame.f_code, ChainMap(dict(frame.f_locals), frame.f_globals)
        if "-packages" in code.co_filename:
            continue
        source = "".join(linecache.getlines(code.co_filename, frame.f_globals))
        for loop in _loops_in(source):
            if code.co_firstlineno <= loop.lineno < frame.f_lineno <= (loop.end_lineno or 0):
                ends = any(isinstance(one, ast.Break | ast.Return) for one in ast.walk(loop))
                if isinstance(loop, ast.While):
                    yield ForLoop(None, None, True)
                else:
                    position = _value(loop.target, names)
                    position = position if type(position) is int else None
                    yield ForLoop(_length(_value(loop.iter, names)), position, ends)


@lru_cache(maxsize=16)
def _loops_in(source: str) -> list[ast.For | ast.While]:
    with suppress(SyntaxError):  # a notebook's cell
        loops = (one for one in ast.walk(ast.parse(source)) if isinstance(one, ast.For | ast.While))
        return sorted(loops, key=lambda loop: -loop.lineno)
    return []


def _length(value: Any) -> int | None:
    if type(value).__module__.startswith("tqdm."):
        value = value.iterable
    with suppress(TypeError):  # a loader of a stream has no length
        return len(value) if isinstance(value, range | list | tuple | DataLoader) else None
    return None


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    """None where it takes more than looking up and counting."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return names.get(name)
        case ast.Attribute(owner, name):
            return getattr_static(_value(owner, names), name, None)
        case ast.Subscript(owner, ast.Constant(key)):
            return table.get(key) if type(table := _value(owner, names)) is dict else None
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            numbers = _counts([left, right], names)
            return _OPERATORS[type(sign)](*numbers) if numbers and numbers[1] else None
        case ast.Call(ast.Name("range" | "trange"), arguments):
            return range(*numbers) if (numbers := _counts(arguments, names)) else None
        case ast.Call(ast.Name("len"), [sized]):
            return _length(_value(sized, names))
        case ast.Call(ast.Name("enumerate" | "tqdm") | ast.Attribute(attr="tqdm"), [inner, *_]):
            return _value(inner, names)
    return None


def _counts(nodes: list[ast.expr], names: Mapping[str, Any]) -> list[int]:
    values = [_value(node, names) for node in nodes]
    return values if all(type(one) is int for one in values) else []
