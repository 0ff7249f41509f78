"""A parsed config: nested mappings and lists, some of whose values cannot be trusted."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pytest_modelhealth.errors import ModelHealthError

MAX_DEPTH = 64
MAX_VALUES = 200_000
TOO_DEEP = f"the config is nested more than {MAX_DEPTH} levels deep, which is the limit."


class Unclear(str):
    """A value with no single reading, as it was written.

    It is an error only once it is used, so the rest of a production config can hold anything.
    """

    problem: str

    @classmethod
    def because(cls, text: str, problem: str) -> Unclear:
        value = cls(text)
        value.problem = problem
        return value


def clear(value: Any) -> Any:
    """The value itself, unless it is unclear."""
    if isinstance(value, Unclear):
        raise ModelHealthError(value.problem)
    return value


def children(node: Any) -> list[tuple[Any, Any]]:
    if isinstance(node, Mapping):
        return list(node.items())
    return list(enumerate(node)) if type(node) in (list, tuple) else []


def leaves(node: Any) -> Iterator[Any]:
    yield from (leaf for _, child in children(node) for leaf in leaves(child))
    if not children(node):
        yield node


def nodes_where(is_wanted: Callable[[Any], bool], node: Any, where: str = "") -> dict[str, Any]:
    """The wanted nodes by their dotted keys, outer ones first."""
    found = {where: node} if is_wanted(node) else {}
    for key, child in children(node):
        found |= nodes_where(is_wanted, child, key_path(where, key))
    return found


def map_leaves(change: Callable[[Any], Any], node: Any) -> Any:
    """A copy of the containers, with each value in them changed."""
    if isinstance(node, Mapping):
        return {key: map_leaves(change, child) for key, child in node.items()}
    if type(node) in (list, tuple):
        return type(node)(map_leaves(change, child) for child in node)
    return change(node)


def copied(node: Any) -> Any:
    return map_leaves(lambda leaf: leaf, node)


def check_size(tree: Any, name: str) -> None:
    """Refuse a tree that is too deep or too large to walk, or that contains itself."""
    level, count = [tree], 0
    for _ in range(MAX_DEPTH + 1):
        below = []
        for node in level:
            below += [child for _, child in children(node)]
            if count + len(below) > MAX_VALUES:
                raise ModelHealthError(
                    f"{name}: the config holds more than {MAX_VALUES:,} values, which is the limit."
                )
        level, count = below, count + len(below)
    if level:
        raise ModelHealthError(f"{name}: {TOO_DEEP}")


def key_path(where: str, key: object) -> str:
    """`where`, one key further down. A path starts as "" or as "FILE: "."""
    return f"{where}.{key}" if where and not where.endswith(" ") else f"{where}{key}"
