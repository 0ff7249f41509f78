"""Finds the prediction and the model's own loss in whatever a model returns."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pytest_modelhealth.adapters.torch.graphs import leaves_behind
from pytest_modelhealth.adapters.torch.trees import field, tensors_in
from pytest_modelhealth.errors import ModelHealthError, did_you_mean

_CRITERION = re.compile(r"Loss|CrossEntropy")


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


def is_own_loss(scalars: list[Tensor], outputs: list[Tensor], targets_unseen: bool) -> bool:
    """Whether scalars that a model returns are its whole loss, rather than auxiliary terms.

    A loss is computed from the prediction. If there are targets that the model never saw, it must
    also call a criterion: otherwise it is a penalty on the prediction, such as a z-loss.
    """
    sources = [_last_join(one.grad_fn) for one in outputs if one.grad_fn is not None]
    if not sources:
        return True
    earlier = set().union(*(_behind(source) - {source} for source in set(sources)))
    prediction = next(source for source in sources if source not in earlier)
    graph = set().union(*(_behind(one.grad_fn) for one in scalars))
    return prediction in graph and (
        not targets_unseen or any(_CRITERION.search(node.name()) for node in graph)
    )


def _last_join(node: Any) -> Any:
    """The node before any reshape, cast or softmax, which a model may apply after its loss."""
    while len(behind := [one for one, _ in node.next_functions if one is not None]) == 1:
        node = behind[0]
    return node


def _behind(node: Any) -> set[Any]:
    found, waiting = set(), [node]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [one for one, _ in node.next_functions]
    return found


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
