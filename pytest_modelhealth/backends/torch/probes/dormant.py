"""Switches on zero-initialised factors and layer scales, and measures the gradients again.

Those start silent by design and wake with training. Only what stays silent here is a fault.
"""

from __future__ import annotations

from typing import Any

import torch

from pytest_modelhealth.backends.tensors.differences import as_real
from pytest_modelhealth.backends.torch.layout import Weight
from pytest_modelhealth.backends.torch.probes.calls import Frame
from pytest_modelhealth.backends.torch.probes.subject import Replay, Subject
from pytest_modelhealth.backends.torch.trees import tensors_in


def switch_on(weights: list[Weight]) -> None:
    generator = torch.Generator().manual_seed(0)
    for weight in weights:
        data = weight.tensor.data
        if weight.tensor is weight.owner.module._parameters.get("bias"):
            # It gates nothing, and would drown a signal.
            weight.tensor.data = torch.zeros_like(data)
            continue
        is_matrix = sum(size > 1 for size in data.shape) > 1
        scale = data[0].numel() ** -0.5 if is_matrix else 0.1
        weight.tensor.data = (scale * torch.randn(data.shape, generator=generator)).to(data)


def measure_gradients(subject: Subject, replay: Replay, dormant: list[Weight]) -> None:
    """The norm of the gradient at each layer's output."""
    squares: dict[str, float] = {}

    def await_gradient(frame: Frame, output: Any) -> None:
        def arrived(gradient: torch.Tensor | None) -> None:
            if gradient is not None and not gradient.is_nested:
                name, square = frame.layer.node.name, as_real(gradient.to_dense()).square().sum()
                squares[name] = squares.get(name, 0.0) + float(square)

        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(arrived)

    with subject.trial("train") as trial:
        switch_on(dormant)
        trial.stack.on_leave.append(await_gradient)
        replay().backward()
    subject.note("awake_gradients", norms={name: total**0.5 for name, total in squares.items()})
