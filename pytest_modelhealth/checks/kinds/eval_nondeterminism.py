"""What makes two calls in eval mode differ: a mask, added noise, kept state or sampling."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from pytest_modelhealth.checks.check import Check, Evaluation, Probe
from pytest_modelhealth.checks.evidence import Evidence, Hint
from pytest_modelhealth.compare.adapter import (
    Adapter,
    CannotProbe,
    Patch,
)
from pytest_modelhealth.compare.culprits import CHANGED, UNCHANGED, Pairing
from pytest_modelhealth.compare.distances import change
from pytest_modelhealth.compare.traces import Array, Chance, Event, Trace, ancestry
from pytest_modelhealth.dump.facts import Fact, Site
from pytest_modelhealth.dump.finding import Finding

KIND = "eval-nondeterminism"
MOST_SEEDS = 24
_NOT_TRAINING = {
    "torch": "the call does not look at self.training, or its module is not registered.",
    "thinc": "the forward function does not look at is_train.",
}
_CAUSES: dict[str, tuple[str, Hint]] = {
    "mask": ("{0.operation} drops values at random in eval mode", _NOT_TRAINING),
    "noise": ("{0.operation} puts noise of a fixed size on the data in eval mode", _NOT_TRAINING),
    "state": (
        "two equal calls in eval mode differ by {0.change:.2g} of the output's size",
        "state is carried from one call to the next, such as a hidden state that is never reset.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class Randomness(Site, Fact):
    table = "randomness"
    about = "whether a pass in eval mode repeats"
    cause: str  # one of _CAUSES, or "sampling"
    change: float = 1.0


class SecondPass(Probe):
    kind, gives = KIND, Randomness

    def at_end(self, trained: Evaluation) -> Iterator[Randomness]:
        reference, _ = trained.reference, trained.prediction
        if (reference.keeps_state or not trained.has_repeated) and trained.repeat_change:
            yield _kept_state(trained)
            if not self.is_waived:
                return
        if reference.draws:
            yield from _draws(trained.model, reference)


class EvalNondeterminism(Check):
    kind, order, needs, probe = KIND, 160, (Randomness,), SecondPass
    summary = "Dropout or noise stays on in eval mode, or state is carried from call to call."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        for fact in run.facts(Randomness):
            if fact.cause not in _CAUSES:
                yield run.note(KIND, fact.layer, f"{fact.operation} samples in eval mode")
            elif fact.change > CHANGED:
                message, hint = _CAUSES[fact.cause]
                yield run.finding(
                    KIND,
                    fact.layer,
                    message.format(fact),
                    hint,
                    step=run.indices[-1],
                    location=fact.location,
                    change=fact.change,
                )


def _kept_state(trained: Evaluation) -> Randomness:
    """Two calls with one seed differed, so something outlives a call. Find who reads it."""
    model = trained.model
    first = model.forward(trace=True)
    with suppress(CannotProbe):  # other data in between makes a state that has settled move again
        model.forward(next(model.variants("data", first)).batch)
    second = model.forward(trace=True)
    if not _change(first, second):  # it may alternate
        second = model.forward(trace=True)
    site: dict[str, Any] = {"layer": model.name, "operation": "forward"}
    if size := _change(first, second):
        site = Pairing(first, second).culprit(first.results[0], least=size / 1e3).site()
    return Randomness(cause="state", change=trained.repeat_change, **site)


def _draws(model: Adapter, reference: Trace) -> Iterator[Randomness]:
    trace = model.forward(trace=True)
    extremes = []
    if any(event.chance is Chance.THRESHOLD for event in trace.events):
        extremes = [model.forward(trace=True, patch=_drawing(end)) for end in (0, 1)]
    # A threshold that no draw can cross, as with a rate of 0, changes nothing.
    pairings = [Pairing(trace, other) for other in extremes if _change(trace, other) > UNCHANGED]
    drawn = [
        event
        for event in trace.events
        if event.chance in (Chance.MASK, Chance.NOISE)
        or (event.chance is Chance.THRESHOLD and any(one.distance(event) for one in pairings))
    ]
    upstream = ancestry(trace.results)
    if applied := [event for event in drawn if event in upstream]:
        for event in {(event.layer, event.location): event for event in applied}.values():
            cause = "noise" if event.chance is Chance.NOISE else "mask"
            yield Randomness(cause=cause, **event.site())
        return
    # A coin that steers control flow may fall the same way for many seeds.
    may_branch = bool(drawn) or reference.draws_unseen
    seeds = range(1, MOST_SEEDS if may_branch else 2)
    for other in chain(extremes, (model.forward(seed=seed, trace=True) for seed in seeds)):
        if (size := _change(trace, other)) > UNCHANGED:
            cause, event = _cause(trace, other, may_branch=may_branch)
            yield Randomness(cause=cause, change=size, **event.site())
            return


def _drawing(end: int) -> Patch:
    """Makes every uniform draw come out next to 0, or next to 1."""

    def patch(event: Event) -> Array | None:
        if event.chance is not Chance.UNIFORM or event.value is None:
            return None
        return np.full_like(event.value, abs(end - event.epsilon))

    return patch


def _cause(first: Trace, second: Trace, *, may_branch: bool) -> tuple[str, Event]:
    pairs = zip(first.events, second.events, strict=False)
    fork = next((index for index, (a, b) in enumerate(pairs) if a.key != b.key), None)
    if may_branch and fork is not None:
        return "mask", max(first.events, second.events, key=len)[fork]
    pairing = Pairing(first, second)
    event = pairing.culprit(first.results[0])
    twin = pairing.twin(event)
    if not may_branch or twin is None or twin.value is None or event.value is None:
        return "sampling", event
    return "sampling" if np.array_equal(event.value == 0, twin.value == 0) else "mask", event


def _change(first: Trace, second: Trace) -> float:
    size = change(first.prediction, second.prediction)
    return 1.0 if size is None else size
