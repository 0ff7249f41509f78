"""Every call of one pass, as events. Made only on doubt."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from contextlib import AbstractContextManager
from typing import Any

import torch

from pytest_modelhealth.backends.tensors.unpacking import is_strided, to_array
from pytest_modelhealth.backends.torch.probes.calls import Op, Stack, TensorMap, seeing_calls
from pytest_modelhealth.backends.torch.probes.draws import Draws
from pytest_modelhealth.backends.torch.probes.flow import LEAVE_TORCH
from pytest_modelhealth.backends.torch.trees import tensors_in
from pytest_modelhealth.compare.adapter import Patch
from pytest_modelhealth.compare.traces import Event


class Tracer:
    def __init__(self, stack: Stack, *, values: bool = False, patch: Patch | None = None) -> None:
        self.stack = stack
        self.events: list[Event] = []
        self._keeps_values, self._patch = values, patch
        self._made_by: TensorMap[Event] = TensorMap()
        self._counts: Counter[tuple[str, str]] = Counter()
        self._node_numbers: list[int] = []
        self._positions: dict[Event, int] = {}
        self.draws = Draws(self._made_by)

    def tracing(self) -> AbstractContextManager[None]:
        return seeing_calls(self._handle)

    def event_of(self, tensor: torch.Tensor) -> Event | None:
        return self._made_by.get(tensor)

    def maker_of(self, node: Any) -> Event | None:
        """The call that put a node into the autograd graph, found by the node's number."""
        index = bisect_right(self._node_numbers, node._sequence_nr())
        return self.events[index] if index < len(self.events) else None

    def _handle(self, op: Op, func: Any) -> Any:
        result = func(*op.args, **op.kwargs)
        inputs = [] if op.copies_form_only else op.inputs()
        parents = [event for tensor in inputs if (event := self._made_by.get(tensor))]
        parents.sort(key=self._positions.__getitem__)
        frames, layer, location = self.stack.frames, self.stack.path, self.stack.location()
        given = set(map(id, tensors_in(frames[0].arguments))) if frames else set()
        reads_input = any(one.reads_input for one in parents) or any(id(t) in given for t in inputs)
        for parent in parents if op.name in LEAVE_TORCH else ():
            parent.left_framework = True
        for output in op.outputs(result):
            self._counts[layer, op.name] += 1
            key = layer, op.name, self._counts[layer, op.name]
            shape = tuple(output.shape) if is_strided(output) else None
            event = Event(op.name, layer, location, key, parents, shape, reads_input)
            if self._keeps_values and shape is not None and frames and not output.is_meta:
                self.draws.see(event, op, output, given)
                self._keep_value(event, output)
            self._positions[event] = len(self.events)
            self.events.append(event)
            self._node_numbers.append(torch.autograd._get_sequence_nr())
            self._made_by.set(output, event)
        return result

    def _keep_value(self, event: Event, output: torch.Tensor) -> None:
        event.value = to_array(output)
        event.epsilon = torch.finfo(output.dtype).eps if output.is_floating_point() else 0.0
        if self._patch and (value := self._patch(event)) is not None:
            output.data = torch.from_numpy(value).to(output)
            event.value = value
