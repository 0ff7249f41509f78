"""Keeps the calls from a model's inputs to `backward()`, so that probes can repeat the real loss.

A call of the model counts as one call. Outside the model, a torch call is kept if it reads what
the model gave. Every other tensor is a constant. Nothing here holds on to an autograd graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from threading import get_ident
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from pytest_modelhealth.adapters.devices import RandomState
from pytest_modelhealth.adapters.listeners import Call, Listener
from pytest_modelhealth.adapters.locations import Locator
from pytest_modelhealth.adapters.private import (
    FunctionBase,
    graph_task_id,
    is_under_functorch,
)
from pytest_modelhealth.adapters.tensors.modes import FunctionMode, unobserved
from pytest_modelhealth.adapters.torch.graphs import leaves_behind
from pytest_modelhealth.adapters.torch.layout import Layout
from pytest_modelhealth.adapters.torch.loops.patching import replaced
from pytest_modelhealth.adapters.torch.probes.calls import INERT, Op, name_of
from pytest_modelhealth.adapters.torch.probes.subject import Replay
from pytest_modelhealth.adapters.torch.trees import map_tensors, tensors_in
from pytest_modelhealth.compare.adapter import CannotProbe
from pytest_modelhealth.errors import first_line

MOST_CALLS = 4096
MOST_LOSSES = 16  # of one step's micro-batches
_BLANK = torch.empty(0, device="cpu")  # stands where a call had a tensor


class Autocast:
    """The autocast state of one moment."""

    def __init__(self, device: str) -> None:
        self._device = device
        is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        self.dtype = torch.get_autocast_dtype(device) if is_on else None

    def __call__(self) -> AbstractContextManager[Any]:
        if self.dtype is None:
            return nullcontext()
        # The loop's own autocast block may still be open, and would find our casts in its cache.
        return torch.autocast(self._device, self.dtype, cache_enabled=False)


class ReplayLocator(Locator):
    """A repeated call has no frame of the user's, so it brings the line where it was first made."""

    pinned: str | None = None

    def here(self, outside: object = None) -> str | None:
        return self.pinned or super().here(outside)


class _Value:
    """A tensor of the step. It has a `source` unless a kept call makes it."""

    def __init__(self, source: Callable[[], Tensor] | None = None, version: int = -1) -> None:
        self.source, self.version = source, version
        self.is_variable = source is None  # it depends on the model
        self.is_unseen = False  # it depends on the model, but not through kept calls
        self.base: _Value | None = None  # of a view


@dataclass
class _Call:
    function: Callable[..., Any]
    arguments: Any
    inputs: list[_Value]
    autocast: Autocast
    has_gradients: bool
    outputs: list[_Value]
    changed: list[_Value]  # in place
    location: str | None = None
    random_state: RandomState | None = None  # only a call of the model has one


