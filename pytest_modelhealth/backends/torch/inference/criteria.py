"""Chooses the loss that compares one output with the targets that the user gave."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_modelhealth.backends.torch.inference.outputs import as_float32
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.spec.fields import IGNORED

_Scores = Literal["logits", "log-probabilities", "probabilities", "sigmoid outputs"]
_TINY = 1e-12  # keeps the logarithm of a probability finite
_RESHAPES = ("View", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Permute", "Select", "Slice")


class Criterion(NamedTuple):
    """Squared error when there are no `scores`. With no class `axis`, one score a binary label."""

    scores: _Scores | None = None
    axis: int | None = None

    def __str__(self) -> str:
        if self.scores is None:
            return "squared error"
        where = "one for each label" if self.axis is None else f"classes on axis {self.axis}"
        return f"cross-entropy of {self.scores} ({where})"

    def __call__(self, output: Tensor, targets: Tensor) -> Tensor:
        output = as_float32(output)
        if self.scores is None:
            return F.mse_loss(output, as_float32(targets).reshape(output.shape))
        if self.axis is None:
            output = _two_classes(output.flatten(), self.scores)
        else:
            output = output.movedim(self.axis, -1).reshape(-1, output.shape[self.axis])
        labels = targets.flatten().long()
        if self.scores == "probabilities":
            return F.nll_loss(output.clamp_min(_TINY).log(), labels)
        if self.scores == "log-probabilities":
            return F.nll_loss(output, labels)
        if self.scores == "sigmoid outputs":
            output = output.logit(eps=1e-7)
        return F.cross_entropy(output, labels)


def criterion_for(output: Tensor, targets: Tensor) -> Criterion | None:
    """None when the shapes do not go together."""
    same_shape = _squeezed(output.shape) == _squeezed(targets.shape)
    if targets.is_floating_point() or targets.is_complex():
        return Criterion() if same_shape else None
    labels = targets.long()[targets.long() != IGNORED]
    if same_shape:
        if not bool(((labels == 0) | (labels == 1)).all()):
            return Criterion()
        return Criterion("probabilities" if _from_sigmoid(output) else "logits")
    axis = _class_axis(output.shape, targets.shape)
    if axis is None:
        return None
    _check_labels(labels, output.shape[axis])
    return Criterion(_scores(output, axis), axis)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _class_axis(output: tuple[int, ...], targets: tuple[int, ...]) -> int | None:
    # When both fit, images have their classes on axis 1, and sequences last.
    for axis in (1, -1) if len(output) > 3 else (-1, 1)[: len(output)]:
        rest = list(output)
        del rest[axis]
        if _squeezed(tuple(rest)) == _squeezed(targets):
            return axis
    is_flattened = len(output) == 2 or (len(output) > 2 and len(targets) == 1)
    return -1 if is_flattened and math.prod(output[:-1]) == math.prod(targets) else None


def _check_labels(labels: Tensor, classes: int) -> None:
    if not labels.numel():
        raise ModelHealthError(f"Every target is {IGNORED}, so there is no loss. Pass targets=.")
    if bool(((labels < 0) | (labels >= classes)).any()):
        raise ModelHealthError(
            f"The targets run from {int(labels.min())} to {int(labels.max())}, but the output "
            f"scores {classes} classes. Pass targets= below {classes}, or a loss=."
        )


def _scores(output: Tensor, axis: int) -> _Scores:
    values = output.detach().float()
    tolerance = max(1e-4, 4 * torch.finfo(output.dtype).eps)
    if bool((values >= 0).all()) and bool(((values.sum(axis) - 1).abs() < tolerance).all()):
        return "probabilities"
    if bool((values.logsumexp(axis).abs() < tolerance).all()):
        return "log-probabilities"
    return "sigmoid outputs" if _from_sigmoid(output) else "logits"


def _from_sigmoid(output: Tensor) -> bool:
    node: Any = output.grad_fn
    if node is None:
        return bool(((output > 0) & (output < 1)).all())
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("Sigmoid")


def _two_classes(score: Tensor, scores: _Scores) -> Tensor:
    other = 1 - score if scores == "probabilities" else torch.zeros_like(score)
    return torch.stack([other, score], -1)
