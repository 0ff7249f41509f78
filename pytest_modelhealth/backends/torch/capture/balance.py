"""How a fused projection's gradient is shared among its units, for the gate.

Queries and keys are two thirds of such a matrix, yet hold so little of its gradient that a
changed attention scale moves none of the whole tensor's statistics.
"""

from __future__ import annotations

import torch

from pytest_modelhealth.backends.torch.layout import Layout


def gradient_balances(layout: Layout) -> dict[str, torch.Tensor]:
    """The median unit's gradient over the RMS of all, for each matrix of three square parts."""
    balances = {}
    for name, weight in layout.weights.items():
        shape = weight.info.shape
        if len(shape) == 2 and max(shape) == 3 * min(shape) > 0 and not weight.shard.is_managed:
            gradient = weight.tensor.grad
            if type(gradient) is torch.Tensor and gradient.layout == torch.strided:
                wide = torch.promote_types(gradient.dtype, torch.float32)  # float16 would overflow
                norms = gradient.detach().norm(dim=shape.index(min(shape)), dtype=wide).float()
                balances[name] = norms.sort().values[len(norms) // 2] / norms.square().mean().sqrt()
    return balances
