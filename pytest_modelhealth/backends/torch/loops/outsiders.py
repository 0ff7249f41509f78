"""Trainable modules that a program calls, but that no optimizer led us to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from pytest_modelhealth.backends.torch.loops.discovery import name_models

MOST = 16


class Outsiders:
    def __init__(self) -> None:
        self._seen: set[int] = set()  # parameters
        self._waiting: list[tuple[list[nn.Parameter], dict[str, Any]]] = []
        self._reached: list[tuple[list[nn.Parameter], dict[str, Any]]] = []

    def see(self, module: nn.Module, held: set[int], location: Callable[[], str | None]) -> None:
        """`held` are the ids of the parameters that an optimizer or a recorded model has."""
        parameters = [tensor for tensor in module.parameters() if tensor.requires_grad]
        ids = set(map(id, parameters))
        is_new = ids and ids.isdisjoint(held) and ids.isdisjoint(self._seen)
        if is_new and len(self._waiting) + len(self._reached) < MOST:
            self._seen |= ids
            if all(tensor.grad is None for tensor in parameters):
                (name,) = name_models([module])
                facts = {"name": name, "is_training": module.training, "location": location()}
                self._waiting.append((parameters, facts))

    def backward_done(self) -> None:
        waiting, self._waiting = self._waiting, []
        for one in waiting:
            has_gradient = any(tensor.grad is not None for tensor in one[0])
            (self._reached if has_gradient else self._waiting).append(one)

    def with_gradient(self, held: set[int]) -> list[dict[str, Any]]:
        return [
            facts for parameters, facts in self._reached if held.isdisjoint(map(id, parameters))
        ]
