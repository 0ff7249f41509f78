"""Notices gradients that are never cleared between two steps of an optimizer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import ref

from torch import Tensor
from torch.optim import Optimizer

from pytest_modelhealth.backends.tensors.unpacking import PLAIN, is_strided


class Leftovers:
    """One gradient of each optimizer stands for all, as `zero_grad` clears them together."""

    def __init__(self) -> None:
        self.places: dict[int, str | None] = {}  # by optimizer: the line of its step
        self._cleared: set[int] = set()  # those that have been cleared once are watched no more
        self._watched: dict[int, tuple[Tensor, ref[Any]]] = {}  # a parameter and its gradient
        self._added_to: set[int] = set()

    def stepping(self, optimizer: Optimizer, index: int, here: Callable[[], str | None]) -> None:
        self._forget_cleared()
        if index in self._watched and index in self._added_to:
            self.places.setdefault(index, here())
        elif index not in self._cleared:
            held = (tensor for group in optimizer.param_groups for tensor in group["params"])
            if (parameter := next(filter(_has_values, held), None)) is not None:
                self._watched[index] = parameter, ref(parameter.grad)

    def backward_begins(self) -> None:
        self._forget_cleared()
        self._added_to.update(self._watched)

    def _forget_cleared(self) -> None:
        for index, (parameter, gradient) in list(self._watched.items()):
            if parameter.grad is not gradient() or not _has_values(parameter):
                del self._watched[index]
                self.places.pop(index, None)
                self._cleared.add(index)


def _has_values(parameter: Tensor) -> bool:
    gradient = parameter.grad
    if gradient is None or type(gradient) not in PLAIN or not is_strided(gradient):
        return False
    return bool(gradient.any())
