"""Decides which probes a run needs, and when. A healthy model needs few."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch

from pytest_modelhealth.backends.probing import CannotProbe, is_dormant
from pytest_modelhealth.backends.torch.capture.recorder import ModelCall, Recorder
from pytest_modelhealth.backends.torch.intercept import listening
from pytest_modelhealth.backends.torch.layout import Weight
from pytest_modelhealth.backends.torch.probes import (
    collapse,
    dormant,
    evaluation,
    first_pass,
    idle,
    leaks,
    symmetry,
)
from pytest_modelhealth.backends.torch.probes.calls import Stack
from pytest_modelhealth.backends.torch.probes.origins import find_origin
from pytest_modelhealth.backends.torch.probes.subject import Promises, Replay, Subject
from pytest_modelhealth.backends.torch.probes.watcher import Watcher
from pytest_modelhealth.dump.records import Chunk
from pytest_modelhealth.dump.statistics import (
    ABS_SUM,
    COUNT,
    MAX,
    MIN,
    NAN,
    SQUARE_SUM,
    Rows,
    empty_rows,
    nonfinite_rows,
)
from pytest_modelhealth.errors import ModelHealthError

MOST_CALLS = 4  # of a model whose parts are called one by one
DOUBTFUL_AT_FRONT, DOUBTFUL_ANYWHERE = 1e-3, 1e-6  # a gradient's share of the largest


class Prober:
    def __init__(
        self,
        recorder: Recorder,
        promises: Promises,
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self._recorder = recorder
        self._subject = Subject(recorder.layout, promises, autocast)
        self._layout = recorder.layout
        self.is_active = self._subject.header.run.checks != []
        self._watcher: Watcher | None = None
        self._has_watched = False
        self._replay: Replay | None = None
        self._idle: dict[Weight, idle.Facts] = {}
        self._learning: set[Weight] = set()
        self._dormant: list[Weight] = []
        self._copies: list[symmetry.Copies] = []
        self._gradient_squares = np.zeros(0)  # the largest so far, by tensor id
        self._broken = False

    @contextmanager
    def watching(self) -> Iterator[Callable[[torch.Tensor], None]]:
        """Wrap a forward pass and its loss, and pass the loss to the yielded function.

        Only the first one is watched.
        """
        if self._has_watched or not self.is_active:
            yield lambda loss: None
            return
        self._has_watched = True
        stack = Stack(self._layout)
        stack.spares_fast_paths = True
        self._watcher = Watcher(self._subject, stack, self._recorder.activations)
        with listening(stack.listener), self._watcher.watching():
            yield self._watcher.note_loss

    def explains_errors(self) -> bool:
        """Whether a fault is known that makes later steps raise."""
        return self._broken or bool(self._subject.header.probes.get("strays"))

    def after_step(self, chunk: Chunk, replay: Replay) -> None:
        """Call straight after `Recorder.after_update`, outside `watching`."""
        rows = empty_rows(len(self._subject.header.tensors) + 1)  # the last stays empty, for -1
        rows[chunk.ids] = chunk.rows
        weights = list(self._layout.weights.values())
        gradients = rows[_ids(weights, "grad")]
        self._learning.update(
            w for w, size in zip(weights, gradients[:, ABS_SUM], strict=True) if size
        )
        squares = rows[:, SQUARE_SUM].copy()
        known = len(self._gradient_squares)
        squares[:known] = np.maximum(squares[:known], self._gradient_squares)
        self._gradient_squares = squares
        if not self._broken and self._is_nonfinite(chunk, rows, gradients):
            self._broken = True
            # The statistics alone prove the fault. A replay that fails costs only its line.
            with suppress(Exception), self._before_update():
                find_origin(self._subject, replay, chunk.step)
        if self._replay is None:
            self._after_first_step(rows, weights, replay)
        self._replay = replay
        self._broken |= bool(nonfinite_rows(rows[_ids(weights, "update")]).any())

    def after_training(self) -> Any:
        """Run the remaining probes, and return the prediction."""
        subject, calls = self._subject, self._calls()
        if not self.is_active:
            return self.predict()
        for kind, option in leaks.unpromised(subject.promises).items():
            if kind in (subject.header.run.checks or ()):
                subject.skip(f"it needs the option {option}", kind)
        outputs = []
        if self._broken:
            subject.skip("the run has NaN or Inf in it", *evaluation.KINDS)
        elif not calls:
            subject.skip("no call of the model was seen", *evaluation.KINDS)
        else:
            self._probe_gradients()
            self._probe_symmetry()
        for index, call in enumerate(() if self._broken else calls[:MOST_CALLS]):
            promises = Promises(batch_dim=subject.promises.batch_dim) if index else subject.promises
            found = evaluation.evaluate(subject, call, promises, self._dormant)
            outputs += [] if index else found
        if len(calls) > MOST_CALLS:
            subject.skip(f"only {MOST_CALLS} parts of the model were probed", *evaluation.KINDS)
        self._note_idle()
        if outputs:
            return outputs[0]
        with suppress(Exception):
            return self.predict()
        return None

    def predict(self) -> Any:
        calls = self._calls()
        if not calls:
            raise ModelHealthError("There is no prediction: no call of the model was seen.")
        with self._subject.trial("eval") as trial, torch.no_grad():
            return trial.forward(calls[0])

    def trace_flow(self) -> None:
        """Fill in the data flow of a run that watched no pass."""
        with (
            suppress(CannotProbe),
            self._subject.trial("train") as trial,
            Watcher(self._subject, trial.stack, None).watching(),
        ):
            for call in self._calls():
                trial.forward(call)
        self._subject.header.revision += 1

    def _calls(self) -> list[ModelCall]:
        """The outermost calls that involve parameters, the one with the most of them first."""
        calls = list(self._recorder.first_calls.values())
        if len(calls) < 2:
            return calls
        sizes = {id(c): sum(p.numel() for p in c.layer.module.parameters()) for c in calls}
        return sorted((c for c in calls if sizes[id(c)]), key=lambda call: -sizes[id(call)])

    def _before_update(self) -> AbstractContextManager[None]:
        self._subject.require_whole()
        return self._recorder.weights.as_before_update()

    def _is_nonfinite(self, chunk: Chunk, rows: Rows, gradients: Rows) -> bool:
        outputs = _ids(list(self._recorder.first_calls), "output")
        if chunk.loss is not None and not np.isfinite(chunk.loss):
            return True
        return bool(nonfinite_rows(gradients).any() or rows[outputs, NAN].any())

    def _after_first_step(self, rows: Rows, weights: list[Weight], replay: Replay) -> None:
        subject, watcher = self._subject, self._watcher
        for weight, row in zip(weights, rows[_ids(weights, "weight")], strict=True):
            if weight.info.trainable and is_dormant(row[MIN], row[MAX]):
                self._dormant.append(weight)
        if watcher is not None:
            self._watcher = None
            first_pass.note_model(subject, watcher, self._calls())
            first_pass.note_losses(subject, watcher, replay, self._before_update)
            self._probe_cancelling(watcher)
            absent = zip(weights, rows[_ids(weights, "grad"), COUNT], strict=True)
            if unreached := [w for w, count in absent if not count and w.info.trainable]:
                self._idle = idle.read_first_pass(watcher, unreached)
        if subject.wants("symmetric-init") and not self._broken:
            with subject.measuring("symmetric-init"), self._before_update():
                self._copies = symmetry.find_copies(self._layout.trainable())
                self._probe_symmetry()

    def _probe_cancelling(self, watcher: Watcher) -> None:
        """Training soon bends a norm's gains, which hides that its mean carried nothing."""
        subject = self._subject
        for call in self._calls()[:1] if subject.wants("collapsed-output") else ():
            with suppress(Exception):  # the probe after the last step reports its own failures
                if watcher.sums.cancel_somewhere():
                    with self._before_update():
                        axis = subject.promises.batch_dim or 0
                        collapse.measure_collapse(subject, call, self._dormant, axis, at_start=True)

    def _probe_gradients(self) -> None:
        subject, replay = self._subject, self._replay
        if replay is None:
            return
        if subject.wants("no-gradient"):
            with subject.measuring("no-gradient"):
                idle.Waking(subject, replay, self._still_idle()).run()
        if subject.wants("vanishing-gradient") and self._dormant and self._has_faint_gradient():
            with subject.measuring("vanishing-gradient"):
                dormant.measure_gradients(subject, replay, self._dormant)

    def _still_idle(self) -> dict[Weight, idle.Facts]:
        waiting = [w for w in self._layout.trainable() if w not in self._learning]
        return {weight: self._idle.setdefault(weight, {}) for weight in waiting}

    def _note_idle(self) -> None:
        for weight, facts in self._still_idle().items():
            self._subject.note("idle", parameter=weight.info.name, **facts)

    def _has_faint_gradient(self) -> bool:
        called = [layer for layer in self._layout.layers.values() if layer.node.left is not None]
        called.sort(key=lambda layer: layer.node.left or 0)
        ids = _ids(called, "output_grad")
        squares = self._gradient_squares[[i for i in ids if 0 <= i < len(self._gradient_squares)]]
        squares = squares[squares > 0]
        if not len(squares):
            return False
        shares = np.sqrt(squares / squares.max())
        return bool(shares[0] < DOUBTFUL_AT_FRONT or shares.min() < DOUBTFUL_ANYWHERE)

    def _probe_symmetry(self) -> None:
        if self._copies and (calls := self._calls()):
            with self._subject.measuring("symmetric-init"):
                for call in calls[:MOST_CALLS]:
                    self._copies = symmetry.measure_symmetry(self._subject, call, self._copies)


def _ids(owners: list[Any], role: str) -> list[int]:
    return [owner.tensor_ids.get((role, 0), -1) for owner in owners]
