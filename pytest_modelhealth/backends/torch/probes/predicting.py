"""Picks, from all that a model returns, the prediction that probes compare."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from pytest_modelhealth.backends.probing import CannotProbe
from pytest_modelhealth.backends.tensors.unpacking import is_strided
from pytest_modelhealth.backends.torch.capture.recorder import ModelCall
from pytest_modelhealth.backends.torch.probes.calls import Frame, Op
from pytest_modelhealth.backends.torch.probes.subject import Trial
from pytest_modelhealth.backends.torch.probes.trace import Event, Trace
from pytest_modelhealth.backends.torch.trees import field, tensors_in
from pytest_modelhealth.dump.names import join
from pytest_modelhealth.errors import ModelHealthError, did_you_mean


class Predictor:
    """Runs calls without gradients within one trial."""

    def __init__(self, trial: Trial, selector: str | int | None) -> None:
        self.trial = trial
        self.output: Any = None  # of the latest call, whole
        self._selector = selector
        self._path = join(trial.subject.layout.root, str(selector))
        self._inner: Any = None
        trial.stack.on_leave.append(self._leave)

    def __call__(self, call: ModelCall, seed: int = 0) -> torch.Tensor:
        self._inner = None
        with torch.no_grad():
            self.output = self.trial.forward(call, seed)
        # A model that returns only its loss has its prediction in the last layer that it ran.
        for candidate in (self._selected(self.output), self._inner):
            if (tensor := _first_array(candidate)) is not None:
                return tensor
        raise CannotProbe("the model returns no floating-point tensor; pass output=")

    def traced(
        self,
        call: ModelCall,
        seed: int = 0,
        *,
        keep_values: bool = True,
        remark: Callable[[Op, list[Event]], Any] | None = None,
    ) -> tuple[Trace, Event]:
        trace = Trace(self.trial.stack, keep_values, remark)
        with trace.tracing():
            prediction = self(call, seed)
        event = trace.event_of(prediction)
        if event is None:  # made by code that a trace cannot enter, such as TorchScript
            node, value = call.layer.node, prediction.clone()
            key = node.name, "forward", 0
            event = Event("forward", node.name, node.definition, key, [], None, True, value)
            trace.events.append(event)
        return trace, event

    def _leave(self, frame: Frame, output: Any) -> None:
        if self._selector is None:
            if _first_array(output) is not None:
                self._inner = output
        elif frame.layer.node.name == self._path:
            self._inner = output

    def _selected(self, output: Any) -> Any:
        selector = self._selector
        if selector is None:
            return output
        part = field(output, selector)
        # A key comes before a layer of that name, and a layer before a mere attribute.
        if tensors_in(part) and (isinstance(output, Mapping | tuple | list) or self._inner is None):
            return part
        if self._inner is not None:
            return self._inner
        keys = list(output) if isinstance(output, Mapping) else []
        names = [*map(str, keys), *self.trial.subject.header.nodes]
        raise ModelHealthError(
            f"output={selector!r} is no key or index of the model's output, and no layer that it "
            f"calls.{did_you_mean(selector, names)}"
        )


def _first_array(value: Any) -> torch.Tensor | None:
    for tensor in tensors_in(value):
        if (
            is_strided(tensor)
            and (tensor.is_floating_point() or tensor.is_complex())
            and tensor.numel() > 1
        ):
            return tensor
    return None
