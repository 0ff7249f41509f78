"""The test that is running, whose conftest.py files also serve `examine` and `record` inside it.

Every pytest run imports this, so it imports nothing of ours.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pluggy

# Not a context variable, which a thread that the test starts would not see.
_stack: list[tuple[pluggy.PluginManager, Callable[[], Any]]] = []


@contextmanager
def running(manager: pluggy.PluginManager, relay: Callable[[], Any]) -> Iterator[None]:
    """`relay` gives the hooks of `manager` that apply to the test's folder."""
    _stack.append((manager, relay))
    try:
        yield
    finally:
        _stack.pop()


def current() -> tuple[pluggy.PluginManager, Callable[[], Any]] | None:
    return _stack[-1] if _stack else None
