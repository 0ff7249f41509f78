"""Sees every layer call by wrapping `Model`'s three ways to run, so no model is touched."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from thinc.api import Model

Backprop = Callable[[Any], Any]
Call = Callable[[Any, Any, bool], tuple[Any, Backprop]]  # call(model, X, is_train)
Listener = Callable[[Call], Call]

_METHODS = ("__call__", "begin_update", "predict")
_listeners: list[Listener] = []
_originals: dict[str, Any] = {}


def _install(listeners: list[Listener]) -> None:
    if not _listeners:
        _originals.update({name: vars(Model)[name] for name in _METHODS})
    _listeners[:] = listeners
    call: Call = _originals["__call__"]
    for listener in listeners:
        call = listener(call)
    wrapped = {
        "__call__": lambda model, X, is_train: call(model, X, is_train),
        "begin_update": lambda model, X: call(model, X, True),
        "predict": lambda model, X: call(model, X, False)[0],
    }
    for name, method in (wrapped if listeners else _originals).items():
        setattr(Model, name, method)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _install([*_listeners, listener])
    try:
        yield
    finally:
        _install([other for other in _listeners if other is not listener])
