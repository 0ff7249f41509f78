"""Whether the prediction is the same for every sample, and the call that makes it so."""

from __future__ import annotations

import torch

from pytest_modelhealth.backends.probing import DOUBTFUL_SPREAD
from pytest_modelhealth.backends.tensors.differences import as_real, relative_spread
from pytest_modelhealth.backends.tensors.unpacking import is_strided
from pytest_modelhealth.backends.torch.capture.recorder import ModelCall
from pytest_modelhealth.backends.torch.layout import Weight
from pytest_modelhealth.backends.torch.probes.dormant import switch_on
from pytest_modelhealth.backends.torch.probes.predicting import Predictor
from pytest_modelhealth.backends.torch.probes.subject import Subject
from pytest_modelhealth.backends.torch.probes.trace import Comparison, Event, ancestry
from pytest_modelhealth.backends.torch.probes.variants import main_input, per_sample, rolled

SUMS = {"mean", "sum", *(f"{kind}avg_pool{n}d" for kind in ("", "adaptive_") for n in (1, 2, 3))}
_OFFSET_SPREAD = 0.01
_CANCELLED = 1e-5  # of the size of what was summed


class Sums:
    """Watches the first pass for a sum that leaves only rounding noise."""

    def __init__(self) -> None:
        self._remainders: list[torch.Tensor] = []

    def see(self, given: torch.Tensor, result: torch.Tensor) -> None:
        if is_strided(given) and given.numel() and result.numel() > 1:
            size = given.detach()[0].abs().mean().clamp(min=1e-30)
            self._remainders.append((result.detach().abs().mean() / size).float())

    def cancel_somewhere(self) -> bool:
        return bool(self._remainders) and bool(torch.stack(self._remainders).min() < _CANCELLED)


def seems_collapsed(call: ModelCall, prediction: torch.Tensor, axis: int) -> bool:
    per_sample(call, axis)
    size = main_input(call, axis).shape[axis]
    axes = [index for index, length in enumerate(prediction.shape) if length == size] or [0]
    # The first values of each sample decide: a full pass over a language model's logits is slow.
    heads = (prediction.movedim(index, 0).reshape(prediction.shape[index], -1) for index in axes)
    views = (as_real(head[:, :: 1 + head.shape[1] // 4096]) for head in heads)
    return any(len(v) > 1 and relative_spread(v, v.roll(1, 0)) < DOUBTFUL_SPREAD for v in views)


def measure_collapse(
    subject: Subject, call: ModelCall, dormant: list[Weight], axis: int, *, at_start: bool = False
) -> None:
    """How much the prediction moves when each sample takes another's place, and where that ends."""
    with subject.trial("steady") as trial:
        switch_on(dormant)
        predict = Predictor(trial, subject.promises.output)
        first, result = predict.traced(call)
        comparison = Comparison(first, predict.traced(rolled(call, axis))[0])

    def spread(event: Event) -> float:
        size = comparison.change(event, relative_spread)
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
    facts["on_offset"] = result.value is not None and _is_one_offset(result.value, axis)
    subject.note("collapse", **facts, **site, at_start=at_start)


def _is_one_offset(prediction: torch.Tensor, axis: int) -> bool:
    """Whether all of a sample's many values lie near one constant, as after a prior bias."""
    values = as_real(prediction)
    is_wide = values.ndim > axis and values.numel() > values.shape[axis]
    return is_wide and bool(values.std() < _OFFSET_SPREAD * values.mean().abs())


def _cancels(event: Event) -> bool:
    """Whether a sum leaves only rounding noise, which differs by sample but carries nothing."""
    given = event.parents[0].value if event.parents else None
    if event.value is None or given is None or event.name not in SUMS:
        return False
    return bool(as_real(event.value).abs().mean() < _CANCELLED * as_real(given).abs().mean())
