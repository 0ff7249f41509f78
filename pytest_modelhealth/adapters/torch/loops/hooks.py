"""Turns what torch does into the few events of a training loop, and undoes every patch after."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from traceback import walk_stack
from types import FrameType
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.torch.intercept import unpatched
from pytest_modelhealth.adapters.torch.layout import Layout
from pytest_modelhealth.adapters.torch.loops.discovery import variables
from pytest_modelhealth.adapters.torch.loops.observer import Observers
from pytest_modelhealth.adapters.torch.loops.optimizers import Optimizers, Rewind, StepDetector
from pytest_modelhealth.adapters.torch.loops.patching import (
    CompiledRegions,
    family,
    only_step_hook,
    patched,
    replaced,
    without_our_modes,
    without_our_step_hooks,
)
from pytest_modelhealth.compare.adapter import CannotProbe

Roots = list[tuple[Tensor, Tensor | None]]  # where a backward pass starts, and with what gradient
_probes = 0  # shared, so that one recording does not take another's probe for training


class Events(Protocol):
    optimizers: Optimizers

    @property
    def is_recording(self) -> bool: ...

    def optimizer_made(self, optimizer: Optimizer) -> None: ...

    def loss_scaled(self, scaler: GradScaler) -> None: ...

    def compiled_code_runs(self) -> AbstractContextManager[None]: ...

    def backward_begins(self, roots: Roots) -> None: ...

    def backward_done(self, roots: Roots) -> None: ...

    def before_update(self, optimizer: Optimizer) -> None: ...

    def after_update(self, optimizer: Optimizer, *, overflowed: bool) -> None: ...


@contextmanager
def probing(layout: Layout) -> Iterator[None]:
    """Hide a probe from every recording, and from optimizers that step inside backward."""
    global _probes

    def refuse(*step: object) -> NoReturn:
        raise CannotProbe("a further backward pass would step the optimizer")

    with ExitStack() as stack:
        for weight in layout.weights.values():
            if hooks := private.accumulation_hooks(weight.tensor):
                stack.callback(hooks.update, hooks.copy())
                hooks.clear()
        stack.enter_context(without_our_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(only_step_hook(refuse))
        _probes += 1
        try:
            yield
        finally:
            _probes -= 1


class TrainingHooks:
    """Some steps can only be told after they are made: in compiled code, or inside backward."""

    def __init__(self, events: Events, observers: Observers) -> None:
        self._events, self._observers = events, observers
        self._installed, self._patches = ExitStack(), ExitStack()
        self._regions = CompiledRegions(self._compiled)
        self._is_installed = self._knows_compiler = False
        self._in_backward = False
        self._stepping: list[tuple[Optimizer, FrameType]] = []  # outermost first
        self._updating = False
        self._steps_seen = 0
        self._rewind = Rewind()
        self._inside_backward: list[Optimizer] = []  # those that have stepped in this pass
        self._scaler: GradScaler | None = None

    def install(self) -> None:
        enter = self._installed.enter_context
        enter(patched(torch.autograd, "backward", partial(self._hook_backward, "grad_tensors")))
        enter(register_optimizer_step_pre_hook(self._step_begins))
        enter(register_optimizer_step_post_hook(self._step_ends))
        self._patch()

    def expect_compiled_code(self) -> None:
        """Call before anything listens to modules. This imports the compiler, as optimizers do."""
        if not self._knows_compiler:
            self._knows_compiler = True
            self._installed.enter_context(self._regions.installed())

    def remove(self) -> None:
        self._patches.close()
        self._installed.close()
        self._is_installed = False

    def _patch(self) -> None:
        enter = self._patches.enter_context
        self._is_installed = True
        for name in ("__init__", "__setstate__"):
            enter(patched(Optimizer, name, self._hook_construction))
        # Outside any function mode: torch puts back a mode that was closed during its own call.
        enter(patched(Tensor, "backward", partial(self._hook_backward, "gradient")))
        for cls in family(GradScaler):
            self._patch_scaler(cls)
        # A lambda, as Python 3.10's classmethod gives a bound method no class.
        on_subclass: Any = classmethod(lambda cls: self._patch_scaler(cls))
        enter(replaced(GradScaler, "__init_subclass__", on_subclass))
        for patch in self._observers.patches():
            enter(patch)

    def _patch_scaler(self, cls: type) -> None:
        for name, hook in (("scale", self._hook_scale), ("step", self._hook_scaled_step)):
            if name in vars(cls):
                self._patches.enter_context(patched(cls, name, hook))

    @contextmanager
    def _compiled(self, is_forward: bool) -> Iterator[None]:
        """Torch as it is without us, but for `autograd.backward`, where a graph breaks anyway."""
        __tracebackhide__ = True
        if not self._is_installed:
            yield
            return
        may_step = not (is_forward or self._updating or _probes)
        detectors = self._expect_steps() if may_step else []
        scaler = self._scaler if detectors else None
        scale = scaler.get_scale() if scaler else 1.0
        self._patches.close()
        try:
            with (
                self._events.compiled_code_runs(),
                unpatched(),
                without_our_modes(),
                without_our_step_hooks(),
                patched(torch.autograd, "backward", self._break_at_backward),
            ):
                yield
        finally:
            self._patch()
        stepped = [one.optimizer for one in detectors if one.has_stepped()]
        if self._in_backward:
            self._inside_backward += stepped
        elif stepped:
            self._tell_of(stepped)
        elif scaler and scaler.get_scale() < scale:
            self._tell_of([detectors[0].optimizer], overflowed=True)
        else:
            self._rewind.clear()

    def _expect_steps(self) -> list[StepDetector]:
        detectors = self._events.optimizers.detectors()
        for one in detectors if self._events.is_recording else ():
            self._rewind.save(one.optimizer)
        return detectors

    def _tell_of(self, stepped: list[Optimizer], *, overflowed: bool = False) -> None:
        __tracebackhide__ = True
        try:
            for optimizer in stepped:
                with self._rewind.applied():
                    self._events.before_update(optimizer)
                self._steps_seen += 1
                self._events.after_update(optimizer, overflowed=overflowed)
        finally:
            self._rewind.clear()

    def _break_at_backward(self, backward: Any) -> Any:
        def interrupting(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if self._in_backward or not self._regions.is_inside:
                return backward(*args, **kwargs)
            with self._regions.interrupted():
                for _, value in variables():  # its `scale` was compiled with the rest
                    if (
                        issubclass(type(value), GradScaler)
                        and private.loss_scale(value) is not None
                    ):
                        self._note_scaler(value)
                return backward(*args, **kwargs)

        return torch.compiler.disable(interrupting)

    def _hook_construction(self, construct: Any) -> Any:
        def hooked(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            construct(optimizer, *args, **kwargs)
            self._events.optimizer_made(optimizer)

        return hooked

    def _hook_backward(self, gradient_name: str, backward: Any) -> Any:
        def hooked(tensors: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            # A reentrant checkpoint nests backward passes, and L-BFGS repeats them as it updates.
            if _probes or self._in_backward or self._updating:
                return backward(tensors, *args, **kwargs)
            roots = _roots(tensors, args[0] if args else kwargs.get(gradient_name))
            self._events.backward_begins(roots)
            self._in_backward, self._inside_backward = True, []
            self._rewind.clear()
            try:
                with without_our_modes():
                    backward(tensors, *args, **kwargs)
            finally:
                self._in_backward = False
            if not self._inside_backward:
                self._rewind.clear()
                return self._events.backward_done(roots)
            joint = self._events.optimizers.joint(self._inside_backward)
            if not self._events.optimizers.info(joint).stepped:
                self._events.optimizer_made(joint)
            with self._rewind.applied():
                self._events.backward_done(roots)
            return self._tell_of([joint])

        return hooked

    def _note_scaler(self, scaler: GradScaler) -> None:
        if scaler.is_enabled():
            self._scaler = scaler
            self._events.loss_scaled(scaler)

    def _hook_scale(self, scale: Any) -> Any:
        def hooked(scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
            self._note_scaler(scaler)
            return scale(scaler, *args, **kwargs)

        return hooked

    def _hook_scaled_step(self, step: Any) -> Any:
        def hooked(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            seen = self._steps_seen
            result = step(scaler, optimizer, *args, **kwargs)
            if seen == self._steps_seen and scaler.is_enabled() and not self._in_backward:
                self._tell_of([optimizer], overflowed=True)
            return result

        return hooked

    def _step_begins(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        if self._in_backward:
            self._inside_backward.append(optimizer)
            return self._rewind.save(optimizer) if self._events.is_recording else None
        caller = sys._getframe(1)
        if self._stepping and all(self._stepping[0][1] is not f for f, _ in walk_stack(caller)):
            self._stepping, self._updating = [], False  # that step raised, and the loop went on
        self._stepping.append((optimizer, caller))
        if len(self._stepping) > 1:
            if optimizer is not self._stepping[0][0]:
                self._events.optimizers.info(optimizer).is_wrapped = True
            return None
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._hook_closure(optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._hook_closure(optimizer, args[1]), *args[2:]), kwargs
        return self._update_begins(optimizer)

    def _hook_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        """The forward and backward passes are in the closure, so the update begins after it."""

        def hooked() -> Any:
            __tracebackhide__ = True
            loss = closure()
            self._update_begins(optimizer)
            return loss

        return hooked

    def _update_begins(self, optimizer: Optimizer) -> None:
        if not self._updating:
            self._updating = True
            self._events.before_update(optimizer)

    def _step_ends(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        __tracebackhide__ = True
        if self._in_backward:
            return
        del self._stepping[-1:]
        if self._stepping or not self._updating:
            return
        self._updating = False
        self._steps_seen += 1
        # A fused optimizer is stepped whatever the scaler found, and is told through this.
        overflowed = bool(getattr(optimizer, "found_inf", False))
        self._events.after_update(optimizer, overflowed=overflowed)


def _roots(tensors: Any, gradients: Any) -> Roots:
    tensors = tensors if isinstance(tensors, list | tuple) else [tensors]
    gradients = gradients if isinstance(gradients, list | tuple) else [gradients] * len(tensors)
    return [pair for pair in zip(tensors, gradients, strict=False) if isinstance(pair[0], Tensor)]
