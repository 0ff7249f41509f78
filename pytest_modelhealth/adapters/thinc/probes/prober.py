"""Decides which probes a Thinc run needs, and when."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import numpy as np

from pytest_modelhealth.adapters.listeners import Call
from pytest_modelhealth.adapters.thinc.layout import (
    Backprop,
    Layout,
    listening,
    stock_module,
    wrapped_modules,
)
from pytest_modelhealth.adapters.thinc.objective import Objective
from pytest_modelhealth.adapters.thinc.probes import gradients
from pytest_modelhealth.adapters.thinc.probes.adapter import ThincAdapter
from pytest_modelhealth.adapters.thinc.probes.gradients import Subject
from pytest_modelhealth.adapters.thinc.probes.watcher import UnitWatcher, Watcher
from pytest_modelhealth.adapters.thinc.values import floats_in
from pytest_modelhealth.checks.kinds.eval_error import EvalFault
from pytest_modelhealth.checks.kinds.no_gradient import MissingGradient
from pytest_modelhealth.checks.kinds.nonfinite import Origin
from pytest_modelhealth.checks.kinds.unregistered import UnregisteredTensor
from pytest_modelhealth.checks.probing import Probes
from pytest_modelhealth.dump.facts import BoundedCall, FirstBatch, LossCall, Units
from pytest_modelhealth.spec.options import Options


class Prober:
    def __init__(self, layout: Layout, objective: Objective, options: Options) -> None:
        self._layout, self._objective, self._options = layout, objective, options
        self._subject = Subject(layout, objective)
        self._idle = layout.trainable()
        self._broken = False
        self._probes = Probes(self._subject)
        with ThincAdapter(self._subject, options) as adapter:
            self._probes.at_start(adapter)

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
        """Wrap a step's forward and backward pass. Only the first is watched."""
        if step:
            yield
            return
        watcher = Watcher(self._layout)
        units = UnitWatcher(self._layout, watcher)
        squashes: list[BoundedCall] = []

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
        subject = self._subject
        if self._broken:
            subject.skip("the run has NaN or Inf in it", *self._probes.kinds)
        else:
            self._probe_gradients()
            with ThincAdapter(subject, self._options) as adapter:
                self._probes.at_end(adapter)
        # A finding says why there is no prediction.
        with (
            suppress(Exception)
            if self._broken or EvalFault.stored(subject.header)
            else nullcontext()
        ):
            return self._objective.prediction()
        return None

    def _probe_gradients(self) -> None:
        subject = self._subject
        if self._idle and subject.wants("no-gradient"):
            with subject.measuring("no-gradient"):
                subject.note(MissingGradient, gradients.explain_idle(subject, self._idle))
        if subject.dormant and subject.wants("vanishing-gradient"):
            with subject.measuring("vanishing-gradient"):
                gradients.measure_awake_gradients(subject)

    def _note_batch(self) -> None:
        arrays = floats_in(self._objective.inputs)
        constant = bool(arrays) and bool(arrays[0].min() == arrays[0].max())
        batch = FirstBatch(constant=constant, samples_equal=self._subject.samples_equal)
        self._subject.note(FirstBatch, [batch])
        if not all(np.isfinite(array).all() for array in arrays):
            self._subject.note(Origin, [Origin(step=0, layer="", phase="input")])

    def _note_watched(
        self, watcher: Watcher, units: UnitWatcher, squashes: list[BoundedCall]
    ) -> None:
        subject = self._subject
        # A trained classifier is sure of itself, and that is no saturation.
        confident = [] if self._objective.is_fresh else [one.layer for one in squashes]
        subject.note(Units, (site for site in units.results() if site.layer not in confident))
        subject.note(UnregisteredTensor, watcher.unregistered.values())
        if facts := self._objective.loss_facts:
            loss = LossCall(
                layer="", location=None, sources=watcher.sources, squashes=squashes, **facts
            )
            subject.note(LossCall, [loss])
        else:
            subject.skip("the loss is the user's own function", "loss-misuse", "initial-loss")
        for layer in self._layout.layers.values():
            name, stock = layer.name or "the model", stock_module(layer.model)
            if wrapped_modules(layer.model):
                reason = f"the modules inside {name} are not seen; examine them as a torch model"
                subject.skip(reason, "dead-units", "saturated-units", "unregistered")
            elif stock == "lstm":
                subject.skip(f"the gates of {name} are computed out of sight", "saturated-units")
            elif hasattr(layer.model, "upstream_name"):  # a listener to a tok2vec was replaced
                reason = f"{name} listens to a component that is not trained with it"
                subject.skip(reason, "no-gradient", "dead-units", "saturated-units")
