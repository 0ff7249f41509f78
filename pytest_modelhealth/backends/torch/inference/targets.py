"""Random targets, made once for each shape and independent of the global random state."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from pytest_modelhealth.spec import synthetic
from pytest_modelhealth.spec.recipes import Recipe, draw_all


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
