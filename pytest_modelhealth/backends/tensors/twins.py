"""Units of a weight that start as copies of each other, and whether they stay so."""

from __future__ import annotations

from dataclasses import dataclass

import torch

DOUBTFUL_SHARE = 0.4
_SAME = 1e-3  # relative to a row's largest value; rounding differs from row to row


@dataclass(eq=False)
class Twins:
    axis: int  # along which the units lie
    firsts: torch.Tensor  # for each unit, the first one that equals it

    @classmethod
    def of(cls, weight: torch.Tensor, axis: int) -> Twins | None:
        """None where too few units have a twin to matter. A few columns mostly settle that."""
        rows = _units(weight, axis)
        most_distinct = (1 - DOUBTFUL_SHARE / 2) * len(rows)
        if len(rows) < 2 or len(set(rows[:, 0].tolist())) > most_distinct:
            return None
        first: dict[tuple[float, ...], int] = {}
        samples = rows[:, :: 1 + rows.shape[1] // 16].tolist()
        indices = [first.setdefault(tuple(row), index) for index, row in enumerate(samples)]
        if len(first) > most_distinct:
            return None
        firsts = torch.tensor(indices, device=rows.device)
        own = torch.arange(len(rows), device=rows.device)
        return cls(axis, torch.where((rows == rows[firsts]).all(1), firsts, own))

    def matching(self, values: torch.Tensor) -> torch.Tensor:
        """The units whose non-zero `values` equal those of a unit that started as their copy."""
        rows = _units(values, self.axis)
        # Sorting by start, then by a weighted sum, makes equal rows neighbours.
        sums = (rows.abs().float() * torch.linspace(1, 2, rows.shape[1], device=rows.device)).sum(1)
        order = sums.argsort()
        order = order[self.firsts[order].argsort(stable=True)]
        rows, firsts = rows[order], self.firsts[order]
        sizes = rows[1:].abs().amax(1)
        same = ((rows[1:] - rows[:-1]).abs().amax(1) <= _SAME * sizes) & (sizes > 0)
        same &= firsts[1:] == firsts[:-1]
        paired = torch.cat([order[1:][same], order[:-1][same]])
        return torch.zeros_like(order, dtype=torch.bool).index_fill(0, paired, True)

    def facts(self, weight: torch.Tensor, gradient: torch.Tensor) -> dict[str, int]:
        """For the "symmetry" probe: how many of the units with a gradient still learn alike."""
        return {
            "copies": int((self.matching(weight) & self.matching(gradient)).sum()),
            "active": int(_units(gradient, self.axis).any(1).sum()),
            "units": len(self.firsts),
        }


def _units(tensor: torch.Tensor, axis: int) -> torch.Tensor:
    tensor = tensor.detach()
    return (tensor.transpose(0, 1) if axis else tensor).flatten(1)
