"""Lines up a trace that was made piece by piece, or with padding, with one of a whole pass."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from pytest_modelhealth.compare.difference import INNER, OF_TENSORS
from pytest_modelhealth.compare.traces import Array, Event, Trace


def joined(pieces: Trace, whole: Trace) -> Trace:
    """Where a layer ran more often than in `whole`, its calls become one."""
    own, wanted = _calls(pieces), _calls(whole)
    if all(len(own[key]) <= len(wanted[key]) for key in own.keys() & wanted.keys()):
        return pieces
    events = []
    for event in (one for one in whole.events if one.operation in INNER):
        layer, role, number = event.key
        parts = own[layer, role][number :: len(wanted[layer, role])]
        value = _concatenated([one.value for one in parts if one.value is not None], event.shape)
        events.append(Event.of(role, layer, value, number))
        events[-1].location = parts[-1].location if parts else None
    return Trace([], events + [one for one in pieces.events if one.operation not in INNER])


def _calls(trace: Trace) -> dict[tuple[str, str], list[Event]]:
    found = defaultdict(list)
    for event in trace.events:
        found[event.layer, event.operation].append(event)
    return found


def _concatenated(parts: list[Array], shape: tuple[int, ...] | None) -> Array | None:
    if not parts or shape is None:
        return None
    if parts[-1].shape == shape:  # a state, or what is computed anew each time
        return parts[-1]
    for axis, length in enumerate(shape):
        rest = shape[:axis], shape[axis + 1 :]
        fit = all(
            p.ndim == len(shape) and (p.shape[:axis], p.shape[axis + 1 :]) == rest for p in parts
        )
        if fit and sum(part.shape[axis] for part in parts) == length:
            return np.concatenate(parts, axis)
    return None


@dataclass(frozen=True)
class Grid:
    """The samples and positions of a batch, to be found again in the model's tensors."""

    batch_axis: int
    real: Array  # sample by position: what is not padding

    def axes(self, shape: tuple[int, ...]) -> dict[str, int]:
        samples, positions = self.real.shape
        if shape[self.batch_axis : self.batch_axis + 1] != (samples,):
            return {}
        fitting = [a for a, n in enumerate(shape) if n == positions and a != self.batch_axis]
        return {"sample": self.batch_axis} | ({"position": fitting[0]} if fitting else {})

    def mask(self, shape: tuple[int, ...]) -> Array:
        """What counts in a tensor. Two routes may leave anything at padded positions."""
        real, axes = self.real, list(self.axes(shape).values())
        if shape[:1] == (real.size,) and len(axes) < 2:
            flat = (real.T if self.batch_axis else real).ravel()
            return flat.reshape(-1, *[1] * (len(shape) - 1))
        if len(axes) < 2:
            return np.array(True)
        return np.moveaxis(real.reshape(*real.shape, *[1] * (len(shape) - 2)), (0, 1), axes)

    def without_padding(self, trace: Trace) -> Trace:
        for event in () if self.real.all() else trace.events:
            if (value := event.value) is not None and event.operation not in OF_TENSORS:
                event.value = np.where(self.mask(value.shape), value, np.zeros((), value.dtype))
        return trace
