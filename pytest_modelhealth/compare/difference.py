"""Whether two traces of layers show the same function, and if not, where they part.

Only results decide. What flows between layers locates the cause, since a harmless refactor may
transpose it, or move a step from one layer into the next.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from statistics import median
from typing import Literal

import numpy as np

from pytest_modelhealth.compare.culprits import ROUNDINGS, UNCHANGED, Pairing, origin
from pytest_modelhealth.compare.distances import MASK, Region, apart
from pytest_modelhealth.compare.traces import Array, Event, Sketch, Trace
from pytest_modelhealth.dump.names import lineage, parent_of

Key = tuple[str, str, int]
Rounding = Mapping[Key, float]

INNER = ("input", "output", "backflow")  # the last is the gradient of an output
OF_TENSORS = ("gradient", "update", "weight", "buffer")  # their `layer` is the tensor's name
ROLES = (*INNER, "mode", "batch", "prediction", "loss", *OF_TENSORS)
APPROXIMATE = 1e-3  # up to this, a difference is another way to compute the same thing
_BACKWARD = ("gradient", "backflow")
_KINKS = 30
_LINEAR_SHARE = 1 / 16  # of what a nudge does on purpose, so much counts as rounding
_USUAL_ROUNDING = 2e-6  # of a shallow model in float32. One that has more magnifies all errors.
_ONLY_ROUNDING = 1e-4  # of the median gradient: a smaller one is noise, as that of a key's bias is


@dataclass(frozen=True)
class Difference:
    verdict: Literal["same", "approximate", "changed"]
    layer: str = ""  # the first whose own code gives something else
    location: str | None = None
    distance: float = 0.0  # at `first`, as a share of its RMS
    rounding: float = 0.0
    first: Event | None = None  # the new trace's first value that differs
    twin: Event | None = None  # the same of the old trace
    result: Event | None = None  # the first result that differs
    where: str = ""  # as "[:, 3:8]", if whole values show that only a part of `first` differs
    differing: tuple[tuple[Event, float], ...] = ()  # from `first` on, with their distances
    twins: Mapping[Event, Event] = field(default_factory=dict)  # of each of those
    roundings: Mapping[Event, float] = field(default_factory=dict)


def measure_rounding(
    trace: Trace, *nudged: Trace, region: Region | None = None
) -> dict[Key, float]:
    """How far each value moves when the weights are nudged.

    Halfway between two opposite nudges their own effect is gone. What remains is true rounding,
    and the jump from any tie that one of them tipped.
    """
    tables = [_distances(trace, other, region) for other in nudged]
    found = {e: max((table.get(e, 0.0) for table in tables), default=0.0) for e in trace.events}
    if len(nudged) == 2:
        for event, rest in _distances(trace, _halfway(*nudged), region).items():
            found[event] = max(2 * rest, _LINEAR_SHARE * found[event])
    return {event.key: distance for event, distance in found.items()}


def _halfway(first: Trace, second: Trace) -> Trace:
    pairing, events = Pairing(first, second), []
    for event in first.events:
        if (twin := pairing.twin(event)) is None or _size(twin) != _size(event):
            continue
        if (a := event.sketch) and (b := twin.sketch):
            middle = tuple((x + y) / 2 for x, y in zip(a.projections, b.projections, strict=True))
            events.append(replace(event, sketch=Sketch(a.size, (a.rms + b.rms) / 2, middle)))
        elif event.value is not None and twin.value is not None:
            events.append(
                replace(event, value=event.value / 2 + twin.value.reshape(event.value.shape) / 2)
            )
    return Trace([], events)


def compare(
    old: Trace, new: Trace, rounding: Rounding, region: Region | None = None, widen: float = 1.0
) -> Difference:
    """Events pair by key, and those that one side lacks are passed over."""
    found = _Differing(old, new, rounding, region, widen)
    results = [event for event in found.sizes if event.operation not in INNER]
    if not results:
        return Difference("same")
    first = origin(results[0], found.sizes.__contains__)
    return found.starting_at(
        found.in_backward() if first.operation == "gradient" else first, results[0]
    )


def local_differences(
    old: Trace, new: Trace, rounding: Rounding, replaced: Container[str]
) -> Iterator[Difference]:
    """Each change, in passes where the `replaced` layers handed on fixed values for their own."""
    found = _Differing(old, new, rounding, None, 1.0)
    for event, size in found.sizes.items():
        feeding = (p for p in event.parents if p.operation == "input" or p.layer not in replaced)
        if (
            event.operation in INNER
            and size > APPROXIMATE
            and found.sizes.keys().isdisjoint(feeding)
        ):
            yield found.starting_at(event, event)


class _Differing:
    """The events of the new trace that are further from the old than rounding explains."""

    def __init__(
        self, old: Trace, new: Trace, rounding: Rounding, region: Region | None, widen: float
    ) -> None:
        distances, self._pairing = _distances(new, old, region), Pairing(new, old)
        self._events, self._is_whole, self._widen = new.events, region is None, widen
        self._noise = noise = _floored(rounding, distances)
        self.sizes = {
            event: distance
            for event, distance in distances.items()
            if distance > max(widen * UNCHANGED, ROUNDINGS * noise[event])
        }
        for event in _harmless(list(distances), self.sizes, self._pairing):
            self.sizes.pop(event, None)
        self._makers = _link(new.events, distances) if self.sizes else {}

    def in_backward(self) -> Event:
        """Of the gradients that differ, that which the backward pass comes to first."""
        calls = [event for event in self._events if event.operation in ("input", "output")]
        ends = {
            e.layer: at for at, e in reversed(list(enumerate(calls))) if e.operation == "output"
        }

        def end_of(event: Event) -> float:
            if event.operation == "backflow":
                return ends.get(event.layer, -1) + 0.5
            return next((ends[path] for path in lineage(event.layer) if path in ends), -1)

        flows = [e for e in self.sizes if e.operation == "backflow" and e.layer in ends]
        # Where an output lies otherwise, so does its gradient.
        flows = [
            e for e in flows if (self._pairing.distance(calls[ends[e.layer]], apart) or 0) < 0.1
        ]
        first = max([*(e for e in self.sizes if e.operation == "gradient"), *flows], key=end_of)
        if first.operation == "backflow":  # it comes from the next layer, or from code before that
            output, after = (
                calls[ends[first.layer]],
                calls[min(ends[first.layer] + 1, len(calls) - 1)],
            )
            is_direct = after.operation == "input" and _rms(after) == _rms(output)
            self._makers[first] = after.layer if is_direct else self._makers.get(after, after.layer)
        return first

    def starting_at(self, first: Event, result: Event) -> Difference:
        sizes, noise, most = self.sizes, self._noise, APPROXIMATE * self._widen
        differing = list(sizes.items())[list(sizes).index(first) :]
        # The least change of a value can switch a ReLU, and so change a gradient by far more.
        is_small = sizes[first] < most and all(
            size
            < most
            * max(
                noise[e] / _USUAL_ROUNDING,
                _KINKS if e.operation in _BACKWARD and first.operation not in _BACKWARD else 1,
            )
            for e, size in differing
        )
        twins = {event: self._pairing.twin(event) or event for event, _ in differing}
        owner = parent_of(first.layer) if first.operation in OF_TENSORS else first.layer
        return Difference(
            "approximate" if is_small else "changed",
            self._makers.get(first, owner),
            first.location,
            sizes[first],
            noise[first],
            first,
            twins[first],
            result,
            _where(first.value, twins[first].value) if self._is_whole else "",
            tuple(differing),
            twins,
            noise,
        )


def _distances(trace: Trace, other: Trace, region: Region | None) -> dict[Event, float]:
    pairing, found = Pairing(trace, other), {}
    within = partial(region.change, measure=apart) if region else apart
    for event in trace.events:
        distance = pairing.distance(event, apart if event.operation in OF_TENSORS else within)
        if distance is not None:
            found[event] = distance
        elif event.operation not in INNER and (twin := pairing.twin(event)) and region is None:
            found[event] = float(_size(event) != _size(twin))
    return found


def _floored(rounding: Rounding, distances: Mapping[Event, float]) -> dict[Event, float]:
    """One measurement can be small by luck, so a tensor has at least that of its like."""
    alike = defaultdict(list)
    for (_, role, _), distance in rounding.items():
        alike[role].append(distance)
    least = {role: median(alike[role]) for role in OF_TENSORS if role in alike}
    # A loss is one number, whose own rounding says little. It cannot be surer than its inputs.
    least["loss"] = max(alike["prediction"], default=0.0)
    return {e: max(rounding.get(e.key, 0.0), least.get(e.operation, 0.0)) for e in distances}


def _harmless(events: list[Event], sizes: Mapping[Event, float], pairing: Pairing) -> list[Event]:
    """Gradients that are noise on both sides, and values that only lie otherwise for a while."""
    levels = {e: (_rms(e), _rms(pairing.twin(e) or e)) for e in events if sizes}
    found = []
    for role in ("gradient", "update"):
        own = {e: max(pair) for e, pair in levels.items() if e.operation == role and e.layer}
        faint = _ONLY_ROUNDING * median([level for level in own.values() if level] or [0.0])
        found += [event for event, level in own.items() if level < faint]
    for differs, group in groupby(events, sizes.__contains__):
        run = list(group)
        if differs and all(
            e.operation in INNER and abs(levels[e][0] - levels[e][1]) <= 1e-6 * levels[e][0]
            for e in run
        ):
            found += run
    return found


def _link(events: list[Event], compared: Container[Event]) -> dict[Event, str]:
    """Give each event what it may be made from. Returns the layer that made each input."""
    scopes: list[list[Event]] = [[]]  # of each open call: its input, then its layers' outputs
    calls: list[str] = []
    makers = {}
    for event in events:
        event.parents = [] if event.operation in (*OF_TENSORS, "backflow") else list(scopes[-1])
        if event.operation == "input":
            makers[event] = calls[-1] if calls else event.layer
            scopes.append([event] if event in compared else list(event.parents))
            calls.append(event.layer)
        elif event.operation == "output" and calls:
            inside = scopes.pop()
            calls.pop()
            # A call that cannot be compared is looked through.
            scopes[-1] = list(
                dict.fromkeys(scopes[-1] + ([event] if event in compared else inside))
            )
    return makers


def _size(event: Event) -> int:
    return event.sketch.size if event.sketch else 0 if event.value is None else event.value.size


def _rms(event: Event) -> float:
    if event.value is None:
        return event.sketch.rms if event.sketch else 0.0
    sizes = np.abs(event.value).astype(np.float64)
    return float(np.sqrt(np.square(sizes[sizes < MASK]).sum() / max(sizes.size, 1)))


def _where(first: Array | None, second: Array | None) -> str:
    if first is None or second is None or first.shape != second.shape:
        return ""
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(first * 1.0 - second), posinf=MASK)
    spans = [
        (at.min(), at.max() + 1)
        for at in np.atleast_1d(gaps > gaps.max() / 1000).nonzero()
        if at.size
    ]
    parts = [
        ":" if stop - start == length else f"{start}:{stop}" if stop - start > 1 else str(start)
        for (start, stop), length in zip(spans, first.shape, strict=False)
    ]
    return f"[{', '.join(parts)}]" if set(parts) - {":"} else ""
