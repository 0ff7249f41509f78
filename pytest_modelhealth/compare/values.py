"""What a gated run is asked to sketch, what it gives back, and both as plain data."""

from __future__ import annotations

import base64
import math
import struct
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from pytest_modelhealth.compare.difference import ROLES, Key
from pytest_modelhealth.compare.sketches import PROJECTIONS
from pytest_modelhealth.compare.traces import Event, Sketch, Trace

TABLE = "values"  # in `Header.probes`
# "start" has the initial weights and buffers, "steps" the training, and "shared steps" the same
# from canonical weights. The rest are single passes on those: "isolated" gives each layer a fixed
# output in place of its own, so that a change in one reaches no other.
TRACES = ("start", "eval", "train", "isolated", "steps", "shared steps")
_CODE = struct.Struct(f"<IB{PROJECTIONS}f")  # the size, the rounding, the projections
_SAME = "="

Shapes = list[tuple[str, list[int]]]


class Plan(TypedDict, total=False):
    shared: bool  # train from canonical weights
    nudge: Literal[-1, 1]
    # For a model whose parameters have other names or cuts than the baseline's:
    groups: list[tuple[Shapes, list[str]]]  # old parameters, and the new ones that stand for them
    movable: list[list[str]]  # the parameters of each old layer whose partner is a guess
    reference: list[dict[str, Any]]  # the baseline's rows of "eval"


@dataclass
class Values:
    traces: dict[str, Trace] = field(default_factory=dict)
    rounding: dict[str, dict[Key, float]] = field(default_factory=dict)  # by trace
    draws: bool = False  # the forward pass draws random numbers in training
    is_half: bool = False  # some weights are in half precision
    state: int = 0  # a checksum of the random generators as training starts
    outside: int = 0  # the same outside the run, if anything has drawn from them there
    missing: str = ""  # why some traces are not there
    heirs: dict[str, str] = field(default_factory=dict)  # old parameter -> new one, if dealt

    def plain(self, *, locations: bool = False) -> dict[str, Any]:
        names = (name for name in TRACES if name in self.traces)
        traces = {n: rows_of(self.traces[n], self.rounding.get(n, {}), locations) for n in names}
        rest = {
            key: getattr(self, key)
            for key in ("draws", "is_half", "state", "outside", "missing", "heirs")
        }
        return {key: value for key, value in rest.items() if value} | traces

    @classmethod
    def from_plain(cls, data: Mapping[str, Any]) -> Values:
        """Raises TypeError, ValueError, KeyError or AttributeError for damaged data."""
        values = cls(
            draws=bool(data.get("draws")),
            is_half=bool(data.get("is_half")),
            state=int(data.get("state", 0)),
            outside=int(data.get("outside", 0)),
            missing=str(data.get("missing", "")),
            heirs=dict(data.get("heirs", {})),
        )
        for name in filter(data.__contains__, TRACES):
            values.traces[name], values.rounding[name] = trace_of(data[name])
        return values


def total(parts: Iterable[tuple[str, Sketch]]) -> Sketch:
    """One for several arrays. Each has a sign of its own, so that their errors do not cancel."""
    sums, squares = [0.0] * PROJECTIONS, 0.0
    for name, part in parts:
        root, signs = math.sqrt(part.size), zlib.crc32(name.encode())
        squares += part.rms**2 * part.size
        for index, projection in enumerate(part.projections):
            sums[index] += root * projection * (1 if signs >> index & 1 else -1)
    return Sketch(1, math.sqrt(squares), tuple(sums))


def rows_of(
    trace: Trace, rounding: Mapping[Key, float], locations: bool = False
) -> list[dict[str, Any]]:
    """Events in a row that belong to one layer share a row."""
    rows: list[dict[str, Any]] = []
    before = None
    for event in trace.events:
        layer, role, number = event.key
        name = f"{role} {number}" if number else role
        if not rows or rows[-1]["of"] != layer or name in rows[-1]:
            rows.append({"of": layer})
        cell = event.sketch and _cell(event.sketch, rounding.get(event.key, 0.0))
        short = _SAME if cell and cell == before else cell
        rows[-1][name], before = [short, event.location] if locations else short, cell
    return rows


def trace_of(rows: list[dict[str, Any]]) -> tuple[Trace, dict[Key, float]]:
    trace, rounding, before = Trace([]), {}, None
    for row in rows:
        for name, entry in row.items():
            if name == "of":
                continue
            role, _, number = name.partition(" ")
            if role not in ROLES or not isinstance(row["of"], str):
                raise ValueError(f"{name!r:.40} of {row['of']!r:.40} is not a value")
            cell, location = entry if isinstance(entry, list) else (entry, None)
            cell = before = before if cell == _SAME else cell
            sketch, noise = (None, 0.0) if cell is None else _read(cell)
            event = Event.of(role, row["of"], sketch, int(number or 0))
            event.location, rounding[event.key] = location, noise
            trace.events.append(event)
    return trace, rounding


def _cell(sketch: Sketch, rounding: float) -> str:
    """The RMS for people to read, then the rest in base 64."""
    level = min(max(round(-4 * math.log2(rounding)), 0), 255) if rounding else 255
    code = _CODE.pack(sketch.size % 2**32, level, *sketch.projections)
    return f"{sketch.rms:.7g} {base64.b64encode(code).decode()}"


def _read(cell: str) -> tuple[Sketch, float]:
    rms, _, code = cell.partition(" ")
    raw = base64.b64decode(code, validate=True)
    if len(raw) != _CODE.size:
        raise ValueError(f"{cell!r:.60} is not a sketch")
    size, level, *projections = _CODE.unpack(raw)
    if not all(abs(number) < 1e30 for number in (float(rms), *projections)):
        raise ValueError(f"{cell!r:.60} is not a sketch")
    return Sketch(size, float(rms), tuple(projections)), 0.0 if level == 255 else 2 ** (-level / 4)
