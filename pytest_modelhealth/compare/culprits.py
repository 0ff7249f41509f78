"""What rounding can explain, and the first call at which two traces part by more."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pytest_modelhealth.compare.distances import Distance, change, sketches_apart
from pytest_modelhealth.compare.traces import Event, Trace

UNCHANGED = 2e-5  # up to this, two results are not looked into
CHANGED = 1e-4  # past this and past rounding, they differ
ROUNDINGS = 4  # how many times the measured rounding two correct kernels may be apart


def rounding(trace: Trace, nudged: Trace, output: int = 0) -> float:
    """How far an output moves when each weight is nudged by one unit in the last place."""
    return change(trace.outputs[output], nudged.outputs[output]) or 0.0


def limit(measured_rounding: float = 0.0) -> float:
    return max(CHANGED, ROUNDINGS * measured_rounding)


def origin(
    event: Event,
    is_affected: Callable[[Event], bool | None],
    steered_by: Callable[[Event], Event | None] = lambda event: None,
) -> Event:
    """Walk back from an affected result to the first call whose inputs were not affected.

    A call of which that cannot be told (None) is passed through.
    """
    while True:
        states = [(is_affected(parent), parent) for parent in event.parents]
        affected = [parent for state, parent in states if state]
        unknown = [parent for state, parent in states if state is None and parent.layer != "loss"]
        earlier = next(iter(affected or unknown), None) or steered_by(event)
        if earlier is None:
            return event
        event = earlier


class Pairing:
    """Two traces, whose events are paired by their keys."""

    def __init__(self, first: Trace, second: Trace) -> None:
        self._events = first.events
        self._twins = {event.key: event for event in second.events}

    def twin(self, event: Event) -> Event | None:
        return self._twins.get(event.key)

    def distance(self, event: Event, measure: Distance = change) -> float | None:
        twin = self.twin(event)
        if twin is not None and twin.sketch and event.sketch:
            return sketches_apart(event.sketch, twin.sketch)
        if twin is None or twin.value is None or event.value is None:
            return None
        return 0.0 if np.array_equal(event.value, twin.value) else measure(event.value, twin.value)

    def culprit(self, result: Event, measure: Distance = change, least: float = UNCHANGED) -> Event:
        def has_changed(event: Event) -> bool | None:
            size = self.distance(event, measure)
            return None if size is None else size > least

        return origin(result, has_changed, self._steered_by)

    def _steered_by(self, event: Event) -> Event | None:
        """A call that ran with another shape was told so by a value that left the framework."""
        twin = self.twin(event)
        if twin is not None and twin.shape == event.shape:
            return None
        before = self._events[: self._events.index(event)]
        moved = (one for one in before if one.left_framework and self.distance(one) != 0)
        return next((one for one in moved if one.layer == event.layer), None)
