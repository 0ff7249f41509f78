"""Sees every module call by wrapping `nn.Module.__call__` while someone listens.

Hooks on the modules would switch off the encoder fast path, break pickling and miss keyword
arguments or exceptions. A wrapper leaves the model itself untouched.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import update_wrapper
from types import FunctionType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.listeners import Call, Listeners
from pytest_modelhealth.adapters.private import (
    DisableTorchFunction,
    graph_task_id,
    is_under_functorch,
)
from pytest_modelhealth.errors import ModelHealthError


class _Thread(threading.local):
    module: nn.Module | None = None  # the innermost one being called
    is_heard = False  # whether listeners were told of the outermost call
    direct: Call | None = None  # the `forward` that the call on its way in has asked for


_thread = _Thread()


class _ModuleListeners(Listeners):
    """A call is `call(module, /, *args, **kwargs)`."""

    outermost: Call | None = None  # it stays the same while listeners come and go

    def _connect(self, call: Call) -> Call:
        def innermost(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            state = _thread.__dict__
            outer, state["module"] = _thread.module, module
            try:
                return state.pop("direct", call)(module, *args, **kwargs)
            finally:
                state["module"] = outer

        def outermost(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if is_dynamo_compiling():
                return call(module, *args, **kwargs)
            if _thread.module is None:
                _thread.is_heard = self._is_ours(module)
            return (self._heard if _thread.is_heard else innermost)(module, *args, **kwargs)

        self._heard = super()._connect(innermost)
        self.outermost = (self.outermost or outermost) if self._listeners else None
        return self.outermost or call

    def _is_ours(self, module: nn.Module) -> bool:
        if is_under_functorch():
            return False  # under vmap or grad, tensors have no values to read or to keep
        if threading.get_ident() == self.thread:
            return True
        if self.is_alone:
            return False
        # Another thread counts only if it trains. An accelerator has one for backward passes.
        with DisableTorchFunction():
            _refuse_replica(module)
            learns = torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters())
        return learns or graph_task_id() != -1


def _refuse_replica(module: nn.Module) -> None:
    held = (vars(part).get(private.REPLICA_PARAMETERS, {}).values() for part in module.modules())
    if torch.is_grad_enabled() and any(one.requires_grad for some in held for one in some):
        raise ModelHealthError(
            "nn.DataParallel trains copies of the model in threads, one for each GPU, so no call "
            "of its own layers can be recorded. Show the test one GPU (CUDA_VISIBLE_DEVICES=0), "
            "pass device_ids=[0], or use DistributedDataParallel."
        )


_listeners = _ModuleListeners(nn.Module, ("__call__",))
listening, listening_alone = _listeners.listening, _listeners.listening_alone
_announcers: Counter[type] = Counter()  # how many blocks need each class's `forward` wrapped


@contextmanager
def announcing_forward(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Tell listeners of `module.forward(x)` too. Blocks need not close in order."""
    owners = {
        next(base for base in cls.__mro__ if "forward" in vars(base))
        for cls in set(map(type, modules))
    }
    owners = {cls for cls in owners - {nn.Module} if type(vars(cls)["forward"]) is FunctionType}
    for cls in owners - _announcers.keys():
        cls.forward = _announced(vars(cls)["forward"])  # type: ignore[attr-defined]
    _announcers.update(owners)
    try:
        yield
    finally:
        _announcers.subtract(owners)
        for cls in owners:
            if not _announcers[cls]:
                del _announcers[cls]
                forward = vars(cls)["forward"]
                if forward.__code__.co_filename == __file__:  # else the program has set its own
                    cls.forward = forward.__wrapped__  # type: ignore[attr-defined]


@contextmanager
def unpatched() -> Iterator[None]:
    """Modules as torch has them, for the compiler. Nobody may start or stop listening inside."""
    patches = [(cls, "forward", vars(cls)["forward"]) for cls in _announcers]
    patches = [patch for patch in patches if patch[2].__code__.co_filename == __file__]
    if nn.Module.__call__ is _listeners.outermost:
        patches.append((nn.Module, "__call__", _listeners.outermost))
    for cls, name, ours in patches:
        setattr(cls, name, ours.__wrapped__ if name == "forward" else _listeners._originals[0])
    try:
        yield
    finally:
        for patch in patches:
            setattr(*patch)


def _announced(original: FunctionType) -> Call:
    # TorchScript reads the original's source, but looks its names up in the wrapper's globals.
    # So the wrapper gets the original's, and can use none of this file's.
    thread, base, is_compiling = _thread, nn.Module, is_dynamo_compiling

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_compiling() or thread.module is module or not is_direct(module):
            return original(module, *args, **kwargs)
        thread.direct = original  # the listeners hear a call, but the module's hooks do not run
        try:
            return base.__call__(module, *args, **kwargs)
        finally:
            vars(thread).pop("direct", None)

    def is_direct(module: nn.Module) -> bool:
        """Not so for a base class's `forward`, or while torch.fx has taken over the calls."""
        is_own = getattr(type(module), "forward", None) is wrapper
        return is_own and nn.Module.__call__ is _listeners.outermost

    names = original.__globals__ | {"__name__": __name__}
    wrapper = FunctionType(forward.__code__, names, closure=forward.__closure__)
    return update_wrapper(wrapper, original)
