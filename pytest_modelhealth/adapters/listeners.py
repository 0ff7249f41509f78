"""Who is listening to a framework's layer calls. A listener wraps a call in another."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Call = Callable[..., Any]
Listener = Callable[[Call], Call]

# Listeners add frames to each level of a model, so a deep one needs a higher recursion limit.
_DEPTH_FACTOR = 5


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
        self._recursion_limit = 0  # the program's own
        self.thread = 0  # the one that listens
        self.is_alone = False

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
        others, thread, was_alone = self._listeners, self.thread, self.is_alone
        self.thread, self.is_alone = threading.get_ident(), True
        self._install([listener])
        try:
            yield
        finally:
            self.thread, self.is_alone = thread, was_alone
            self._install(others)

    def _install(self, listeners: list[Listener]) -> None:
        if not self._listeners:
            self._originals = tuple(vars(self._cls)[name] for name in self._methods)
            self.thread, self._recursion_limit = threading.get_ident(), sys.getrecursionlimit()
            sys.setrecursionlimit(self._raised_limit)
        self._listeners, functions = listeners, self._originals
        call = self._connect(functions[0])
        if listeners:
            functions = call, *self._derive(call)
        elif sys.getrecursionlimit() == self._raised_limit:
            sys.setrecursionlimit(self._recursion_limit)
        for name, function in zip(self._methods, functions, strict=True):
            if vars(self._cls)[name] is not function:  # setting one visits every subclass
                setattr(self._cls, name, function)

    def _connect(self, call: Call) -> Call:
        for listener in self._listeners:
            call = listener(call)
        return call

    @property
    def _raised_limit(self) -> int:
        return min(self._recursion_limit * _DEPTH_FACTOR, 2**31 - 1)
