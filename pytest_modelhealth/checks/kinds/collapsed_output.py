"""A prediction that ignores the input."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pytest_modelhealth.checks import relations
from pytest_modelhealth.checks.check import Evaluation, Probe, ScaleCheck
from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.checks.kinds.no_gradient import Choice
from pytest_modelhealth.checks.relations import (
    Pair,
    merges_by_itself,
)
from pytest_modelhealth.compare.adapter import (
    Adapter,
    CannotProbe,
)
from pytest_modelhealth.compare.culprits import Pairing
from pytest_modelhealth.compare.distances import as_real, spread
from pytest_modelhealth.compare.traces import Array, Event, ancestry
from pytest_modelhealth.dump.facts import Fact, Site
from pytest_modelhealth.dump.finding import Finding

COLLAPSED = 3e-5
DOUBTFUL = 1e-3  # the probe looks closer under this
ABOVE_ROUNDING = 3e-7
SUDDEN_COLLAPSE = 0.02
OFFSET_SPREAD = 0.01
SUMS = {"mean", "sum", *(f"{kind}avg_pool{n}d" for kind in ("", "adaptive_") for n in (1, 2, 3))}
CANCELLED = 1e-5  # of the size of what was summed
_QUANTISING = ("argmin", "argmax", "min", "max", "add")  # the last passes a code straight through
_MERGES = "a norm or softmax over an axis of size 1, a factor of zero, or a faded signal."
_IGNORES_INPUT = "the output does not depend on the input at all."


@dataclass(frozen=True, kw_only=True)
class Collapse(Site, Fact):
    """How much the prediction moves when each sample takes another's place, and where that ends."""

    table = "collapse"
    about = "how the prediction varies with the sample"
    spread: float
    spread_before: float  # at the input of the call
    cancels: bool = False  # the call is a sum that leaves only rounding noise
    on_offset: bool = False  # all values lie near one constant, as after a prior bias
    at_start: bool = False


class OtherOrder(Probe):
    kind, gives = "collapsed-output", Collapse

    def at_start(self, model: Adapter) -> Iterator[Collapse]:
        """Training soon bends a norm's gains, which hides that its mean carried nothing."""
        if model.sums_cancel:
            with suppress(CannotProbe):  # the probe after the last step will say so
                yield replace(_measure(model), at_start=True)

    def at_end(self, trained: Evaluation) -> Iterator[Collapse]:
        prediction = trained.prediction
        next(trained.model.variants("order", trained.reference))  # it refuses a poor batch
        if _seems_collapsed(prediction, trained.model.batch_size):
            yield _measure(trained.model)


class CollapsedOutput(ScaleCheck):
    kind, order, needs, probe = OtherOrder.kind, 90, (Collapse,), OtherOrder
    summary = "The prediction is the same for every sample."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        facts = list(filter(_is_collapsed, run.facts(Collapse)))
        for fact in [one for one in facts if not one.at_start] or facts:
            message, hint = "the prediction is the same for every sample", _IGNORES_INPUT
            if fact.operation in _QUANTISING and any(
                choice.layer == fact.layer for choice in run.facts(Choice)
            ):
                yield run.note(self.kind, fact.layer, f"{message}, as all still pick one code")
                continue
            if fact.operation:
                message, hint = (
                    f"{message}; the samples last differ before {fact.operation}",
                    _MERGES,
                )
            yield run.finding(
                self.kind,
                fact.layer,
                message,
                hint,
                step=run.indices[0 if fact.at_start else -1],
                location=fact.location,
                spread=fact.spread,
                limit=COLLAPSED,
                sudden=fact.spread_before > SUDDEN_COLLAPSE,
                ignores_input=not fact.operation,
            )

    def explains(self, pair: Pair) -> bool:
        if pair.effect_is("vanishing-gradient") and pair.cause.evidence.get(relations.SUDDEN):
            return merges_by_itself(pair.cause, pair.effect)
        return pair.has_zero_gradient


def _is_collapsed(fact: Collapse) -> bool:
    """A start that training has left behind counts only if the samples cancelled exactly."""
    if fact.spread_before > SUDDEN_COLLAPSE and fact.on_offset and fact.spread > ABOVE_ROUNDING:
        return False  # the samples still differ, beside a bias that dwarfs them
    return fact.spread < COLLAPSED and (not fact.at_start or fact.cancels)


def _seems_collapsed(prediction: Array, samples: int) -> bool:
    axes = [axis for axis, length in enumerate(prediction.shape) if length == samples] or [0]
    # Some values of each sample decide: a full pass over a language model's logits is slow.
    rows = (np.moveaxis(prediction, axis, 0).reshape(prediction.shape[axis], -1) for axis in axes)
    views = (one[:, :: 1 + one.shape[1] // 4096] for one in rows)
    return any(len(view) > 1 and spread(view, np.roll(view, 1, 0)) < DOUBTFUL for view in views)


def _measure(model: Adapter) -> Collapse:
    traced = partial(model.forward, mode="no_dropout", weights="switched_on", trace=True)
    first = traced()
    pairing = Pairing(first, traced(next(model.variants("order", first)).batch))

    def spread_at(event: Event) -> float:
        size = pairing.distance(event, spread)
        return 1.0 if size is None else size

    # The last call that still saw the samples differ, and did not pass it on.
    site: dict[str, Any] = {"layer": model.name}
    upstream, before, cancels = ancestry(first.results[:1]), 1.0, False
    for event in reversed([one for one in first.events if one in upstream and one.reads_input]):
        given = max((spread_at(one) for one in event.parents if one.reads_input), default=1.0)
        is_last = spread_at(event) < DOUBTFUL <= given
        if (is_last and "operation" not in site) or _cancels(event):
            site, before, cancels = event.site(), given, _cancels(event)
    values = as_real(first.prediction)
    is_wide = values.size > model.batch_size
    return Collapse(
        **site,
        spread=spread_at(first.results[0]),
        spread_before=before,
        cancels=cancels,
        on_offset=is_wide and bool(values.std() < OFFSET_SPREAD * abs(values.mean())),
    )


def _cancels(event: Event) -> bool:
    """Whether a sum leaves only rounding noise, which differs by sample but carries nothing."""
    given = event.parents[0].value if event.parents else None
    if event.value is None or given is None or event.operation not in SUMS:
        return False
    return bool(np.abs(event.value).mean() < CANCELLED * np.abs(given).mean())
