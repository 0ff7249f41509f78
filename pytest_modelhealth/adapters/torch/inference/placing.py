"""Draws inputs and random targets from recipes, and puts tensors where the model is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pytest_modelhealth.adapters.tensors.unpacking import dtype_name
from pytest_modelhealth.adapters.torch.trees import map_tensors
from pytest_modelhealth.spec import synthetic
from pytest_modelhealth.spec.fields import Fields
from pytest_modelhealth.spec.recipes import Recipe, draw_all


class Placer:
    def __init__(self, model: nn.Module, device: torch.device, seed: int) -> None:
        self._device, self._seed = device, seed
        floats = (tensor.dtype for tensor in model.parameters() if tensor.is_floating_point())
        self._dtype = next(floats, torch.get_default_dtype())

    def place(self, value: Any, stream: str) -> Any:
        """`value` on the device, with its recipes drawn in the model's floating dtype."""
        drawn = draw_all(value, self._seed, stream, self._from_numpy)
        return drawn if isinstance(drawn, Fields) else self.move(drawn)

    def move(self, value: Any) -> Any:
        return map_tensors(lambda tensor: tensor.to(self._device), value)

    def _from_numpy(self, array: Any) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)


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


class RandomTargets:
    """`like` gives the device, and `index` tells the outputs of one model apart."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._drawn: dict[tuple[Recipe, int], Tensor] = {}

    def normal(self, like: Tensor, index: int = 0) -> Tensor:
        return self._draw(synthetic.normal(like.shape), like, index).to(like.dtype)

    def classes(self, like: Tensor, shape: Sequence[int], classes: int) -> Tensor:
        return self._draw(synthetic.labels(shape, classes=classes), like, 0)

    def _draw(self, recipe: Recipe, like: Tensor, index: int) -> Tensor:
        if (recipe, index) not in self._drawn:
            stream = f"targets.{index}" if index else "targets"
            with torch.inference_mode(False):
                drawn = draw_all(recipe, self._seed, stream, torch.from_numpy)
                self._drawn[recipe, index] = drawn.to(like.device)
        return self._drawn[recipe, index]
