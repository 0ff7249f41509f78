"""Walking the autograd graph, hooking its gradients, and keeping a deep one safe to free."""

from __future__ import annotations

import random
import threading
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.tensors.modes import unobserved

_draw = random.Random(0).random  # a fixed interval could fall in step with a recurrence
_SHARE_OF_BREAKS = 1 / 64
Hook = Callable[[Any], None]  # takes the gradient, or None


class _Break:
    """Holds a node's inputs until the node is gone, and then lets them go from a loop."""

    _waiting: ClassVar[list[Any]] = []
    _freeing = threading.Lock()

    def __init__(self, inputs: Any) -> None:
        self._inputs = inputs

    def __del__(self) -> None:
        self._waiting.append(vars(self).pop("_inputs"))
        if self._freeing.acquire(blocking=False):
            try:
                while self._waiting:
                    self._waiting.pop()
            finally:
                self._freeing.release()


def touched(node: Any) -> Any:
    """Pass every graph node that we fetch through here.

    Torch frees a graph in a loop, but recurses at each node that Python has seen, which overflows
    the stack in a long recurrence. So some of those nodes get a break in the recursion.
    """
    if _draw() < _SHARE_OF_BREAKS and node is not None:
        node.metadata.setdefault("modelhealth", _Break(node.next_functions))
    return node


def graph_root(tensor: Tensor) -> Any:
    node = tensor.grad_fn
    return tensor if node is None else touched(node)


def leaves_behind(tensor: Tensor, visited: set[Any]) -> Iterator[Tensor]:
    """The leaves that the tensor was computed from, going no further at a `visited` node."""
    waiting: list[Any] = [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in visited:
            visited.add(touched(node))
            waiting += [behind for behind, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def hook_gradient(tensor: Tensor, node: Any, arrived: Hook) -> None:
    """`node` is the tensor's `grad_fn`. The hook lasts as long as that does."""
    touched(node)
    private.register_hook(tensor, node, arrived)


def hook_view(view: Tensor, base: Tensor, arrived: Hook) -> None:
    """An in-place op on a view silences the view's hook, so its base stands in for it then."""
    is_plain = type(view) is Tensor and view.layout == torch.strided and base.dtype == view.dtype
    if not is_plain or base.grad_fn is None or view.is_nested or base.is_nested:
        hook_gradient(view, view.grad_fn, arrived)
        return
    window = view.shape, view.stride(), view.storage_offset() - base.storage_offset()
    strides, version, fired = base.stride(), view._version, False
    # Shares the view's version counter without keeping its memory alive.
    witness = view.detach()
    witness.data = witness.new_empty(0)

    def on_view(gradient: Tensor | None) -> None:
        nonlocal fired
        fired = True
        arrived(gradient)

    def on_base(gradient: Tensor | None) -> None:
        if not fired and gradient is not None:
            with unobserved():
                if witness._version != version:
                    laid_out = gradient.new_empty_strided(gradient.shape, strides)
                    arrived(laid_out.copy_(gradient.detach()).as_strided(*window))

    hook_gradient(view, view.grad_fn, on_view)
    hook_gradient(base, base.grad_fn, on_base)
