"""Where a model picks among options, as a router picks its experts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from pytest_modelhealth.backends.torch.probes.calls import Op
from pytest_modelhealth.backends.torch.trees import tensors_in
from pytest_modelhealth.checks.kinds.no_gradient import Choice

# Calls that pick among the entries of one axis, with the position and default of that argument.
CHOICES = {
    "topk": (2, -1),
    "sort": (1, -1),
    "argsort": (1, -1),
    "multinomial": (9, -1),
    "gumbel_softmax": (4, -1),
    **dict.fromkeys(["argmax", "argmin", "max", "min"], (1, None)),
}
_MOST_OPTIONS = 1024  # more is a vocabulary, not a set of experts


class Choices:
    def __init__(self) -> None:
        # By layer and number of options: the indices that each choice picked, where it tells.
        self._picks: dict[tuple[str, int], list[torch.Tensor]] = {}

    def see(self, layer: str, op: Op, scores: torch.Tensor, result: Any) -> None:
        position, default = CHOICES[op.name]
        axis = op.arg(position, "dim", default)
        has_axis = isinstance(axis, int) and -scores.ndim <= axis < scores.ndim
        if has_axis and scores.is_floating_point():
            picks = self._picks.setdefault((layer, scores.shape[axis]), [])
            if op.name in ("topk", "argmax", "max"):
                picks.append(tensors_in(result)[-1].flatten().clone())

    def results(self) -> Iterator[Choice]:
        for (layer, options), picks in self._picks.items():
            is_known = picks and options <= _MOST_OPTIONS
            picked = torch.cat(picks).unique().tolist() if is_known else []
            yield Choice(layer=layer, options=options, picked=picked)
