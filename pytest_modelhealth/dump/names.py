"""Dotted paths, tensor names, and the globs that select them. This module imports no numpy."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from pytest_modelhealth.errors import ArgumentError

ACTIVATIONS = ("input", "output", "output_grad")
ROLES = (*ACTIVATIONS, "weight", "grad", "update")


def tensor_name(owner: str, role: str) -> str:
    """`conv1.weight`, `conv1.weight:grad`, `conv1:output`. The owner is a parameter or a node."""
    return owner if role == "weight" else f"{owner}:{role}"


def join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent and child else parent or child


def parent_of(path: str) -> str:
    return path.rpartition(".")[0]


def lineage(path: str) -> Iterator[str]:
    """The path, then each of its ancestors, ending with the root ""."""
    while path:
        yield path
        path = parent_of(path)
    yield ""


def is_under(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(ancestor + ".")


def common_ancestor(paths: Iterable[str]) -> str:
    first, *rest = paths
    return next(a for a in lineage(first) if all(is_under(path, a) for path in rest))


def class_id(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def base_named(value: object, *class_ids: str) -> type | None:
    """The class of that name that the value is an instance of, with no library imported.

    A name also holds where a library was imported twice, as pytester can bring about.
    """
    return next((cls for cls in type(value).__mro__ if class_id(cls) in class_ids), None)


def rank_names(ranks: Sequence[int], total: int) -> str:
    """Such as "ranks 0, 1 and 6 more", given the first few of `total`."""
    more = f" and {total - len(ranks):,} more" if total > len(ranks) else ""
    return f"rank{'s' * (total > 1)} {', '.join(map(str, ranks))}{more}"


def glob_matches(glob: str, path: str) -> bool:
    """`*` stays within one segment; `**` spans any number of them, none included.

    A leading `!` gives every path but those that the rest matches, and those below them.
    """
    if is_exclusion(glob):
        return not any(glob_matches(glob[1:], one) for one in lineage(path))
    return _compile(glob).fullmatch(f".{path}" if path else "") is not None


@lru_cache(maxsize=1024)
def _compile(glob: str) -> re.Pattern[str]:
    def translate(segment: str) -> str:
        if segment == "**":
            return r"(?:\.[^.]*)*"
        return r"\." + re.sub(r"(\\\*)+", "[^.]*", re.escape(segment)).replace(r"\?", "[^.]")

    return re.compile("".join(map(translate, glob.split("."))) if glob else "")


def entries(selector: Any) -> list[Any]:
    """A selector as a flat list."""
    if isinstance(selector, set | frozenset):
        selector = sorted(selector, key=repr)
    if isinstance(selector, list | tuple):
        return [entry for one in selector for entry in entries(one)]
    return [selector]


def is_exclusion(entry: Any) -> bool:
    return isinstance(entry, str) and entry.startswith("!")


def leaves_out(selector: Any, path: str) -> bool:
    """Whether one of the selector's `!` globs names the path or a layer above it."""
    return any(is_exclusion(one) and not glob_matches(one, path) for one in entries(selector))


def covers(selector: Any, path: str) -> bool:
    """Whether the selector picks the path or a layer above it, and does not leave the path out."""
    return not leaves_out(selector, path) and any(selects(selector, a) for a in lineage(path))


def selects(selector: Any, path: str, classes: Sequence[str] = ()) -> bool:
    """Whether a glob, regex, module class, or list of those picks the path.

    `classes` holds the `class_id` of the module at that path and of each of its bases. The `!`
    globs of a list take from what its other entries pick, or from everything if it has no others.
    """
    if isinstance(selector, str):
        return glob_matches(selector, path)
    if isinstance(selector, re.Pattern):
        return selector.search(path) is not None
    if isinstance(selector, type):
        return class_id(selector) in classes
    if isinstance(selector, list | tuple | set | frozenset):
        given = entries(selector)
        picking = [one for one in given if not is_exclusion(one)] or given
        return any(selects(one, path, classes) for one in picking) and not leaves_out(given, path)
    raise ArgumentError(
        f"Layers are selected by a glob such as 'blocks.*', a compiled regex, a module class "
        f"or a list of those, not by {selector!r:.80}."
    )
