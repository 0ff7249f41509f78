"""Finds the prediction and the model's own loss in whatever a model returns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pytest_modelhealth.backends.torch.trees import tensors_in
from pytest_modelhealth.errors import ModelHealthError, did_you_mean


def field(output: Any, key: str | int) -> Any:
    """The part of the output under a key, an attribute or an index, or None."""
    if isinstance(output, Tensor):
        return None
    if isinstance(key, str):
        return output.get(key) if isinstance(output, Mapping) else getattr(output, key, None)
    if isinstance(output, Mapping):
        return output[key] if key in output else field(tuple(output.values()), key)
    is_there = isinstance(output, tuple | list) and -len(output) <= key < len(output)
    return output[key] if is_there else None


def selected(output: Any, key: str | int | None, model: nn.Module) -> Any:
    """The part that `output=` names. A module path names no part, so that leaves the whole."""
    if key is None:
        return output
    part = field(output, key)
    if part is not None:
        return part
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    if key in paths or (key in (0, -1) and isinstance(output, Tensor)):
        return output
    keys = list(map(str, output if isinstance(output, Mapping) else getattr(output, "_fields", ())))
    has = f" It has: {', '.join(keys)}." if keys else ""
    raise ModelHealthError(
        f"output={key!r} is neither a module nor a part of the model's output "
        f"(a {type(output).__name__}).{has}{did_you_mean(key, [*keys, *paths])}"
    )


def own_loss(output: Any) -> Any:
    """A `loss` field, a scalar output or a tuple's only scalar; else None."""
    if (loss := field(output, "loss")) is not None:
        return loss
    parts = output if isinstance(output, tuple | list) else [output]
    scalars = [
        part
        for part in parts
        if isinstance(part, Tensor) and part.ndim == 0 and part.is_floating_point()
    ]
    return scalars[0] if len(scalars) == 1 else None


def predictions(output: Any) -> list[Tensor]:
    """Each distinct floating tensor of the output, with a `logits` field first."""
    found = {id(one): one for one in tensors_in([field(output, "logits"), output])}
    return [one for one in found.values() if one.is_floating_point() or one.is_complex()]


def leaves_of(tensor: Tensor) -> set[int]:
    """The ids of the parameters that the tensor was computed from."""
    return {id(node.variable) for node in _graph(tensor.grad_fn) if hasattr(node, "variable")}


def _graph(root: Any) -> Iterator[Any]:
    seen, pending = {None}, [root]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending.extend(following for following, _ in node.next_functions)
            yield node


def as_float32(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.float()
