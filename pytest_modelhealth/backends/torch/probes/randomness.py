"""What makes two calls in eval mode differ: a random mask, deliberate sampling, or kept state."""

from __future__ import annotations

import torch

from pytest_modelhealth.backends.probing import ROUNDING
from pytest_modelhealth.backends.tensors.differences import relative_change
from pytest_modelhealth.backends.torch.capture.recorder import ModelCall
from pytest_modelhealth.backends.torch.probes.calls import Op
from pytest_modelhealth.backends.torch.probes.predicting import Predictor
from pytest_modelhealth.backends.torch.probes.trace import Comparison, Event, Trace, ancestry

MOST_SEEDS = 24
_UNIFORM, _MASK = "uniform", "mask"
_THRESHOLDS = frozenset(["lt", "le", "gt", "ge", "floor", "round", "ceil", "heaviside"])
_KEEP_UNIFORM = frozenset(
    """
    add radd sub mul div truediv to type_as float view reshape unsqueeze expand expand_as
    """.split()
)


def _randomness_of(op: Op, parents: list[Event]) -> str | None:
    """Marks keep-or-drop masks, and the uniform noise that one may be made of."""
    if _is_active_dropout(op):
        return _MASK
    if any(parent.reads_input for parent in parents):
        return None  # odds that depend on the data are a distribution, sampled on purpose
    if op.name in ("rand", "rand_like", "uniform"):
        return _UNIFORM
    is_coin = op.name.startswith("randint") and 2 in [a for a in op.args[:3] if isinstance(a, int)]
    if op.name == "bernoulli" or is_coin:
        return _MASK
    if any(parent.remark == _UNIFORM for parent in parents):
        return _MASK if op.name in _THRESHOLDS else _UNIFORM if op.name in _KEEP_UNIFORM else None
    return None


def _is_active_dropout(op: Op) -> bool:
    if op.name == "scaled_dot_product_attention":
        return bool(op.arg(4, "dropout_p"))
    if op.name == "multi_head_attention_forward":
        return bool(op.arg(10, "dropout_p") and op.arg(13, "training", True))
    if op.name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        layers, rate, training = [a for a in op.args if isinstance(a, int | float)][1:4]
        return bool(layers > 1 and rate and training)
    if "dropout" in op.name:
        return bool(op.arg(1, "p") and op.arg(2, "training", op.kwargs.get("train")))
    return False


def explain_draws(predict: Predictor, call: ModelCall, *, from_host: bool) -> None:
    """The call drew random numbers. `from_host`: from Python or numpy, which no trace sees."""
    subject = predict.trial.subject
    trace, result = predict.traced(call, remark=_randomness_of)
    masks, upstream = [e for e in trace.events if e.remark == _MASK], ancestry(result)
    if applied := [event for event in masks if event in upstream]:
        for event in {(event.layer, event.location): event for event in applied}.values():
            subject.note("randomness", cause="mask", **event.site())
        return
    # A coin that steers control flow may fall the same way for many seeds.
    for seed in range(1, MOST_SEEDS if masks or from_host else 2):
        other, twin = predict.traced(call, seed)
        change = _change(result, twin)
        if change > ROUNDING:
            cause, event = _cause(trace, other, result, may_branch=bool(masks) or from_host)
            subject.note("randomness", cause=cause, change=change, **event.site())
            return


def _cause(first: Trace, second: Trace, result: Event, *, may_branch: bool) -> tuple[str, Event]:
    pairs = zip(first.events, second.events, strict=False)
    fork = next((index for index, (a, b) in enumerate(pairs) if a.key != b.key), None)
    if may_branch and fork is not None:
        longer = max(first, second, key=lambda trace: len(trace.events))
        return "mask", longer.events[fork]
    comparison = Comparison(first, second)
    origin = comparison.origin(result, relative_change)
    twin = comparison.twin(origin)
    if not may_branch or twin is None or twin.value is None or origin.value is None:
        return "sampling", origin
    return "sampling" if torch.equal(origin.value == 0, twin.value == 0) else "mask", origin


def explain_state(predict: Predictor, call: ModelCall, other: ModelCall, change: float) -> None:
    """Two calls with one seed differed, so something outlives a call. Find who reads it."""
    first, result = predict.traced(call)
    predict(other)
    second, twin = predict.traced(call)
    site = {"layer": call.layer.node.name, "location": None, "operation": "forward"}
    if size := _change(result, twin):
        site = Comparison(first, second).origin(result, relative_change, size / 1e3).site()
    predict.trial.subject.note("randomness", cause="state", change=change, **site)


def _change(event: Event, twin: Event) -> float:
    if event.value is None or twin.value is None:
        return 0.0
    change = relative_change(event.value, twin.value)
    return 1.0 if change is None else change
