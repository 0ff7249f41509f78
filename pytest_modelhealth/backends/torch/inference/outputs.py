"""Finds the prediction and the model's own loss in whatever a model returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pytest_modelhealth.backends.torch.graphs import leaves_behind
from pytest_modelhealth.backends.torch.trees import field, tensors_in
from pytest_modelhealth.errors import ModelHealthError, did_you_mean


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
    return set(map(id, leaves_behind(tensor, set())))


def as_float32(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.float()
