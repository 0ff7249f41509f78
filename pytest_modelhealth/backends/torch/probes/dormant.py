"""Measures signal and gradient again with zero-initialised factors and layer scales switched on.

Those start silent by design and wake with training. Only what stays silent here is a fault.
"""

from __future__ import annotations

from typing import Any

import torch

from pytest_modelhealth.backends.probing import DOUBTFUL_SPREAD
from pytest_modelhealth.backends.torch.layout import Weight
from pytest_modelhealth.backends.torch.probes.calls import Frame
from pytest_modelhealth.backends.torch.probes.predicting import Predictor
from pytest_modelhealth.backends.torch.probes.subject import Replay, Subject
from pytest_modelhealth.backends.torch.probes.trace import Comparison, Event, ancestry, as_real
from pytest_modelhealth.backends.torch.probes.variants import main_input, per_sample, rolled
from pytest_modelhealth.backends.torch.recorder import ModelCall
from pytest_modelhealth.backends.torch.trees import tensors_in

SUMS = {"mean", "sum", *(f"{kind}avg_pool{n}d" for kind in ("", "adaptive_") for n in (1, 2, 3))}
CANCELLED = 1e-5  # of the size of what was summed


def _switch_on(weights: list[Weight]) -> None:
    generator = torch.Generator().manual_seed(0)
    for weight in weights:
        data = weight.tensor.data
        if weight.tensor is weight.owner.module._parameters.get("bias"):
            weight.tensor.data = torch.zeros_like(
                data
            )  # it gates nothing, and would drown a signal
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
        _switch_on(dormant)
        trial.stack.on_leave.append(await_gradient)
        replay().backward()
    subject.note("awake_gradients", norms={name: total**0.5 for name, total in squares.items()})


def seems_collapsed(call: ModelCall, prediction: torch.Tensor, axis: int) -> bool:
    per_sample(call, axis)
    size = main_input(call, axis).shape[axis]
    axes = [index for index, length in enumerate(prediction.shape) if length == size] or [0]
    # The first values of each sample decide: a full pass over a language model's logits is slow.
    heads = (prediction.movedim(index, 0).reshape(prediction.shape[index], -1) for index in axes)
    views = (as_real(head[:, :: 1 + head.shape[1] // 4096]) for head in heads)
    return any(len(v) > 1 and _spread(v, v.roll(1, 0)) < DOUBTFUL_SPREAD for v in views)


def measure_collapse(
    subject: Subject, call: ModelCall, dormant: list[Weight], axis: int, *, at_start: bool = False
) -> None:
    """How much the prediction moves when each sample takes another's place, and where that ends."""
    with subject.trial("steady") as trial:
        _switch_on(dormant)
        predict = Predictor(trial, subject.promises.output)
        first, result = predict.traced(call)
        comparison = Comparison(first, predict.traced(rolled(call, axis))[0])

    def spread(event: Event) -> float:
        size = comparison.change(event, _spread)
        return 1.0 if size is None else size

    # The last call that still saw the samples differ, and did not pass it on.
    site, before = {"layer": call.layer.node.name, "location": None, "operation": None}, 1.0
    upstream, cancels = ancestry(result), False
    for event in reversed([e for e in first.events if e in upstream and e.reads_input]):
        parents = [spread(parent) for parent in event.parents if parent.reads_input]
        is_last = spread(event) < DOUBTFUL_SPREAD <= max(parents, default=1.0)
        if (is_last and not site["operation"]) or _cancels(event):
            site, before, cancels = event.site(), max(parents, default=1.0), _cancels(event)
    facts = {"spread": spread(result), "spread_before": before, "cancels": cancels}
    subject.note("collapse", **facts, **site, at_start=at_start)


def _cancels(event: Event) -> bool:
    """Whether a sum leaves only rounding noise, which differs by sample but carries nothing."""
    given = event.parents[0].value if event.parents else None
    if event.value is None or given is None or event.name not in SUMS:
        return False
    return bool(as_real(event.value).abs().mean() < CANCELLED * as_real(given).abs().mean())


def _spread(first: torch.Tensor, second: torch.Tensor) -> float:
    if first.shape != second.shape:
        return 1.0
    first, second = as_real(first), as_real(second)
    ordinary = (first.abs() < 1e8) & (second.abs() < 1e8)
    if not ordinary.any():
        return 1.0
    first, second = first[ordinary], second[ordinary]
    return float((first - second).norm() / first.norm().clamp(min=1e-300))
