"""Units that are copies of each other, and that no target could tell apart."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import nn

from pytest_modelhealth.backends.torch.layout import Weight
from pytest_modelhealth.backends.torch.probes.subject import Subject
from pytest_modelhealth.backends.torch.recorder import ModelCall
from pytest_modelhealth.backends.torch.trees import tensors_in

DOUBTFUL_SHARE = 0.4
SAME = 1e-3  # relative to a row's largest value; rounding differs from row to row
_ROWS_ARE_UNITS = (nn.Linear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)


@dataclass(eq=False)
class Copies:
    weight: Weight
    axis: int
    twins: torch.Tensor  # for each unit, the first one that equals it

    def matching(self, values: torch.Tensor) -> torch.Tensor:
        """The units whose non-zero `values` equal those of a unit that started as their copy."""
        rows = _units(values, self.axis)
        # Sorting by start, then by a weighted sum, makes equal rows neighbours.
        sums = (rows.abs().float() * torch.linspace(1, 2, rows.shape[1], device=rows.device)).sum(1)
        order = sums.argsort()
        order = order[self.twins[order].argsort(stable=True)]
        rows, twins = rows[order], self.twins[order]
        sizes = rows[1:].abs().amax(1)
        same = ((rows[1:] - rows[:-1]).abs().amax(1) <= SAME * sizes) & (sizes > 0)
        same &= twins[1:] == twins[:-1]
        paired = torch.cat([order[1:][same], order[:-1][same]])
        return torch.zeros_like(order, dtype=torch.bool).index_fill(0, paired, True)


def find_copies(weights: list[Weight]) -> list[Copies]:
    found = []
    for weight in weights:
        for axis in _unit_axes(weight):
            rows = _units(weight.tensor, axis)
            if len(rows) < 2 or len(set(rows[:, 0].tolist())) > (1 - DOUBTFUL_SHARE / 2) * len(
                rows
            ):
                continue
            first: dict[tuple[float, ...], int] = {}
            samples = rows[:, :: 1 + rows.shape[1] // 16].tolist()
            indices = [first.setdefault(tuple(row), index) for index, row in enumerate(samples)]
            if len(first) <= (1 - DOUBTFUL_SHARE / 2) * len(rows):
                twins, own = torch.tensor(indices, device=rows.device), torch.arange(len(rows))
                equal = (rows == rows[twins]).all(1)
                found.append(Copies(weight, axis, torch.where(equal, twins, own.to(rows.device))))
    return found


def measure_symmetry(subject: Subject, call: ModelCall, candidates: list[Copies]) -> list[Copies]:
    """Push on the outputs at random. Returns the candidates that this did not settle."""
    alike = {
        copies: units
        for copies in candidates
        if (units := copies.matching(copies.weight.tensor)).float().mean() > DOUBTFUL_SHARE
    }
    if not alike:
        return candidates
    settled = set()
    with subject.trial("steady") as trial:
        outputs = [t for t in tensors_in(trial.forward(call)) if t.requires_grad]
        torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])
        for copies, units in alike.items():
            gradient = copies.weight.tensor.grad
            if gradient is None or not gradient.any():
                continue
            settled.add(copies)
            active = _units(gradient, copies.axis).any(1)
            count = int((units & copies.matching(gradient)).sum())
            subject.note(
                "symmetry",
                parameter=copies.weight.info.name,
                copies=count,
                active=int(active.sum()),
                units=len(units),
            )
    return [copies for copies in candidates if copies not in settled]


def _unit_axes(weight: Weight) -> tuple[int, ...]:
    module, tensor = weight.owner.module, weight.tensor
    # A lookup table's rows are entries, not units.
    if tensor.ndim < 2 or not tensor.numel() or isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return ()
    if isinstance(module, nn.modules.conv._ConvNd):
        return (1,) if module.transposed else (0,)
    return (0,) if isinstance(module, _ROWS_ARE_UNITS) or tensor.ndim > 2 else (0, 1)


def _units(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    tensor = tensor.detach()
    return (tensor.transpose(0, 1) if axis else tensor).flatten(1)
