"""Units that are copies of each other, and that no target could tell apart."""

from __future__ import annotations

import torch
from torch import nn

from pytest_modelhealth.backends.tensors.twins import DOUBTFUL_SHARE, Twins
from pytest_modelhealth.backends.torch.capture.recorder import ModelCall
from pytest_modelhealth.backends.torch.layout import Weight
from pytest_modelhealth.backends.torch.probes.subject import Subject
from pytest_modelhealth.backends.torch.trees import tensors_in

Copies = tuple[Weight, Twins]
_ROWS_ARE_UNITS = (nn.Linear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)


def find_copies(weights: list[Weight]) -> list[Copies]:
    found = ((w, Twins.of(w.tensor, axis)) for w in weights for axis in _unit_axes(w))
    return [(weight, twins) for weight, twins in found if twins]


def measure_symmetry(subject: Subject, call: ModelCall, candidates: list[Copies]) -> list[Copies]:
    """Push on the outputs at random. Returns the candidates that this did not settle."""
    alike = [(w, t) for w, t in candidates if t.matching(w.tensor).float().mean() > DOUBTFUL_SHARE]
    if not alike:
        return candidates
    settled = set()
    with subject.trial("steady") as trial:
        outputs = [t for t in tensors_in(trial.forward(call)) if t.requires_grad]
        torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])
        for weight, twins in alike:
            if (gradient := weight.tensor.grad) is not None and gradient.any():
                settled.add((weight, twins))
                facts = twins.facts(weight.tensor, gradient)
                subject.note("symmetry", parameter=weight.name, **facts)
    return [copies for copies in candidates if copies not in settled]


def _unit_axes(weight: Weight) -> tuple[int, ...]:
    module, tensor = weight.owner.module, weight.tensor
    # A lookup table's rows are entries, not units, unless it is used whole, as learned queries are.
    is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag) and weight.owner.node.calls
    if tensor.ndim < 2 or not tensor.numel() or is_table:
        return ()
    if isinstance(module, nn.modules.conv._ConvNd):
        return (1,) if module.transposed else (0,)
    return (0,) if isinstance(module, _ROWS_ARE_UNITS) or tensor.ndim > 2 else (0, 1)
