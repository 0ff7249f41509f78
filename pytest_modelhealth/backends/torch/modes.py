"""Our function modes, and keeping our own tensor operations out of the user's modes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch._C import (
    DisableTorchFunction,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
    _pop_torch_dispatch_stack,
    _push_on_torch_dispatch_stack,
)
from torch.overrides import TorchFunctionMode, _pop_mode, _push_mode
from torch.utils._device import DeviceContext


def unobserved() -> AbstractContextManager[Any]:
    """For our own operations. Selective checkpointing, for one, counts those that it sees."""
    return _unobserved() if _len_torch_dispatch_stack() else DisableTorchFunction()


@contextmanager
def _unobserved() -> Iterator[None]:
    with DisableTorchFunction(), no_dispatch_modes():
        yield


@contextmanager
def no_dispatch_modes() -> Iterator[list[Any]]:
    """Sets the dispatch modes aside, and yields them. Tensor subclasses go on working."""
    modes = [_pop_torch_dispatch_stack(None) for _ in range(_len_torch_dispatch_stack())][::-1]
    try:
        yield modes
    finally:
        for mode in modes:
            _push_on_torch_dispatch_stack(mode)


def under(modes: list[Any], func: Callable[..., Any]) -> Callable[..., Any]:
    """`func` with the dispatch modes that were set aside."""

    def observed(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        for mode in modes:
            _push_on_torch_dispatch_stack(mode)
        try:
            return func(*args, **kwargs)
        finally:
            for _ in modes:
                _pop_torch_dispatch_stack(None)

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
    """A user's block pops whichever mode is on top, and a default device's the lowest."""
    modes = [_pop_mode() for _ in range(_len_torch_function_stack())][::-1]
    for mode in sorted([*new, *modes], key=lambda mode: not isinstance(mode, DeviceContext)):
        if not isinstance(mode, FunctionMode) or mode.is_open:
            _push_mode(mode)
