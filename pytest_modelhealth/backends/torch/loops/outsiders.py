"""Trainable modules that a program calls, but that no optimizer led us to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from pytest_modelhealth.backends.torch.loops.discovery import name_models, parameter_ids

MOST = 16


@dataclass
class Outsider:
    module: nn.Module
    name: str
    location: str | None
    is_training: bool
    has_gradient: bool = False


class Outsiders:
    def __init__(self) -> None:
        self._seen: set[int] = set()  # parameters
        self._found: list[Outsider] = []

    def see(self, module: nn.Module, held: set[int], location: Callable[[], str | None]) -> None:
        """`held` are the ids of the parameters that the known optimizers have."""
        ids = {id(tensor) for tensor in module.parameters() if tensor.requires_grad}
        if ids and ids.isdisjoint(held) and ids.isdisjoint(self._seen) and len(self._found) < MOST:
            self._seen |= ids
            if not _has_gradient(module):  # one from earlier training would prove nothing
                (name,) = name_models([module], (one.name for one in self._found))
                self._found.append(Outsider(module, name, location(), module.training))

    def backward_done(self) -> None:
        for one in self._found:
            one.has_gradient = one.has_gradient or _has_gradient(one.module)

    def with_gradient(self, held: set[int]) -> list[Outsider]:
        reached = [one for one in self._found if one.has_gradient]
        return [one for one in reached if held.isdisjoint(parameter_ids(one.module))]


def _has_gradient(module: nn.Module) -> bool:
    return any(tensor.grad is not None for tensor in module.parameters())
