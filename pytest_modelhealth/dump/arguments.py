"""Checking the arguments of a query. This module imports no numpy."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral

from pytest_modelhealth.errors import ArgumentError, ModelHealthError

Numbers = int | Iterable[int] | None

_BY_STACK = {"node_name": False, "name": False, "code_stack": True, "stack": True}
_LISTED = 12


def numbers(name: str, given: Numbers) -> set[int] | None:
    if given is None:
        return None
    several = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(one, Integral) and not isinstance(one, bool) for one in several):
        raise ArgumentError(f"{name}={given!r:.80} is not valid: pass an int, a list or None.")
    return set(map(int, several))


def among(name: str, given: Numbers, recorded: Sequence[int]) -> list[int]:
    """The given numbers in order, or all the recorded ones for None."""
    wanted = numbers(name, given)
    if wanted is None:
        return list(recorded)
    if absent := sorted(wanted.difference(recorded)):
        raise ModelHealthError(
            f"{name} {abridged(absent)} were not recorded. "
            f"The dump has {name} {abridged(recorded)}."
        )
    return sorted(wanted)


def abridged(values: Sequence[int]) -> str:
    shown = [*values[: _LISTED - 1], "...", values[-1]] if len(values) > _LISTED else values
    return f"[{', '.join(map(str, shown))}]"


def by_stack(select_by: str, match_target: str | None) -> bool:
    """Whether a query looks at source lines rather than at names."""
    name, choice = (
        ("select_by", select_by) if match_target is None else ("match_target", match_target)
    )
    if not isinstance(choice, str) or choice not in _BY_STACK:
        raise ArgumentError(
            f"{name}={choice!r:.80} is not valid: choose from {', '.join(map(repr, _BY_STACK))}."
        )
    return _BY_STACK[choice]


def matcher(query: str, use_regex: bool, case_sensitive: bool) -> Callable[[str], object]:
    """A substring test, or `re.search`."""
    if not isinstance(query, str):
        raise ArgumentError(f"query_string must be a str, not {query!r:.80}.")
    try:
        flags = 0 if case_sensitive else re.IGNORECASE
        return re.compile(query if use_regex else re.escape(query), flags).search
    except re.error as error:
        position = error.pos or 0
        raise ModelHealthError(
            f"Invalid regular expression '{query}': {error.msg} at position {position}.\n"
            f"  {query}\n  {' ' * position}^\n"
            r"In a regex, '.*' matches any text and '\.(weight|bias)$' picks the parameters."
        ) from None
