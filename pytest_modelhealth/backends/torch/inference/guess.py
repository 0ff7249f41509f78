"""A proposal for a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pytest_modelhealth.backends.tensors.unpacking import dtype_name


@dataclass(frozen=True)
class Guess:
    inputs: Any  # as a user would give them, recipes included
    batch_dim: int | None = 0

    @property
    def description(self) -> str:
        return _described(self.inputs)


def _described(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={_described(item)}" for key, item in value.items())
    if isinstance(value, tuple):
        return ", ".join(map(_described, value))
    if isinstance(value, Tensor):
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    return repr(value)
