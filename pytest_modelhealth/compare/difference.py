"""Whether two traces of layers show the same function, and if not, where they part.

Only results decide. What flows between layers locates the cause, since a harmless refactor may
transpose it, or move a step from one layer into the next.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from statistics import median
from typing import Literal

import numpy as np

from pytest_modelhealth.compare.culprits import ROUNDINGS, UNCHANGED, Pairing, origin
from pytest_modelhealth.compare.distances import MASK, Region, apart
from pytest_modelhealth.compare.traces import Array, Event, Trace
from pytest_modelhealth.dump.names import parent_of

Key = tuple[str, str, int]
Rounding = Mapping[Key, float]

INNER = ("input", "output")
OF_TENSORS = ("gradient", "update", "weight", "buffer")  # their `layer` is the tensor's name
ROLES = (*INNER, "batch", "prediction", "loss", *OF_TENSORS)
APPROXIMATE = 1e-3  # up to this, a difference is another way to compute the same thing
_USUAL_ROUNDING = 3e-6  # of a shallow model in float32. One that has more magnifies all errors.
_ONLY_ROUNDING = 1e-5  # of the median gradient: a smaller one is noise, as that of a key's bias is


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


def measure_rounding(trace: Trace, *nudged: Trace, region: Region | None = None) -> Rounding:
    """How far each value moves when the weights are nudged. Two opposite nudges tip more ties."""
    tables = [_distances(trace, other, region) for other in nudged]
    return {e.key: max((table.get(e, 0.0) for table in tables), default=0.0) for e in trace.events}


def compare(
    old: Trace, new: Trace, rounding: Rounding, region: Region | None = None, widen: float = 1.0
) -> Difference:
    """Events pair by key, and those that one side lacks are passed over."""
    distances, pairing = _distances(new, old, region), Pairing(new, old)
    noise = _floored(rounding, distances)
    sizes = {e: d for e, d in distances.items() if d > widen * max(UNCHANGED, ROUNDINGS * noise[e])}
    for event in _harmless(list(distances), sizes, pairing):
        sizes.pop(event, None)
    results = [event for event in sizes if event.operation not in INNER]
    if not results:
        return Difference("same")
    makers = _link(new.events, distances)
    first = origin(results[0], sizes.__contains__)
    differing = list(sizes.items())[list(sizes).index(first) :]
    is_small = sizes[first] < APPROXIMATE * widen and all(
        size < APPROXIMATE * widen * max(1.0, noise[event] / _USUAL_ROUNDING)
        for event, size in differing
    )
    twin = pairing.twin(first)
    return Difference(
        "approximate" if is_small else "changed",
        makers.get(first, parent_of(first.layer) if first.operation in OF_TENSORS else first.layer),
        first.location,
        sizes[first],
        noise[first],
        first,
        twin,
        results[0],
        _where(first.value, twin.value) if twin and region is None else "",
        tuple(differing),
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
    return {e: max(rounding.get(e.key, 0.0), least.get(e.operation, 0.0)) for e in distances}


def _harmless(events: list[Event], sizes: Mapping[Event, float], pairing: Pairing) -> list[Event]:
    """Gradients that are noise on both sides, and values that only lie otherwise for a while."""
    levels = {e: (_rms(e), _rms(pairing.twin(e) or e)) for e in events if sizes}
    gradients = {e: max(pair) for e, pair in levels.items() if e.operation == "gradient"}
    faint = _ONLY_ROUNDING * median([level for level in gradients.values() if level] or [0.0])
    found = [event for event, level in gradients.items() if level < faint]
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
        event.parents = [] if event.operation in OF_TENSORS else list(scopes[-1])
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