class _CustomFunctions:
    """Who listens to `autograd.Function.apply`. A mode is told only of the calls inside it."""

    def __init__(self) -> None:
        self._listeners: list[Listener] = []
        self._patch = ExitStack()

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        self._install([*self._listeners, listener])
        try:
            yield
        finally:
            self._install([other for other in self._listeners if other is not listener])

    def _install(self, listeners: list[Listener]) -> None:
        def original(cls: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return super(FunctionBase, cls).apply(*args, **kwargs)  # type: ignore[misc]

        self._listeners = listeners
        self._patch.close()
        if listeners:
            apply = reduce(lambda call, listener: listener(call), listeners, original)
            # On the base class, so that an `apply` that was bound earlier is heard too.
            self._patch.enter_context(replaced(FunctionBase, "apply", classmethod(apply)))


_functions = _CustomFunctions()


class Tape(FunctionMode):
    """One model's share of one step."""

    def __init__(self, layout: Layout) -> None:
        self.calls: list[_Call] = []
        self._layout, self._locator = layout, cast(ReplayLocator, layout.locator)
        self._device = torch.device(layout.header.run.device).type
        self._values = WeakIdKeyDictionary()
        self._losses: list[tuple[_Value, Tensor | None]] = []  # with the gradient that it was given
        self._listening = ExitStack()
        self._thread: int | None = None  # that calls the model
        self._is_in_function = False

    def listen(self, wanted: bool) -> None:
        """Whether to keep plain calls. Inside the model there is no need to."""
        if wanted and not self.is_open and not self._is_full:
            self._thread = get_ident()
            self._listening.enter_context(self.opened())
            self._listening.enter_context(_functions.listening(self._function_listener))
        elif not wanted:
            self._listening.close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        if not self.is_open or get_ident() != self._thread:
            yield
            return
        self.listen(False)
        try:
            yield
        finally:
            self.listen(True)

    def call_model(self, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call `run`, and keep that as a call of the module."""
        __tracebackhide__ = True
        self.listen(False)
        if self._is_full:
            return run(*args, **kwargs)
        output = self._keep(module, run, args, kwargs, random_state=RandomState())
        self.listen(True)
        return output

    def note_losses(self, roots: list[tuple[Tensor, Tensor | None]]) -> None:
        if self.calls and not self._is_full:
            self._losses += [(self._value_of(t), g if g is None else _copy(g)) for t, g in roots]

    @property
    def obstacle(self) -> str | None:
        """Why the loss cannot be repeated."""
        if not self.calls:
            return "no call of the model was seen"
        if not self._losses and self._is_full:
            return f"the loss cannot be repeated, as it takes over {MOST_CALLS:,} calls"
        if not self._losses:
            return "no backward() was seen after the model's call, so the loss cannot be repeated"
        losses = [loss for loss, _ in self._losses]
        needed = (*losses, *(one for call in self._behind(losses) for one in call.inputs))
        if any(one.is_unseen for one in needed):
            return (
                "the loss cannot be repeated, as a part of it is compiled, scripted or out of sight"
            )
        return None

    def replay(self, scale: float) -> Replay:
        states = (call.random_state for call in self.calls if call.random_state)
        first = next(states, None) or RandomState()
        return Replay(partial(self._repeat, first, scale), first)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        op = Op(name_of(func), args, kwargs or {})
        is_inert = op.name in INERT and func is not torch.autograd.grad
        if is_inert or op.copies_form_only or not self._concerns(op):
            return func(*args, **op.kwargs)
        return self._keep(func, func, args, op.kwargs, location=self._locator.here())

    def _function_listener(self, apply: Call) -> Call:
        def kept(cls: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not self._concerns(Op("apply", args, kwargs)):
                return apply(cls, *args, **kwargs)
            self._is_in_function = True
            try:
                here = self._locator.here()
                return self._keep(cls.apply, partial(apply, cls), args, kwargs, location=here)
            finally:
                self._is_in_function = False

        return kept

    @property
    def _is_full(self) -> bool:
        return len(self.calls) >= MOST_CALLS or len(self._losses) >= MOST_LOSSES

    @cached_property
    def _parameters(self) -> set[int]:
        return {id(weight.tensor) for weight in self._layout.weights.values()}

    def _concerns(self, op: Op) -> bool:
        if not self.is_open or self._is_full or self._is_in_function:
            return False
        if get_ident() != self._thread or graph_task_id() != -1:
            return False
        if torch.is_inference_mode_enabled() or is_under_functorch():
            return False
        learns = torch.is_grad_enabled() and op.name not in ("data", "detach")
        with unobserved():
            return any(
                (learns and (id(tensor) in self._parameters or tensor.grad_fn is not None))
                or (tensor in self._values and self._values[tensor].is_variable)
                for tensor in op.inputs()
            )

    def _keep(self, function: Any, run: Any, args: Any, kwargs: Any, **details: Any) -> Any:
        __tracebackhide__ = True
        with unobserved():
            tensors = tensors_in((args, kwargs))
            inputs, versions = list(map(self._value_of, tensors)), list(map(_version, tensors))
            blank = _own_generators(*map_tensors(lambda _: _BLANK, (args, kwargs)))
        autocast, has_gradients = Autocast(self._device), torch.is_grad_enabled()
        result = run(*args, **kwargs)
        with unobserved():
            call = _Call(function, blank, inputs, autocast, has_gradients, [], [], **details)
            for tensor, value, version in zip(tensors, inputs, versions, strict=True):
                if _version(tensor) != version and not isinstance(tensor, nn.Parameter):
                    value.is_variable = True
                    call.changed.append(value)
            call.outputs = list(map(self._made, tensors_in(result)))
        if call.outputs or call.changed or call.random_state:
            self.calls.append(call)
        return result

    def _made(self, tensor: Tensor) -> _Value:
        """A call may hand back one of its inputs, which then stays what it was."""
        if tensor not in self._values:
            made = self._values[tensor] = _Value()
            made.base = None if tensor._base is None else self._values.get(tensor._base)
        return self._values[tensor]  # type: ignore[no-any-return]

    def _value_of(self, tensor: Tensor) -> _Value:
        value: _Value | None = self._values.get(tensor)
        if value is None or (not value.is_variable and value.version != _version(tensor)):
            source = self._source_of(tensor)
            value = self._values[tensor] = _Value(source or _constant(tensor), _version(tensor))
            value.is_unseen = source is None
        return value

    def _source_of(self, tensor: Tensor) -> Callable[[], Tensor] | None:
        if id(tensor) in self._parameters:
            return lambda: tensor
        if isinstance(tensor, nn.Parameter):  # another model's, which must get no gradient
            return lambda: tensor.detach().requires_grad_(tensor.requires_grad)
        if self._parameters.isdisjoint(map(id, leaves_behind(tensor, set()))):
            return _constant(tensor)
        for layer in self._layout.layers.values():  # a side result, such as an auxiliary loss
            for name, value in vars(layer.module).items():
                if value is tensor:
                    return partial(getattr, layer.module, name)
        return None

    def _behind(self, wanted: list[_Value]) -> list[_Call]:
        """The calls that these values need. A call of the model may leave side results."""
        needed, calls = {one.base or one for one in wanted}, []
        for call in reversed(self.calls):
            written = (one.base or one for one in (*call.outputs, *call.changed))
            if call.random_state or not needed.isdisjoint(written):
                needed.update(one.base or one for one in call.inputs)
                calls.append(call)
        return calls[::-1]

    def _repeat(self, first: RandomState, scale: float) -> Tensor:
        """With an obstacle, the model's calls are still made before it is raised."""
        obstacle, tensors = self.obstacle, dict[_Value, Tensor]()
        # A probe that asks for other random draws has not put the first state back.
        same_draws = not first.torch_differs(RandomState())

        def tensor_of(value: _Value) -> Tensor:
            if value.source and value not in tensors:
                tensors[value] = value.source()
            return tensors[value]

        try:
            for call in self._behind([] if obstacle else [loss for loss, _ in self._losses]):
                if same_draws and call.random_state:
                    call.random_state.restore()
                result = self._make(call, map(tensor_of, call.inputs))
                tensors.update(zip(call.outputs, tensors_in(result), strict=False))
            if obstacle:
                raise CannotProbe(obstacle)
            terms = [
                tensor_of(loss).sum() if given is None else (tensor_of(loss) * given).sum()
                for loss, given in self._losses
            ]
        except CannotProbe:
            raise
        except Exception as error:  # the user's calls, on weights or in a mode that they never met
            cause = f"{type(error).__name__}: {first_line(error):.160}"
            raise CannotProbe(f"repeating the step raised {cause}") from error
        total = sum(terms[1:], terms[0])
        return total if scale == 1 else total / scale

    def _make(self, call: _Call, inputs: Iterator[Tensor]) -> Any:
        args, kwargs = _own_generators(*map_tensors(lambda _: next(inputs), call.arguments))
        self._locator.pinned = call.location
        try:
            with call.autocast(), torch.set_grad_enabled(call.has_gradients):
                return call.function(*args, **kwargs)
        finally:
            self._locator.pinned = None


def _copy(tensor: Tensor) -> Tensor:
    with unobserved():
        return tensor.detach().clone()


def _constant(tensor: Tensor) -> Callable[[], Tensor]:
    kept, requires_grad = _copy(tensor), tensor.requires_grad

    def fresh() -> Tensor:
        with unobserved():  # no leaf, since the call may change it in place
            return kept.detach().requires_grad_(requires_grad).clone()

    return fresh


def _version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def _own_generators(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A repeated call must not draw from the user's generator."""

    def own(value: Any) -> Any:
        if not isinstance(value, torch.Generator):
            return value
        return torch.Generator(value.device).set_state(value.get_state())

    return tuple(map(own, args)), {name: own(value) for name, value in kwargs.items()}
