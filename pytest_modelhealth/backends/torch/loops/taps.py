"""Turns what torch does into the few events of a training loop, and undoes every patch after."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from traceback import walk_stack
from types import FrameType
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import _pop_mode, _push_mode

from pytest_modelhealth.backends.probing import CannotProbe

_probes = 0  # shared, so that one recording does not take another's probe for training


class Events(Protocol):
    def optimizer_made(self, optimizer: Optimizer) -> None: ...

    def optimizer_wrapped(self, optimizer: Optimizer) -> None:
        """It stepped inside another optimizer's step."""

    def loss_scaled(self, scaler: torch.amp.GradScaler) -> None: ...

    def backward_begins(self) -> None: ...

    def backward_done(self, roots: Any) -> None: ...

    def before_update(self, optimizer: Optimizer) -> None: ...

    def after_update(self, optimizer: Optimizer, *, overflowed: bool) -> None: ...


@contextmanager
def patched(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    original = vars(owner)[name]
    setattr(owner, name, wraps(original)(wrap(original)))
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def probing() -> Iterator[None]:
    """Hide a probe from the taps, and from the watchers of other models."""
    global _probes
    modes = [_pop_mode() for _ in range(torch._C._len_torch_function_stack())][::-1]
    users = [one for one in modes if not type(one).__module__.startswith("pytest_modelhealth")]
    for mode in users:
        _push_mode(mode)
    _probes += 1
    try:
        with torch.inference_mode(False):
            yield
    finally:
        _probes -= 1
        for _ in users:
            _pop_mode()
        for mode in modes:
            _push_mode(mode)


def family(cls: type) -> set[type]:
    return {cls}.union(*map(family, type.__subclasses__(cls)))


class Taps:
    def __init__(self, events: Events) -> None:
        self._events = events
        self._in_backward = False
        self._stepping: list[tuple[Optimizer, FrameType]] = []  # outermost first
        self._updating = False
        self._steps_seen = 0

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name in ("__init__", "__setstate__"):
                stack.enter_context(patched(Optimizer, name, self._tap_construction))
            stack.enter_context(patched(torch.autograd, "backward", self._tap_backward))
            for cls in family(torch.amp.GradScaler):
                for name, tap in (("scale", self._tap_scale), ("step", self._tap_scaled_step)):
                    if name in vars(cls):
                        stack.enter_context(patched(cls, name, tap))
            stack.enter_context(register_optimizer_step_pre_hook(self._step_begins))
            stack.enter_context(register_optimizer_step_post_hook(self._step_ends))
            yield

    def _tap_construction(self, construct: Any) -> Any:
        def tapped(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            construct(optimizer, *args, **kwargs)
            self._events.optimizer_made(optimizer)

        return tapped

    def _tap_backward(self, backward: Any) -> Any:
        def tapped(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            # A reentrant checkpoint nests backward passes, and L-BFGS repeats them as it updates.
            if _probes or self._in_backward or self._updating:
                return backward(tensors, *args, **kwargs)
            self._events.backward_begins()
            self._in_backward = True
            try:
                backward(tensors, *args, **kwargs)
            finally:
                self._in_backward = False
            return self._events.backward_done(tensors)

        return tapped

    def _tap_scale(self, scale: Any) -> Any:
        def tapped(scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> Any:
            if scaler.is_enabled():
                self._events.loss_scaled(scaler)
            return scale(scaler, *args, **kwargs)

        return tapped

    def _tap_scaled_step(self, step: Any) -> Any:
        def tapped(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            seen = self._steps_seen
            result = step(scaler, optimizer, *args, **kwargs)
            if seen == self._steps_seen and scaler.is_enabled():
                self._steps_seen += 1
                self._events.before_update(optimizer)
                self._events.after_update(optimizer, overflowed=True)
            return result

        return tapped

    def _step_begins(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        if _probes:
            raise CannotProbe("a further backward pass would step the optimizer")
        caller = sys._getframe(1)
        if self._stepping and all(self._stepping[0][1] is not f for f, _ in walk_stack(caller)):
            self._stepping, self._updating = [], False  # that step raised, and the loop went on
        self._stepping.append((optimizer, caller))
        if len(self._stepping) > 1:
            if optimizer is not self._stepping[0][0]:
                self._events.optimizer_wrapped(optimizer)
            return None
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._tap_closure(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._tap_closure(optimizer, args[1]), *args[2:]), kwargs
        return self._update_begins(optimizer)

    def _tap_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The forward and backward passes are in the closure, so the update begins after it."""

        def tapped() -> Any:
            __tracebackhide__ = True
            loss = closure()
            self._update_begins(optimizer)
            return loss

        return tapped

    def _update_begins(self, optimizer: Optimizer) -> None:
        if not self._updating:
            self._updating = True
            self._events.before_update(optimizer)

    def _step_ends(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        __tracebackhide__ = True
        del self._stepping[-1:]
        if self._stepping or not self._updating:
            return
        self._updating = False
        self._steps_seen += 1
        # A fused optimizer is stepped whatever the scaler found, and is told through this.
        overflowed = bool(getattr(optimizer, "found_inf", False))
        self._events.after_update(optimizer, overflowed=overflowed)
