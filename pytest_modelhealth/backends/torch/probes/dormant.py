"""Weights that start silent by design and wake with training. Only what stays silent is a fault.

Those are zero-initialised factors, layer scales, and the half-shut gates of a recurrent layer.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from pytest_modelhealth.backends.torch.graphs import touched
from pytest_modelhealth.backends.torch.layout import Weight
from pytest_modelhealth.backends.torch.probes.calls import Frame
from pytest_modelhealth.backends.torch.probes.subject import Replay, Subject, blaming
from pytest_modelhealth.backends.torch.trees import tensors_in
from pytest_modelhealth.checks.kinds.vanishing_gradient import SwitchedOnGradients

# By how much to shift the bias of each gate, so that it lets 88% of the input through.
_OPEN_GATES = {(nn.LSTM, nn.LSTMCell): (2, 0, 0, 2), (nn.GRU, nn.GRUCell): (0, -2, 0)}


def gate_shifts(weight: Weight) -> tuple[int, ...]:
    if not weight.name.rpartition(".")[2].startswith("bias_ih"):
        return ()
    return next((s for cls, s in _OPEN_GATES.items() if isinstance(weight.owner.module, cls)), ())


def switch_on(weights: list[Weight]) -> None:
    generator = torch.Generator().manual_seed(0)
    for weight in weights:
        data = weight.tensor.data
        if shifts := gate_shifts(weight):
            each = data.new_tensor(shifts).repeat_interleave(len(data) // len(shifts))
            weight.tensor.data = data + each
        elif weight.tensor is weight.owner.module._parameters.get("bias"):
            weight.tensor.data = torch.zeros_like(
                data
            )  # it gates nothing, and would drown a signal
        else:
            is_matrix = sum(size > 1 for size in data.shape) > 1
            scale = data[0].numel() ** -0.5 if is_matrix else 0.1
            weight.tensor.data = (scale * torch.randn(data.shape, generator=generator)).to(data)


def measure_gradients(subject: Subject, replay: Replay, dormant: list[Weight]) -> None:
    """The norm of the gradient at each layer's output."""
    squares: dict[str, float] = {}

    def await_gradient(frame: Frame, output: Any) -> None:
        def arrived(gradient: torch.Tensor | None) -> None:
            if gradient is not None and not gradient.is_nested:
                name, square = (
                    frame.layer.node.name,
                    gradient.to_dense().cpu().abs().double().square().sum(),
                )
                squares[name] = squares.get(name, 0.0) + float(square)

        for tensor in tensors_in(output):
            if touched(tensor.grad_fn) is not None:
                tensor.register_hook(arrived)

    with subject.trial("train") as trial, blaming(subject.layout):
        switch_on(dormant)
        trial.stack.on_leave.append(await_gradient)
        replay().backward()
    norms = {name: total**0.5 for name, total in squares.items()}
    subject.note(SwitchedOnGradients, [SwitchedOnGradients(norms=norms)])
