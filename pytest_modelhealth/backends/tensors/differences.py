"""How far apart two results are."""

from __future__ import annotations

import torch

_MASK = 1e8  # a larger magnitude stands for "never", not for a quantity


def relative_change(first: torch.Tensor, second: torch.Tensor) -> float | None:
    """The largest difference over the first's RMS. Masks and NaN count only where they moved."""
    if first.shape != second.shape or not first.numel():
        return None
    if torch.equal(first, second):
        return 0.0
    first, second = (as_real(tensor) for tensor in (first, second))
    ordinary = first.abs() < _MASK
    if not torch.equal(ordinary, second.abs() < _MASK):
        return 1.0
    first, second = first[ordinary], second[ordinary]
    if not first.numel():
        return 0.0
    scale = torch.maximum(first.square().mean(), second.square().mean()).sqrt()
    return float((first - second).abs().max() / scale.clamp(min=1e-300))


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().cpu()
    return (tensor.abs() if tensor.is_complex() else tensor).double()


def relative_spread(first: torch.Tensor, second: torch.Tensor) -> float:
    """The norm of the difference over that of the first, leaving out masks and NaN."""
    if first.shape != second.shape:
        return 1.0
    first, second = as_real(first), as_real(second)
    ordinary = (first.abs() < _MASK) & (second.abs() < _MASK)
    if not ordinary.any():
        return 1.0
    first, second = first[ordinary], second[ordinary]
    return float((first - second).norm() / first.norm().clamp(min=1e-300))
