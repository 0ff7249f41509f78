"""A model that trains, and fails as soon as it is put in eval mode."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pytest_modelhealth.checks.check import Check, Evaluation, Probe
from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.compare.adapter import (
    Adapter,
    CannotProbe,
    ModelRaised,
)
from pytest_modelhealth.compare.culprits import origin
from pytest_modelhealth.compare.traces import Array, Event
from pytest_modelhealth.dump.facts import Fact, Site
from pytest_modelhealth.dump.finding import Finding

KIND = "eval-error"


@dataclass(frozen=True, kw_only=True)
class EvalFault(Site, Fact):
    table = "eval_faults"
    about = "a pass in eval mode"
    error: str | None = None  # what it raised, or else
    value: str | None = None  # "nan" or "inf", which is a finding of the kind "nonfinite"


class EvalPass(Probe):
    kind, gives = KIND, EvalFault

    def at_end(self, trained: Evaluation) -> Iterator[EvalFault]:
        model = trained.model
        try:
            outputs = trained.reference.outputs
        except ModelRaised as raised:
            model.forward(mode="train")  # if this raises too, the repeat is at fault, not the mode
            yield EvalFault(layer=raised.layer, location=raised.location, error=raised.error)
            return
        if value := next(filter(None, map(_bad_value, outputs)), None):
            yield from self._locate(model, value)

    def _locate(self, model: Adapter, value: str) -> Iterator[EvalFault]:
        if value == "inf" and any(map(_bad_value, model.forward(mode="train").outputs)):
            return  # the model means it, as a distance that rules a pair out
        trace = model.forward(trace=True)
        result = next(one for one in trace.results if _bad_value(one.value))
        source = origin(result, lambda event: _bad_value(event.value) is not None)
        may_recover = model.uses_batch_statistics and _overflows(source)
        if may_recover and not any(map(_bad_value, model.forward(mode="no_dropout").outputs)):
            raise CannotProbe("eval mode overflows, as the running statistics are untrained")
        yield EvalFault(**source.site(), value=_bad_value(source.value))


class EvalError(Check):
    kind, order, needs, probe = KIND, 35, (EvalFault,), EvalPass
    summary = "The model raises in eval mode, on the batch that it trains on."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        for fault in run.facts(EvalFault):
            if fault.error:
                yield run.finding(
                    KIND,
                    fault.layer,
                    f"it trains, but in eval mode the same call raises {fault.error}",
                    "a branch that runs only when the model is not training is broken.",
                    step=run.indices[-1],
                    location=fault.location,
                )


def _bad_value(array: Array | None) -> str | None:
    """-inf is a mask."""
    if array is None or array.dtype.kind != "f" or not array.size or array.max() < np.inf:
        return None
    return "nan" if np.isnan(array).any() else "inf"


def _overflows(event: Event) -> bool:
    """Whether its inputs were already too large for their dtype to square."""
    largest = 100.0 if 1e-4 < event.epsilon < 1e-3 else 1e18  # float16 has a narrow range
    values = (one.value for one in event.parents if one.value is not None and one.value.size)
    return any(np.abs(value).max() > largest for value in values)
