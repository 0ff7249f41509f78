"""Which steps of a loop are recorded."""

from __future__ import annotations

import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from pytest_modelhealth.errors import ArgumentError


class Steps:
    """A count, a list of steps, or ranges such as "0|5-8". None and "all" mean every step."""

    def __init__(self, given: Any) -> None:
        is_all = given is None or (isinstance(given, str) and given == "all")
        self._spans = None if is_all else _spans(given)
        if self._spans is not None and not (self._spans and all(self._spans)):
            raise ArgumentError(
                f"steps={given!r:.80} is not valid: pass a count of 1 or more, a list of steps "
                "from 0 up, or ranges such as '0|5-8'."
            )
        self.end = None if self._spans is None else max(span.stop for span in self._spans)

    def __contains__(self, step: int) -> bool:
        return self._spans is None or any(step in span for span in self._spans)


def _spans(given: Any) -> list[range]:
    """What is not valid gives an empty range."""
    if isinstance(given, str):
        found = [re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", one) for one in given.split("|")]
        return [range(int(m[1]), int(m[2] or m[1]) + 1) if m else range(0) for m in found]
    if isinstance(given, range) and given.step > 0 and given.start >= 0:
        return [given]
    if isinstance(given, Iterable):
        return [range(one, one + 1) if _is_index(one) else range(0) for one in given]
    return [range(given)] if _is_index(given) else []


def _is_index(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0
