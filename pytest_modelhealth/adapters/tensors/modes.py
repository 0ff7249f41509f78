"""Our function and dispatch modes, and keeping our own operations out of the user's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch.overrides import TorchFunctionMode

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.private import (
    DisableTorchFunction,
    OpOverload,
    TorchDispatchMode,
    dispatch_modes,
    function_modes,
    pop_dispatch_mode,
    pop_function_mode,
    push_dispatch_mode,
    push_function_mode,
)


def unobserved() -> AbstractContextManager[Any]:
    """For our own operations. Selective checkpointing, for one, counts those that it sees."""
    return _unobserved() if dispatch_modes() else DisableTorchFunction()


@contextmanager
def _unobserved() -> Iterator[None]:
    with DisableTorchFunction(), no_dispatch_modes():
        yield


@contextmanager
def no_dispatch_modes() -> Iterator[list[Any]]:
    """Sets the dispatch modes aside, and yields them. Tensor subclasses go on working."""
    modes = [pop_dispatch_mode(None) for _ in range(dispatch_modes())][::-1]
    try:
        yield modes
    finally:
        for mode in modes:
            push_dispatch_mode(mode)


def under(modes: list[Any], func: Callable[..., Any]) -> Callable[..., Any]:
    """`func` with the dispatch modes that were set aside."""

    def observed(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        for mode in modes:
            push_dispatch_mode(mode)
        try:
            return func(*args, **kwargs)
        finally:
            for _ in modes:
                pop_dispatch_mode(None)

    observed.__name__ = getattr(func, "__name__", "")
    return observed


class FunctionMode(TorchFunctionMode):
    """A mode that may open and close at any point of the user's `with` blocks."""

    is_open = False

    @contextmanager
    def opened(self) -> Iterator[None]:
        self.is_open = True
        _rearrange(self)
        try:
            yield
        finally:
            self.is_open = False
            drop_closed_modes()


def drop_closed_modes() -> None:
    """A mode that closed during one of its own calls, such as `backward`, is put back by torch."""
    _rearrange()


def _rearrange(*new: FunctionMode) -> None:
    """A user's block pops whichever mode is on top, and `set_default_device` the lowest."""
    modes = [pop_function_mode() for _ in range(function_modes())][::-1]
    lowest = getattr(private.default_device, "device_context", None)
    for mode in sorted([*new, *modes], key=lambda mode: mode is not lowest):
        if not isinstance(mode, FunctionMode) or mode.is_open:
            push_function_mode(mode)


class OperationMode(TorchDispatchMode):
    """Has `handle(operation, args, kwargs)` run each operation of this thread."""

    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Any, Any, dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if isinstance(func, OpOverload):
            return self._handle(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def by_name(operation: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """An operation's arguments, with the defaults of those left out."""
    defaults = {one.name: one.default_value for one in private.schema(operation).arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs
