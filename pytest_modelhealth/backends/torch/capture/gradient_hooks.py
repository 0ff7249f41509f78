"""Hooks that deliver a tensor's gradient, whatever later happens to the tensor in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pytest_modelhealth.backends.torch.graphs import touched
from pytest_modelhealth.backends.torch.modes import unobserved

Hook = Callable[[Any], None]  # takes the gradient, or None


class _Hooks(dict[int, Any]):
    """Lighter than torch's OrderedDict. The handle of a further hook refers to it weakly."""

    __slots__ = ("__weakref__",)


def hook_gradient(tensor: Tensor, node: Any, arrived: Hook) -> None:
    """`node` is the tensor's `grad_fn`. The hook lasts as long as that does."""
    touched(node)
    if tensor._backward_hooks is None:
        # `register_hook` without the handle, which is most of its cost and is never used.
        hooks = tensor._backward_hooks = _Hooks()
        hooks[-1] = arrived
        node._register_hook_dict(tensor)
    else:
        tensor.register_hook(arrived)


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
