"""Puts our patches on torch, and takes them off where they must not be seen."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from threading import get_ident
from types import FrameType
from typing import Any

from torch import nn

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.private import pop_function_mode, push_function_mode
from pytest_modelhealth.adapters.tensors.modes import FunctionMode
from pytest_modelhealth.adapters.torch.intercept import unpatched

_FORWARD = ("forward", *private.CALL_FRAMES)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """The owner may have had the attribute only by inheritance."""
    original = vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if original is None:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def patched(owner: Any, name: str, wrap: Callable[[Any], Any]) -> AbstractContextManager[None]:
    original = vars(owner)[name]
    return replaced(owner, name, wraps(original)(wrap(original)))


def family(cls: type) -> set[type]:
    return {cls}.union(*map(family, type.__subclasses__(cls)))


@contextmanager
def without_our_modes() -> Iterator[None]:
    modes = _pop_modes()
    for mode in modes:
        if not isinstance(mode, FunctionMode):
            push_function_mode(mode)
    try:
        yield
    finally:
        now = _pop_modes()
        ours = [mode for mode in modes if isinstance(mode, FunctionMode) and mode.is_open]
        for mode in dict.fromkeys([*(m for m in modes if m in now or m in ours), *now]):
            push_function_mode(mode)


def _pop_modes() -> list[Any]:
    return [pop_function_mode() for _ in range(private.function_modes())][::-1]


@contextmanager
def without_our_step_hooks() -> Iterator[None]:
    tables = [getattr(private.optimizers, name) for name in private.STEP_HOOKS]
    ours = [
        (table, key, table.pop(key))
        for table in tables
        for key, hook in list(table.items())
        if str(getattr(hook, "__module__", "")).startswith("pytest_modelhealth")
    ]
    try:
        yield
    finally:
        for table, key, hook in ours:
            table[key] = hook


def only_step_hook(hook: Callable[..., None]) -> AbstractContextManager[None]:
    """A table of its own, as a step may be going through torch's just now."""
    return replaced(private.optimizers, private.STEP_HOOKS[0], {0: hook})


class CompiledRegions:
    """Runs each outermost call of compiled code inside `around(is_forward)`.

    The compiler would trace our patches, or compile anew because of them. `is_forward` says that
    the code is a module's, and so steps no optimizer.
    """

    def __init__(self, around: Callable[[bool], AbstractContextManager[None]]) -> None:
        self._around = around
        self._frame: FrameType | None = None  # of torch's wrapper round the running code
        self._inside = ExitStack()

    @property
    def is_inside(self) -> bool:
        return self._frame is not None

    @contextmanager
    def installed(self) -> Iterator[None]:
        eval_frame = private.eval_frame()

        def without_us(initialize: Any) -> Any:
            def initialized(module: nn.Module) -> None:
                with unpatched():  # it binds the `__call__` of the moment for good
                    initialize(module)

            return initialized

        with (
            patched(eval_frame, private.SWITCHES_COMPILER, self._switcher),
            patched(eval_frame.OptimizedModule, private.BINDS_COMPILED_CALL, without_us),
        ):
            yield

    @contextmanager
    def interrupted(self) -> Iterator[None]:
        """Leave the region for a while, as at a graph break."""
        __tracebackhide__ = True
        frame, self._frame = self._frame, None
        self._inside.close()
        yield
        self._inside.enter_context(self._around(False))
        self._frame = frame

    def _switcher(self, set_callback: Any) -> Any:
        """Torch's wrapper calls this to switch the compiler on, and again when the code is done."""

        thread = get_ident()

        def switch(callback: Any) -> Any:
            __tracebackhide__ = True
            if get_ident() != thread and private.graph_task_id() == -1:
                return set_callback(callback)  # a loader's thread must not unpatch the loop's
            frame = sys._getframe(1)
            while frame.f_code is switch.__code__ and frame.f_back:  # another recording's
                frame = frame.f_back
            if frame is self._frame:
                self._frame, prior = None, set_callback(callback)
                self._inside.close()
                return prior
            if callback is not None and not self._frame and "callback" in frame.f_code.co_freevars:
                self._inside.enter_context(self._around(_is_forward(frame.f_locals.get("fn"))))
                self._frame = frame
            return set_callback(callback)

        # Older releases of torch call it while the compiler is still on, and would trace it.
        private.eval_frame().skip_code(switch.__code__)
        return switch


def _is_forward(function: Any) -> bool:
    if isinstance(getattr(function, "__wrapped__", None), nn.Module):
        return True
    return getattr(function, "__name__", "") in _FORWARD
