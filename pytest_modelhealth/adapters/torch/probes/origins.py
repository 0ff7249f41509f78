"""Replays a step to find the operation whose NaN or Inf reaches the loss or a gradient.

The first non-finite operation is often innocent: a mask, or a NaN that is removed later. So each
non-finite storage carries the origin of its values, and only the one that arrives is reported.
"""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.private import TorchDispatchMode
from pytest_modelhealth.adapters.tensors.unpacking import is_strided
from pytest_modelhealth.adapters.torch.probes.calls import Frame
from pytest_modelhealth.adapters.torch.probes.subject import Replay, Subject, Trial, blaming
from pytest_modelhealth.adapters.torch.probes.trace import Tracer
from pytest_modelhealth.adapters.torch.trees import tensors_in
from pytest_modelhealth.checks.kinds.nonfinite import Origin
from pytest_modelhealth.compare.adapter import CannotProbe


class _Origin(NamedTuple):
    facts: dict[str, Any]
    is_constant: bool  # an Inf that somebody wrote down, as in a mask


class _Origins(TorchDispatchMode):
    def __init__(self, trace: Tracer) -> None:
        super().__init__()
        self._trace = trace
        self._by_storage: dict[int, _Origin] = {}

    def of(self, tensor: torch.Tensor) -> _Origin | None:
        return self._by_storage.get(_storage(tensor))

    def mark(self, tensor: torch.Tensor, **facts: Any) -> None:
        """Blame a tensor that was non-finite before any operation ran."""
        if value := _bad_value(tensor):
            self._by_storage[_storage(tensor)] = _Origin(facts | {"value": value}, value == "-inf")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, arguments = func.overloadpacket.__name__.strip("_"), (*args, *(kwargs or {}).values())
        # Before the call, since an in-place one overwrites them.
        inputs = [(value, self.of(t)) for t in tensors_in(arguments) if (value := _bad_value(t))]
        result = func(*args, **(kwargs or {}))
        if "empty" not in name:  # fresh memory holds anything
            for output in tensors_in(result):
                if value := _bad_value(output):
                    self._by_storage[_storage(output)] = self._blame(name, value, inputs, arguments)
        return result

    def _blame(
        self, name: str, value: str, inputs: list[tuple[str, _Origin | None]], arguments: Any
    ) -> _Origin:
        known = [(bad, origin) for bad, origin in inputs if origin]
        for bad, origin in sorted(known, key=lambda pair: pair[0] != "nan"):
            is_mask = origin.is_constant or (bad == "-inf" and "softmax" in name)
            if bad == "nan" or not is_mask:
                return origin
        facts = self._site(name) | {"value": value, "after_mask": bool(inputs)}
        if value == "nan":
            return _Origin(facts, False)
        written = any(isinstance(one, float) and math.isinf(one) for one in arguments)
        carried = any(bad == value for bad, _ in inputs) or name == "lift_fresh"
        return _Origin(facts, written or carried)

    def _site(self, name: str) -> dict[str, Any]:
        node, stack = private.running_node(), self._trace.stack
        if node is None:
            site = {"layer": stack.path, "location": stack.location(), "operation": name}
            return site | {"phase": "forward"}
        event = self._trace.maker_of(node) or self._trace.events[-1]
        return event.site() | {"phase": "backward"}


def find_origin(subject: Subject, replay: Replay, step: int) -> None:
    with subject.trial("train") as trial, blaming(subject.layout):
        origin = _replay(trial, replay)
    if origin:
        subject.note(Origin, [Origin(step=step, **origin.facts)])


def _replay(trial: Trial, replay: Replay) -> _Origin | None:
    layout, trace = trial.subject.layout, Tracer(trial.stack)
    origins, outputs = _Origins(trace), []
    for name, weight in layout.weights.items():
        origins.mark(weight.tensor, layer=name, phase="weight")

    def mark_inputs(frame: Frame) -> None:
        if not trial.stack.frames:
            for tensor in tensors_in(frame.arguments):
                if (origin := origins.of(tensor)) is None or origin.facts["layer"] == "loss":
                    origins.mark(tensor, layer=frame.layer.node.name, phase="input")

    def keep_outputs(frame: Frame, output: Any) -> None:
        if not trial.stack.frames:
            outputs.extend(tensors_in(output))

    trial.stack.on_enter.append(mark_inputs)
    trial.stack.on_leave.append(keep_outputs)
    loss = torch.zeros(())
    # A loss that cannot be repeated still leaves the model's outputs to look at.
    with origins, trace.tracing(), suppress(CannotProbe):
        loss = replay()
        if loss.requires_grad:
            loss.backward()
    gradients = [w.tensor.grad for w in layout.trainable() if w.tensor.grad is not None]
    arrivals = [loss, *reversed(gradients), *outputs]
    return next((origins.of(t) for t in arrivals if _bad_value(t) and origins.of(t)), None)


def _storage(tensor: torch.Tensor) -> int:
    return (
        (private.sparse_values(tensor) if tensor.is_sparse else tensor).untyped_storage().data_ptr()
    )


def _bad_value(tensor: torch.Tensor) -> str | None:
    if tensor.is_sparse:
        tensor = private.sparse_values(tensor)
    is_plain = is_strided(tensor) and not tensor.is_meta
    if not is_plain or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    with private.DisableTorchDispatch(), private.DisableTorchFunction(), torch.no_grad():
        if tensor.element_size() == 1 or tensor.isfinite().all():
            return None
        if tensor.isnan().any():
            return "nan"
        return "inf" if tensor.is_complex() or tensor.isposinf().any() else "-inf"
