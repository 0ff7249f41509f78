"""Plain torch calls, and the stack of layers that they happen in."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache
from threading import get_ident
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import ref

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from pytest_modelhealth.adapters.listeners import Call
from pytest_modelhealth.adapters.private import (
    DisableTorchFunction,
    dispatch_modes,
    graph_task_id,
    is_under_functorch,
)
from pytest_modelhealth.adapters.tensors.modes import (
    FunctionMode,
    no_dispatch_modes,
    under,
    unobserved,
)
from pytest_modelhealth.adapters.torch.layout import Layer, Layout
from pytest_modelhealth.adapters.torch.trees import tensors_in

T = TypeVar("T")

# Calls that read a tensor's form, not its values.
INERT = frozenset(
    """
    shape size dim ndim dtype device numel len stride layout requires_grad grad grad_fn is_leaf
    is_cuda is_cpu is_nested is_sparse is_meta is_contiguous is_floating_point is_complex
    data_ptr hash repr format register_hook retain_grad set_grad_enabled backward
    """.split()
)
_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_OPERATORS = {"rsub": "sub", "isub": "sub", "rmul": "mul", "imul": "mul", "iadd": "add"}


@lru_cache(maxsize=4096)
def name_of(func: Any) -> str:
    """One name for all spellings: `relu_`, `F.relu` and `Tensor.relu` are "relu"."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        name = getattr(func.__self__, "__name__", "")
    name = name.strip("_")
    return _OPERATORS.get(name, name)


def is_loss(name: str) -> bool:
    return name.endswith("_loss") or "cross_entropy" in name or name == "kl_div"


class Op(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def arg(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def inputs(self) -> list[torch.Tensor]:
        return tensors_in((*self.args, *self.kwargs.values()))

    @property
    def copies_form_only(self) -> bool:
        """`zeros_like(x)` and `x.new_empty(...)` read none of x's values."""
        return self.name.endswith("_like") or self.name.startswith("new_")

    def outputs(self, result: Any) -> list[torch.Tensor]:
        return tensors_in(self.args[0] if self.name == "setitem" else result)


class Frame(NamedTuple):
    layer: Layer
    arguments: Any
    had_gradients: bool  # whether autograd was on when the layer was called


class TensorMap(Generic[T]):
    """Values by tensor identity, without keeping any tensor alive."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[ref[torch.Tensor], T]] = {}

    def get(self, tensor: torch.Tensor) -> T | None:
        entry = self._entries.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def set(self, tensor: torch.Tensor, value: T) -> None:
        self._entries[id(tensor)] = ref(tensor), value


class Stack:
    """The layers being called now, outermost first. Its `listener` keeps it current."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.frames: list[Frame] = []
        self.foreign = 0  # depth inside a model that is not ours, such as a GAN's other half
        self.on_enter: list[Callable[[Frame], None]] = []
        self.on_leave: list[Callable[[Frame, Any], None]] = []
        self.spares_fast_paths = False
        self._thread = get_ident()  # a function mode sees this thread alone

    @property
    def path(self) -> str:
        return self.frames[-1].layer.node.name if self.frames else "loss"

    def location(self) -> str | None:
        return self.layout.locator.here()

    def listener(self, call: Call) -> Call:
        def tracked_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if get_ident() != self._thread:
                return call(module, *args, **kwargs)
            layer = self.layout.layers.get(id(module))
            if layer is None or graph_task_id() != -1:
                is_model = layer is None and not self.frames and self._is_other_model(module)
                self.foreign += is_model
                try:
                    return call(module, *args, **kwargs)
                finally:
                    self.foreign -= is_model
            frame = Frame(layer, (*args, *kwargs.values()), torch.is_grad_enabled())
            with unobserved():
                for entered in self.on_enter:
                    entered(frame)
            self.frames.append(frame)
            try:
                if self.spares_fast_paths and may_take_fast_path(module):
                    with DisableTorchFunction():
                        output = call(module, *args, **kwargs)
                else:
                    output = call(module, *args, **kwargs)
            finally:
                self.frames.pop()
            with unobserved():
                for left in self.on_leave:
                    left(frame, output)
            return output

        return tracked_call

    def _is_other_model(self, module: nn.Module) -> bool:
        is_wrapper = any(id(child) in self.layout.layers for child in module.children())
        return not is_wrapper and next(module.parameters(), None) is not None


def may_take_fast_path(module: nn.Module) -> bool:
    """A function mode would turn the fused encoder off, and so change the recorded numbers."""
    if module.training or not isinstance(module, _FAST_PATHS):
        return False
    with DisableTorchFunction():
        return not torch.is_grad_enabled() or not any(p.requires_grad for p in module.parameters())


class _Mode(FunctionMode):
    def __init__(self, handle: Callable[[Op, Any], Any]) -> None:
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if is_dynamo_compiling() or not self.is_open or is_under_functorch():
            return func(*args, **kwargs)
        if (name := name_of(func)) in INERT:
            return func(*args, **kwargs)
        if not dispatch_modes():
            return self._handle(Op(name, args, kwargs), func)
        with no_dispatch_modes() as modes:
            return self._handle(Op(name, args, kwargs), under(modes, func))


def seeing_calls(handle: Callable[[Op, Any], Any]) -> AbstractContextManager[None]:
    """Route each torch call through `handle(op, func)`. Blocks need not close in order.

    A dispatch mode sees what `func` does, and nothing else that `handle` does.
    """
    return _Mode(handle).opened()
