"""Decides which probes a Thinc run needs, and when."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from pytest_modelhealth.backends.listeners import Call
from pytest_modelhealth.backends.thinc.intercept import Backprop, listening
from pytest_modelhealth.backends.thinc.layout import Layout
from pytest_modelhealth.backends.thinc.objective import Objective
from pytest_modelhealth.backends.thinc.probes import gradients
from pytest_modelhealth.backends.thinc.probes.evaluation import Evaluation
from pytest_modelhealth.backends.thinc.probes.subject import Subject
from pytest_modelhealth.backends.thinc.probes.symmetry import measure_symmetry
from pytest_modelhealth.backends.thinc.probes.units import Units
from pytest_modelhealth.backends.thinc.probes.watcher import Watcher
from pytest_modelhealth.backends.thinc.values import floats_in
from pytest_modelhealth.spec.options import Options

_OF_EVALUATION = ("batch-mixing", "eval-nondeterminism", "collapsed-output")


class Prober:
    def __init__(self, layout: Layout, objective: Objective, options: Options) -> None:
        self._layout, self._objective, self._options = layout, objective, options
        self._subject = Subject(layout, objective)
        self._idle = layout.trainable()
        self._may_be_copies = layout.trainable()
        self._broken = False
        self._probe_symmetry()

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
        """Wrap a step's forward and backward pass. Only the first is watched."""
        if step:
            yield
            return
        watcher = Watcher(self._layout)
        units = Units(self._layout, watcher)
        squashes: list[dict[str, Any]] = []

        def at_the_output(call: Call) -> Call:
            def watched(model: Any, X: Any, is_train: bool) -> tuple[Any, Backprop]:
                __tracebackhide__ = True
                Y, backprop = call(model, X, is_train)
                if model is self._layout.model and units.is_squashed(Y):
                    squashes[:] = units.squashes
                return Y, backprop

            return watched

        self._note_batch()
        with listening(watcher.listener), listening(at_the_output), units.watching():
            yield
        self._note_watched(watcher, units, squashes)

    def after_step(self, loss: float) -> None:
        self._idle = [weight for weight in self._idle if not gradients.has_gradient(weight)]
        weights = (weight.value() for weight in self._layout.trainable())
        self._broken |= not math.isfinite(loss) or not all(np.isfinite(w).all() for w in weights)

    def after_training(self) -> Any:
        """Run the remaining probes, and return the prediction."""
        subject, options = self._subject, self._options
        kinds = [*_OF_EVALUATION, *(["causal-leak"] if options.causal else [])]
        if options.padding_mask is not None:
            subject.skip("a Thinc batch has lengths in place of a padding mask", "padding-leak")
        if self._broken:
            subject.skip("the run has NaN or Inf in it", *kinds)
            with suppress(Exception):
                return self._objective.prediction()
            return None
        if self._idle and subject.wants("no-gradient"):
            with subject.measuring("no-gradient"):
                gradients.explain_idle(subject, self._idle)
        if subject.dormant and subject.wants("vanishing-gradient"):
            with subject.measuring("vanishing-gradient"):
                gradients.measure_awake_gradients(subject)
        self._probe_symmetry()
        if subject.wants(*kinds):
            with subject.measuring(*kinds):
                Evaluation(subject, options).run()
        return self._objective.prediction()

    def _probe_symmetry(self) -> None:
        if self._subject.wants("symmetric-init"):
            with self._subject.measuring("symmetric-init"):
                self._may_be_copies = measure_symmetry(self._subject, self._may_be_copies)

    def _note_batch(self) -> None:
        arrays = floats_in(self._objective.inputs)
        constant = bool(arrays) and bool(arrays[0].min() == arrays[0].max())
        self._subject.note("batch", constant=constant, samples_equal=self._subject.samples_equal)
        if not all(np.isfinite(array).all() for array in arrays):
            self._subject.note("nonfinite", step=0, layer="", phase="input")

    def _note_watched(self, watcher: Watcher, units: Units, squashes: list[dict[str, Any]]) -> None:
        subject = self._subject
        # A trained classifier is sure of itself, and that is no saturation.
        confident = [] if self._objective.is_fresh else [one["layer"] for one in squashes]
        for site in units.results():
            if site["layer"] not in confident:
                subject.note("units", **site)
        for stray in watcher.strays.values():
            subject.note("strays", **stray)
        if facts := self._objective.loss_facts:
            where = {"layer": "", "location": None, "sources": watcher.sources}
            subject.note("losses", squashes=squashes, **where, **facts)
        else:
            subject.skip("the loss is the user's own function", "loss-misuse")
