"""Every call of one pass, kept so that two passes can be compared. Made only on doubt."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_modelhealth.backends.probing import ROUNDING
from pytest_modelhealth.backends.tensors.differences import relative_change
from pytest_modelhealth.backends.tensors.unpacking import is_strided
from pytest_modelhealth.backends.torch.probes.calls import Op, Stack, TensorMap, seeing_calls
from pytest_modelhealth.backends.torch.probes.flow import LEAVE_TORCH

# How much a tensor changed where it should not have. None: that part of it cannot be told.
Change = Callable[[torch.Tensor, torch.Tensor], float | None]


@dataclass(eq=False)
class Event:
    """One output of one call."""

    name: str
    layer: str
    location: str | None
    key: tuple[str, str, int]  # pairs it with the same call of another pass
    parents: list[Event]
    shape: tuple[int, ...] | None
    reads_input: bool
    value: torch.Tensor | None = None
    remark: Any = None
    left_torch: bool = False  # as a number or an array, which may steer later calls

    def site(self) -> dict[str, Any]:
        return {"layer": self.layer, "location": self.location, "operation": self.name}


@dataclass
class Trace:
    stack: Stack
    keep_values: bool = False
    remark: Callable[[Op, list[Event]], Any] | None = None
    events: list[Event] = field(default_factory=list)
    _made_by: TensorMap[Event] = field(default_factory=TensorMap)
    _counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    _node_numbers: list[int] = field(default_factory=list)

    @contextmanager
    def tracing(self) -> Iterator[Trace]:
        with seeing_calls(self._handle):
            yield self

    def event_of(self, tensor: torch.Tensor) -> Event | None:
        return self._made_by.get(tensor)

    def maker_of(self, node: Any) -> Event | None:
        """The call that put a node into the autograd graph, found by the node's number."""
        index = bisect_right(self._node_numbers, node._sequence_nr())
        return self.events[index] if index < len(self.events) else None

    def forms(self) -> list[tuple[Any, ...]]:
        return [(event.key, event.shape) for event in self.events]

    def _handle(self, op: Op, func: Any) -> Any:
        inputs = [] if op.copies_form_only else op.inputs()
        parents = [event for tensor in inputs if (event := self._made_by.get(tensor))]
        result = func(*op.args, **op.kwargs)
        frames, layer, location = self.stack.frames, self.stack.path, self.stack.location()
        given = Op("", frames[0].arguments, {}).inputs() if frames else []
        reads_input = any(parent.reads_input for parent in parents) or any(
            tensor is argument for tensor in inputs for argument in given
        )
        for parent in parents if op.name in LEAVE_TORCH else ():
            parent.left_torch = True
        remark = self.remark(op, parents) if self.remark else None
        for output in op.outputs(result):
            self._counts[layer, op.name] += 1
            key = layer, op.name, self._counts[layer, op.name]
            is_dense = is_strided(output)
            shape = tuple(output.shape) if is_dense else None
            event = Event(op.name, layer, location, key, parents, shape, reads_input, None, remark)
            if self.keep_values and is_dense and frames:
                event.value = output.detach().clone()
            self.events.append(event)
            self._node_numbers.append(torch.autograd._get_sequence_nr())
            self._made_by.set(output, event)
        return result


def ancestry(event: Event) -> set[Event]:
    found, waiting = {event}, [event]
    while waiting:
        new = set(waiting.pop().parents) - found
        found |= new
        waiting += new
    return found


class Comparison:
    """Two traces of one model, on inputs or seeds that differ."""

    def __init__(self, first: Trace, second: Trace) -> None:
        self._order = {event: index for index, event in enumerate(first.events)}
        self._twins = {event.key: event for event in second.events}

    def change(self, event: Event, measure: Change) -> float | None:
        twin = self._twins.get(event.key)
        if twin is None or twin.value is None or event.value is None:
            return None
        if event.shape == twin.shape and torch.equal(event.value, twin.value):
            return 0.0
        return measure(event.value, twin.value)

    def twin(self, event: Event) -> Event | None:
        return self._twins.get(event.key)

    def origin(self, event: Event, measure: Change, rounding: float = ROUNDING) -> Event:
        """Walk back from a changed result to the first call whose inputs had not changed."""
        while True:
            parents = sorted(event.parents, key=self._order.__getitem__)
            changes = [(self.change(parent, measure), parent) for parent in parents]
            changed = [parent for size, parent in changes if size is not None and size > rounding]
            unknown = [
                parent for size, parent in changes if size is None and parent.layer != "loss"
            ]
            earlier = next(iter(changed or unknown), None) or self._steered_by(event)
            if earlier is None:
                return event
            event = earlier

    def _steered_by(self, event: Event) -> Event | None:
        """A call that ran with another shape was told so by a value that left torch."""
        twin = self.twin(event)
        if twin is not None and twin.shape == event.shape:
            return None
        before = list(self._order)[: self._order[event]]
        moved = (e for e in before if e.left_torch and self.change(e, relative_change) != 0)
        return next((one for one in moved if one.layer == event.layer), None)
