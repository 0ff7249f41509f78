"""Who is listening to a framework's layer calls. A listener wraps a call in another."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Call = Callable[..., Any]
Listener = Callable[[Call], Call]


class Listeners:
    """Patches `methods` of the class while anyone listens, and then puts them back.

    The first of them is what listeners wrap. `derive` makes the others from the wrapped one.
    """

    def __init__(
        self,
        cls: type,
        methods: tuple[str, ...],
        derive: Callable[[Call], tuple[Call, ...]] = lambda call: (),
    ) -> None:
        self._cls, self._methods, self._derive = cls, methods, derive
        self._listeners: list[Listener] = []
        self._originals: tuple[Call, ...] = ()

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Listen beside any others. These blocks need not close in the order they opened."""
        self._install([*self._listeners, listener])
        try:
            yield
        finally:
            self._install([other for other in self._listeners if other is not listener])

    @contextmanager
    def listening_alone(self, listener: Listener) -> Iterator[None]:
        """Hide the calls inside from everyone else, as a probe must from a recorder."""
        others = self._listeners
        self._install([listener])
        try:
            yield
        finally:
            self._install(others)

    def _install(self, listeners: list[Listener]) -> None:
        if not self._listeners:
            self._originals = tuple(vars(self._cls)[name] for name in self._methods)
        self._listeners, call = listeners, self._originals[0]
        for listener in listeners:
            call = listener(call)
        functions = (call, *self._derive(call)) if listeners else self._originals
        for name, function in zip(self._methods, functions, strict=True):
            setattr(self._cls, name, function)
