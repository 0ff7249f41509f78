"""All that needs private names of Thinc. Each assumption about one has a test."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from pytest_modelhealth.adapters.tensors.state import ModelState

_CONTAINERS = ("_dims", "_attrs", "_refs", "_layers", "_has_params")


def forward_of(model: Any) -> Any:
    return model._func


def wrapped_modules(model: Any) -> list[Any]:
    return [shim._model for shim in model.shims if hasattr(shim._model, "named_parameters")]


def drop_gradient(model: Any, name: str) -> None:
    """Thinc can only zero a gradient, and then none could be told from a zero one."""
    model._params._grads.pop((model.id, name), None)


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
