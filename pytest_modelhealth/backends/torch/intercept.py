"""Sees every module call by wrapping `nn.Module.__call__` while someone listens.

Hooks on the modules would switch off the encoder fast path, break pickling and miss keyword
arguments or exceptions. A wrapper leaves the model itself untouched.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

Call = Callable[..., Any]  # call(module, /, *args, **kwargs)
Listener = Callable[[Call], Call]

_listeners: list[Listener] = []
_plain_call: Call = nn.Module.__call__


def _install(listeners: list[Listener]) -> None:
    global _plain_call
    if not _listeners:
        _plain_call = nn.Module.__call__
    _listeners[:] = listeners
    call = _plain_call
    for listener in listeners:
        call = listener(call)
    nn.Module.__call__ = call  # type: ignore[method-assign]


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Listen beside any others. These blocks need not close in the order they opened."""
    _install([*_listeners, listener])
    try:
        yield
    finally:
        _install([other for other in _listeners if other is not listener])


@contextmanager
def listening_alone(*listeners: Listener) -> Iterator[None]:
    """Hide the calls inside from everyone else, as a probe must from a recorder."""
    others = list(_listeners)
    _install(list(listeners))
    try:
        yield
    finally:
        _install(others)
