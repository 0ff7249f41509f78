"""Calls each hand-written layer that may be a norm by itself, on inputs of known sizes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from pytest_modelhealth.adapters.listeners import Call
from pytest_modelhealth.adapters.tensors.modes import unobserved
from pytest_modelhealth.adapters.tensors.unpacking import is_strided
from pytest_modelhealth.adapters.torch.capture.recorder import ModelCall
from pytest_modelhealth.adapters.torch.layout import Layout
from pytest_modelhealth.adapters.torch.probes.subject import Subject, Trial, blaming
from pytest_modelhealth.adapters.torch.probes.trace import Tracer
from pytest_modelhealth.adapters.torch.trees import copied, tensors_in
from pytest_modelhealth.checks.kinds.broken_norm import NormFault
from pytest_modelhealth.compare.adapter import ModelRaised
from pytest_modelhealth.compare.traces import Event, ancestry

# Only its name says that a norm aims at a size of 1, and not at a length of 1.
_PROMISES_UNIT_SIZE = re.compile(r"(rms|layer|group|instance|batch)_?norm(\dd)?$", re.IGNORECASE)
_SPREADS = frozenset("var std var_mean std_mean norm linalg_norm linalg_vector_norm".split())
_STEP = 8.0  # from one size of the input to the next
_POWER_SLACK, _SIZE_SLACK = 0.15, 1.3
_LARGE_EPS = 0.01


class Norms:
    """Keeps one call of each such class and setting. Its `listener` hears the first pass."""

    def __init__(self, layout: Layout) -> None:
        self.calls: list[ModelCall] = []
        alike = {
            (type(one.module), *_settings(one.module)): one
            for one in reversed(layout.layers.values())
            if one.node.is_leaf
            and (not one.is_stock or (vars(one.module).get("eps") or 0) > _LARGE_EPS)
            and all(tensor.numel() in (1, *tensor.shape) for tensor in one.module.parameters())
        }
        self._waiting = {id(layer.module): layer for layer in alike.values()}

    def listener(self, call: Call) -> Call:
        def kept(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            output = call(module, *args, **kwargs)
            if (layer := self._waiting.pop(id(module), None)) and args:
                with unobserved():
                    if _is_data(args[0]) and _is_data(output) and args[0].shape == output.shape:
                        self.calls.append(ModelCall(layer, *copied((args, kwargs))))
            return output

        return kept

    def faults(self, subject: Subject) -> Iterator[NormFault]:
        """Call on the first step's weights."""
        with subject.trial("train") as trial:
            for call in self.calls:
                with suppress(ModelRaised):  # a norm takes any values
                    yield from _faults(trial, call)


def _settings(module: nn.Module) -> Iterator[Any]:
    return (v for v in vars(module).values() if type(v) in (bool, float, str) or callable(v))


def _is_data(value: Any) -> bool:
    return isinstance(value, Tensor) and is_strided(value) and value.is_floating_point()


def _faults(trial: Trial, call: ModelCall) -> Iterator[NormFault]:
    module, node, given = call.layer.module, call.layer.node, call.args[0].detach()
    data = torch.randn(given.shape, generator=torch.Generator().manual_seed(0)).to(given) + 1

    def run(values: Tensor) -> Any:
        args, kwargs = copied((call.args[1:], call.kwargs))
        with blaming(trial.subject.layout), trial.subject.autocast():
            return module(values.clone(), *args, **kwargs)

    def events() -> list[Event]:
        tracer = Tracer(trial.stack)
        with tracer.tracing():
            result = tracer.event_of(run(data))
        used = ancestry(filter(None, [result]))
        return [event for event in tracer.events if event in used and event.reads_input]

    def fault(name: str, value: float = 0.0, event: Event | None = None) -> NormFault:
        location = event.location if event else node.definition
        return NormFault(layer=node.name, location=location, fault=name, value=value)

    output, larger = run(data), run(data * _STEP)
    power = _power(output, larger)
    if abs(power) > _POWER_SLACK < abs(power - 1):
        # A curve such as a capsule's squash is no power law, and an activation takes no statistic.
        is_law = abs(_power(larger, run(data * _STEP**2)) - power) < _POWER_SLACK
        if is_law and (scaling := _scaling(events())):
            yield fault("power", power, scaling)
            return
    is_named = _PROMISES_UNIT_SIZE.search(type(module).__name__)
    if is_named and len(tensors_in((call.args, call.kwargs))) == 1 and _is_off(module, output):
        yield fault("size", _size(output))
    elif abs(power) <= _POWER_SLACK and _guard_fails(run, data):
        yield fault("guard", event=next((e for e in events() if e.operation == "sqrt"), None))


def _size(values: Tensor) -> float:
    return float(values.detach().float().square().mean().sqrt())


def _power(output: Tensor, larger: Tensor) -> float:
    """NaN, which passes no test, if it cannot be told."""
    sizes = _size(output), _size(larger)
    return (
        math.log(sizes[1] / sizes[0], _STEP) if all(0 < s < math.inf for s in sizes) else math.nan
    )


def _scaling(events: list[Event]) -> Event | None:
    """The call that scales the input by a measure of its own spread."""
    for event in events:
        before = {one.operation for one in ancestry(event.parents) if one.reads_input}
        by_hand = before & {"mean", "sum"} and before & {"pow", "square", "sqrt", "rsqrt"}
        if event.operation in ("mul", "div", "truediv") and (by_hand or before & _SPREADS):
            return event
    return None


def _is_off(module: nn.Module, output: Tensor) -> bool:
    """Judged only while each gain is one number, as it is before training."""
    tensors = [tensor.detach().flatten() for tensor in [*module.parameters()] or module.buffers()]
    if not module.training or any((tensor != tensor[:1]).any() for tensor in tensors):
        return False
    gains = [1.0, *(abs(float(tensor[0])) for tensor in tensors if len(tensor))]
    sizes = _size(output), _size(output - output.mean())  # not every norm centres
    return not any(g / _SIZE_SLACK <= size <= g * _SIZE_SLACK for g in gains for size in sizes)


def _guard_fails(run: Call, data: Tensor) -> bool:
    zeros = torch.zeros_like(data, requires_grad=True)
    output = run(zeros)
    if output.requires_grad and output.isfinite().all():
        output.backward(data.to(output))
    return zeros.grad is not None and not zeros.grad.isfinite().all()
