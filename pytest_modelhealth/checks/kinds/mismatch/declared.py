"""The comparisons that `compare=` declares. Without one, this check says nothing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pytest_modelhealth.checks.check import Check
from pytest_modelhealth.checks.evidence import Evidence, skip
from pytest_modelhealth.checks.kinds.mismatch import KIND
from pytest_modelhealth.compare.difference import OF_TENSORS, Difference
from pytest_modelhealth.compare.joining import Grid
from pytest_modelhealth.dump.facts import Fact
from pytest_modelhealth.dump.finding import Finding

_HINTS = {
    "cached": "positions, a mask or a state do not take account of the tokens in the cache.",
    "compiled": "the compiler takes another branch here, or misses a side effect.",
    "accumulated": "this depends on which samples share a batch.",
    "gradient": "the forward passes agree, so a backward pass is wrong, or a tensor is detached.",
    "batch": "the two runs draw other samples. A resumed run must restore its place in the data.",
    "weight": "the two runs build, load or edit this weight differently.",
    "loss": "the two runs weigh the samples differently, or have other labels.",
    "stale": "one run keeps gradients from earlier steps, or has a further term in its loss.",
    "update": "the optimizers differ in their rule, rate, clipping or state.",
}
_OTHERWISE = "the two routes compute different things here."


@dataclass(frozen=True, kw_only=True)
class Compared(Fact):
    """One declared comparison. With a `distance`, the rest tells where its routes first part."""

    table = "comparisons"
    kind: str
    comparison: str  # as it was written
    obstacle: str | None = None  # why it could not be made, and what to pass
    case: str = ""  # under what condition, if it tries several
    layer: str = ""
    location: str | None = None
    step: int | None = None
    cause: str = ""  # a key of the hints
    what: str = ""  # the value that differs
    distance: float | None = None
    rounding: float = 0.0
    where: str = ""
    remark: str = ""  # for a note


def described(difference: Difference, grid: Grid | None = None) -> dict[str, Any]:
    """The fields of a `Compared` for routes that differ."""
    first, twin = difference.first, difference.twin
    assert first and twin
    role, shape = first.operation, first.shape or ()
    is_own = first.layer == difference.layer and role not in ("prediction", "loss")
    what = f"its {role}" if is_own else f"the {role}" + f" of {first.layer}" * bool(first.layer)
    where = f"at {difference.where} of {list(shape)}" if difference.where else ""
    if first.shape != twin.shape:
        where = f"with the shape {list(shape)} for {list(twin.shape or ())}"
    elif grid and role not in OF_TENSORS and (axes := grid.axes(shape)):
        spans = difference.where.strip("[]").split(", ") if where else [":"] * len(shape)
        places = " and ".join(_span(name, spans[axis]) for name, axis in axes.items())
        where = f"in {places}" + f", {where}" * bool(where)
    return {
        "layer": difference.layer,
        "location": difference.location,
        "cause": "gradient" * (role == "gradient"),
        "what": what,
        "distance": difference.distance,
        "rounding": difference.rounding,
        "where": where,
    }


def _span(name: str, span: str) -> str:
    start, colon, stop = span.partition(":")
    if not colon:
        return f"{name} {start}"
    return f"{name}s {start} to {int(stop) - 1}" if start else f"all {name}s"


def made(run: Evidence, kind: str) -> list[Compared]:
    return [one for one in run.facts(Compared) if one.kind == kind and not one.obstacle]


def not_made(run: Evidence, kind: str) -> Iterator[Finding]:
    for one in run.facts(Compared):
        if one.kind == kind and one.obstacle:
            yield skip(kind, f"{one.comparison} cannot run: {one.obstacle}")


class DeclaredMismatch(Check):
    kind, order = KIND, 190
    summary = "Two routes that `compare=` declares to be equal are not."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        yield from not_made(run, KIND)
        for one in made(run, KIND):
            if one.distance is not None:
                size = f"{one.distance:.0%}" if one.distance >= 0.01 else f"{one.distance:.1e}"
                message = (
                    f"under {one.comparison}{one.case and ', '}{one.case}, {one.what} differs by "
                    f"{size} (rounding: {one.rounding:.0e}){one.where and ' '}{one.where}"
                )
                yield run.finding(
                    KIND,
                    one.layer,
                    message,
                    _HINTS.get(one.cause, _OTHERWISE),
                    step=one.step,
                    location=one.location,
                    distance=one.distance,
                    rounding=one.rounding,
                )
            elif one.remark:
                yield run.note(KIND, one.layer, f"under {one.comparison}, {one.remark}")
