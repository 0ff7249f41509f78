"""What a check is. Any subclass in a file of `kinds/` is run, with no further registration."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.checks.relations import Pair
from pytest_modelhealth.compare.adapter import Adapter, CannotProbe
from pytest_modelhealth.compare.culprits import UNCHANGED
from pytest_modelhealth.compare.distances import change
from pytest_modelhealth.compare.traces import Array, Trace
from pytest_modelhealth.dump.facts import Fact, LargeInputs
from pytest_modelhealth.dump.finding import Finding


class Evaluation:
    """A trained model, with the passes that several probes need. Each is made once."""

    def __init__(self, model: Adapter) -> None:
        self.model = model
        self.has_repeated = False  # a probe has seen a part of the prediction come out the same

    @property
    def reference(self) -> Trace:
        """The first batch in eval mode."""
        if isinstance(self._reference, CannotProbe):
            raise self._reference
        return self._reference

    @cached_property
    def _reference(self) -> Trace | CannotProbe:
        try:
            return self.model.forward()
        except CannotProbe as reason:
            return reason

    @cached_property
    def prediction(self) -> Array:
        """That of the reference, for a probe that needs numbers in it."""
        if not (outputs := self.reference.outputs):
            raise CannotProbe("the model returns no floating-point tensor; pass output=")
        if np.isnan(outputs[0].flat[0]) and np.isnan(outputs[0]).all():
            raise CannotProbe("the prediction in eval mode is NaN")
        return outputs[0]

    @cached_property
    def repeat_change(self) -> float:
        """How much the prediction changes when nothing does, or 0 if that is next to nothing."""
        size = change(self.prediction, self.model.forward().prediction)
        return 1.0 if size is None else size * (size > UNCHANGED)


class Probe:
    """Further passes of a model in any framework. One that raises CannotProbe is skipped."""

    kind: ClassVar[str]
    gives: ClassVar[type[Fact]]

    def __init__(self, *, is_waived: bool) -> None:
        self.is_waived = is_waived  # somewhere, so the first fault found may not be the last word

    def at_start(self, model: Adapter) -> Iterable[Fact]:
        """On the weights that the first step began with."""
        return ()

    def at_end(self, trained: Evaluation) -> Iterable[Fact]:
        raise NotImplementedError


class Check:
    kind: ClassVar[str]  # the name of its file, or of its folder, with dashes
    summary: ClassVar[str]  # its line in the manual's table
    order: ClassVar[int]  # among root causes, the lowest is shown first
    needs: ClassVar[tuple[type[Fact], ...]] = ()  # it is skipped unless all were measured
    probe: ClassVar[type[Probe] | None] = None
    notes_explain: ClassVar[bool] = False  # whether even a note of its kind can be a cause

    def why_not(self, run: Evidence) -> str | None:
        """A reason to skip it, beyond missing facts."""
        return None

    def judge(self, run: Evidence) -> Iterable[Finding]:
        raise NotImplementedError

    def explains(self, pair: Pair) -> bool:
        """Whether `pair.effect` follows from `pair.cause`, which is of this kind."""
        return False

    def with_symptoms(self, cause: Finding, symptoms: Sequence[Finding]) -> Finding:
        return replace(cause, symptoms=(*cause.symptoms, *symptoms))


class NumericCheck(Check):
    """One that needs a first step with real numbers in it."""

    def why_not(self, run: Evidence) -> str | None:
        return "the run has NaN or Inf in it" if run.nonfinite_parts(run.early[0]) else None


class ScaleCheck(NumericCheck):
    """One that also needs inputs of their usual size."""

    def why_not(self, run: Evidence) -> str | None:
        is_large = bool(run.facts(LargeInputs))
        return super().why_not(run) or ("the inputs were made large on purpose" * is_large or None)
