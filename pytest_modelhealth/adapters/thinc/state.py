"""Puts a Thinc model back as it was, after a probe or after a run on the user's own instance."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from pytest_modelhealth.adapters.thinc.layout import wrapped_modules
from pytest_modelhealth.adapters.torch.state import ModelState

_CONTAINERS = ("_dims", "_attrs", "_refs", "_layers", "_has_params")


@contextmanager
def preserved(model: Any) -> Iterator[None]:
    """Inside, the model works on copies of its weights and starts with no gradients."""
    with ExitStack() as stack:
        for layer in list(model.walk()):
            for name in _CONTAINERS:
                _lend(stack, layer, name, getattr(layer, name).copy())
            server = layer._params
            _lend(stack, server, "_params", {k: v.copy() for k, v in server._params.items()})
            _lend(stack, server, "_grads", {})
            for module in wrapped_modules(layer):
                state = ModelState(module)
                state.copy_trainable()
                stack.callback(state.restore)
                stack.enter_context(state.guarded())
        yield


def _lend(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def is_initialised(model: Any) -> bool:
    declared = [layer.has_param(name) for layer in model.walk() for name in layer.param_names]
    return bool(declared) and all(declared)
