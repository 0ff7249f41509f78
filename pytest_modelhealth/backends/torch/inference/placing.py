"""Draws recipes, and puts tensors where the model is."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from pytest_modelhealth.backends.torch.trees import map_tensors
from pytest_modelhealth.spec.fields import Fields
from pytest_modelhealth.spec.recipes import draw_all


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
