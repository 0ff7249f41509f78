"""Enters in the header what the watcher saw in the first step."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, compress
from typing import Any

import numpy as np
import torch

from pytest_modelhealth.adapters.limits import is_dormant
from pytest_modelhealth.adapters.torch.capture.recorder import ModelCall, Recorder
from pytest_modelhealth.adapters.torch.intercept import listening
from pytest_modelhealth.adapters.torch.layout import Layer, Weight
from pytest_modelhealth.adapters.torch.probes import gradients, routes, schedules
from pytest_modelhealth.adapters.torch.probes.adapter import TorchAdapter
from pytest_modelhealth.adapters.torch.probes.backwards import Backwards
from pytest_modelhealth.adapters.torch.probes.calls import Op, Stack
from pytest_modelhealth.adapters.torch.probes.norms import Norms
from pytest_modelhealth.adapters.torch.probes.origins import find_origin
from pytest_modelhealth.adapters.torch.probes.sequences import dense_inputs, is_time_first
from pytest_modelhealth.adapters.torch.probes.subject import InputSpec, Replay, Subject, blaming
from pytest_modelhealth.adapters.torch.probes.unread import LEAST_SHARE, Graph, unread_units
from pytest_modelhealth.adapters.torch.probes.watcher import UNIT_KINDS, Watcher
from pytest_modelhealth.checks.check import Evaluation
from pytest_modelhealth.checks.kinds.dead_units import TrainedUnits
from pytest_modelhealth.checks.kinds.no_gradient import Choice, MissingGradient
from pytest_modelhealth.checks.kinds.not_updated import ZeroRate
from pytest_modelhealth.checks.kinds.unregistered import UnregisteredTensor
from pytest_modelhealth.checks.probing import Probes
from pytest_modelhealth.compare.adapter import CannotProbe
from pytest_modelhealth.dump.facts import Fact, FirstBatch, LossCall, Units
from pytest_modelhealth.dump.records import Chunk
from pytest_modelhealth.dump.statistics import (
    ABS_SUM,
    COUNT,
    MAX,
    MIN,
    NAN,
    SQUARE_SUM,
    SUM,
    ZEROS,
    Rows,
    empty_rows,
    nonfinite_rows,
)
from pytest_modelhealth.errors import ModelHealthError

MOST_CALLS = 4  # of a model whose parts are called one by one
DOUBTFUL_AT_FRONT, DOUBTFUL_ANYWHERE = 1e-3, 1e-6  # a gradient's share of the largest
IN_A_ROW = 1e-9  # the share at the front that takes more than one layer scale
MOSTLY = 0.85  # of an output is negative, or of a gradient is zero, where units have died
DOUBTFUL_LOSS = 2.0  # times the loss of a model that knows nothing


class Prober:
    def __init__(
        self,
        recorder: Recorder,
        input_spec: InputSpec,
        autocast: Callable[[], AbstractContextManager[Any]] = nullcontext,
        build: Callable[[], torch.nn.Module] | None = None,
    ) -> None:
        self._recorder = recorder
        self._subject = Subject(recorder.layout, input_spec, autocast, build)
        self._layout = recorder.layout
        self.is_active = self._subject.header.run.checks != []
        self._watcher: Watcher | None = None
        self._has_watched = False
        self._replay: Replay | None = None
        self._idle: dict[Weight, gradients.Facts] = {}
        self._learning: set[Weight] = set()
        self.probes = Probes(self._subject)
        self._dormant: dict[Weight, bool] = {}  # and whether it is a layer scale
        self._targets: list[tuple[torch.Tensor, int | None]] = []
        self._first_rows = self._last_rows = empty_rows(0)
        self._zero_rates = 0  # steps in which every rate was 0
        self._gradient_squares = np.zeros(0)  # the largest so far, by tensor id
        self._broken = False
        self._works_in_place = False
        self._scales: list[Any] = []
        self._drawing: dict[Layer, None] = {}  # those whose own code draws in training
        self._backwards = Backwards()
        self._norms: Norms
        self._reloading = (
            routes.Reloading(self._subject) if self._subject.wants("mismatch") else None
        )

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
        self._watcher.on_call.append(partial(self._see, stack, self._watcher.root_of))
        self._norms = Norms(self._layout)
        with (
            listening(stack.listener),
            listening(self._norms.listener),
            self._backwards.listening(),
            self._watcher.watching(),
        ):
            yield self._watcher.note_loss

    def _see(self, stack: Stack, root_of: Callable[[Any], Any], op: Op) -> None:
        if op.name in routes.DRAWS and stack.frames and stack.frames[-1].layer.module.training:
            self._drawing[stack.frames[-1].layer] = None
        if op.name in ("exp", "softplus"):  # a distribution's scale, which its mode does not need
            self._scales += map(root_of, op.inputs())
        self._works_in_place |= op.kwargs.get("inplace") is True

    def _measure(self, kind: str, facts: Iterable[Fact]) -> None:
        """`facts` is a generator, so a kind that nobody wants costs nothing."""
        if self._subject.wants(kind):
            with self._subject.measuring(kind):
                for fact in facts:
                    self._subject.note(type(fact), [fact])

    def explains_errors(self) -> bool:
        """Whether a fault is known that makes later steps raise, and that fails the run anyway."""
        subject = self._subject
        known = {
            "nonfinite": self._broken,
            "unregistered": UnregisteredTensor.stored(subject.header),
        }
        return any(known[k] and subject.wants(k) and not subject.is_waived(k) for k in known)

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
            with suppress(CannotProbe), self._before_update():
                find_origin(self._subject, replay, chunk.step)
        if self._replay is None:
            self._after_first_step(rows, weights, replay)
        self._replay, self._last_rows = replay, rows
        self._zero_rates += not any(chunk.rates)
        if self._zero_rates == 2 and not any(chunk.rates):  # once is usual, as a warm-up starts
            self._probe_schedule()
        self._broken |= bool(nonfinite_rows(rows[_ids(weights, "update")]).any())

    def after_training(self) -> Any:
        """Run the remaining probes, and return the prediction."""
        subject, calls = self._subject, self._calls()
        if not self.is_active:
            return self.predict()
        self._require_batch_axis(calls)
        predictions = []
        if self._broken or not calls:
            reason = "the run has NaN or Inf in it" if calls else "no call of the model was seen"
            subject.skip(reason, *self.probes.kinds)
        else:
            self._probe_gradients()
            self._probe_trained_units(calls)
            if self._reloading:
                self._measure("mismatch", self._reloading.load())
            for index, call in enumerate(calls[:MOST_CALLS]):
                with self._adapter(call, is_main=not index) as adapter:
                    trained = self.probes.at_end(adapter)
                    if not index:
                        self._probe_routes(trained, call)
                predictions += [] if index else adapter.predictions
        if len(calls) > MOST_CALLS:
            subject.skip(f"only {MOST_CALLS} parts of the model were probed", *self.probes.kinds)
        if self._zero_rates == 1 == len(self._recorder.record.store.steps()):
            self._probe_schedule()
        self._note_idle()
        if predictions:
            return predictions[0]
        with suppress(Exception):  # asking for the prediction raises the model's error again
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
        subject, watcher, self._watcher = self._subject, self._watcher, None
        self._first_rows = rows
        for weight, row in zip(weights, rows[_ids(weights, "weight")], strict=True):
            is_silent = is_dormant(row[MIN], row[MAX]) or gradients.gate_shifts(weight)
            if weight.info.trainable and is_silent:
                self._dormant[weight] = bool(row[MIN] == row[MAX] != 0)
        if watcher is not None:
            note_model(subject, watcher, self._calls())
            note_losses(subject, watcher, replay, self._before_update)
            self._targets = watcher.losses.targets
            if subject.input_spec.batch_dim == 0 and any(
                is_time_first(call, self._targets) for call in self._calls()[:1]
            ):
                subject.input_spec = replace(subject.input_spec, batch_dim=1)
                subject.header.run.inferred["batch_dim"] = "1, as the targets follow along axis 0"
            counts = zip(weights, rows[_ids(weights, "grad"), COUNT], strict=True)
            absent = (w for w, count in counts if not count and not w.info.flattened)
            if unreached := [w for w in absent if w.info.trainable]:
                self._idle = gradients.read_first_pass(watcher, unreached)
            self._probe_first_pass(watcher, rows, replay)
        # Training soon bends a norm's gains, which hides that its mean carried nothing.
        cancels = watcher is not None and watcher.sums.cancel_somewhere()
        for index, call in enumerate(() if self._broken else self._calls()[:MOST_CALLS]):
            adapter = self._adapter(call, is_main=not index, sums_cancel=cancels and not index)
            with suppress(CannotProbe), self._before_update(), adapter:  # said again at the end
                self.probes.at_start(adapter)

    def _probe_first_pass(self, watcher: Watcher, rows: Rows, replay: Replay) -> None:
        subject, weights = self._subject, self._layout.trainable()
        graph = Graph(chain(*watcher.outputs, watcher.loss_roots, self._scales))
        self._scales = []
        gradients = rows[_ids(weights, "grad")]
        has_zeros = gradients[:, ZEROS] >= LEAST_SHARE * np.maximum(gradients[:, COUNT], 1)
        self._measure("no-gradient", unread_units(graph, list(compress(weights, has_zeros))))
        with suppress(CannotProbe), self._before_update():  # said at the end
            if self._norms.calls:
                self._measure("broken-norm", self._norms.faults(subject))
            if not self._broken:
                self._measure("mismatch", self._backwards.faults(subject, replay, graph))
        self._norms.calls.clear()

    def _probe_routes(self, trained: Evaluation, call: ModelCall) -> None:
        if self._reloading:
            self._measure("mismatch", self._reloading.compare(trained, call))
        self._measure("mismatch", routes.unpadded(self._subject, trained, call))
        if self._works_in_place:
            self._measure("mismatch", routes.out_of_place(trained))
        if self._drawing:
            self._measure("mismatch", routes.unscaled_drops(trained, self._drawing))

    def _adapter(
        self, call: ModelCall, *, is_main: bool, sums_cancel: bool = False
    ) -> TorchAdapter:
        """What the user said of the inputs and the output is about the main part alone."""
        input_spec = self._subject.input_spec
        return TorchAdapter(
            self._subject,
            call,
            input_spec if is_main else InputSpec(batch_dim=input_spec.batch_dim),
            dormant=self._waking(),
            targets=self._targets,
            sums_cancel=sums_cancel,
        )

    def _require_batch_axis(self, calls: list[ModelCall]) -> None:
        axis = self._subject.input_spec.batch_dim
        shapes = [tuple(tensor.shape) for call in calls for tensor in dense_inputs(call)]
        if axis and shapes and all(len(shape) <= axis for shape in shapes):
            raise ModelHealthError(
                f"batch_dim={axis} is an axis that no input has: their shapes are "
                f"{', '.join(map(str, shapes))}. Axes count from 0. None says there is none."
            )

    def _waking(self) -> list[Weight]:
        """The silent weights that are so by design. A layer scale is, if a path leads round it."""
        sizes = self._first_rows[self._output_gradients(), ABS_SUM]
        are_in_a_row = len(sizes) and 0 < sizes[0] < IN_A_ROW * sizes.max()
        return [w for w, is_scale in self._dormant.items() if not (is_scale and are_in_a_row)]

    def _output_gradients(self) -> list[int]:
        """Their tensor ids, in running order, as far as the first step had them."""
        called = [layer for layer in self._layout.layers.values() if layer.node.left is not None]
        called.sort(key=lambda layer: layer.node.left or 0)
        return [one for one in _ids(called, "output_grad") if 0 <= one < len(self._first_rows) - 1]

    def _probe_schedule(self) -> None:
        subject = self._subject
        if subject.wants("not-updated") and subject.header.run.scheduled:
            with subject.measuring("not-updated"):
                parameters = {id(weight.tensor) for weight in self._layout.trainable()}
                subject.note(ZeroRate, schedules.look_ahead(parameters))

    def _probe_trained_units(self, calls: list[ModelCall]) -> None:
        subject, first = self._subject, self._first_rows[:-1]
        last = self._last_rows[: len(first)]
        roles = np.array([tensor.role for tensor in subject.header.tensors[: len(first)]])

        def seem_dead(rows: Rows) -> Any:
            is_negative = (roles == "output") & (rows[:, SUM] < -MOSTLY * rows[:, ABS_SUM])
            return is_negative | ((roles == "grad") & (rows[:, ZEROS] > MOSTLY * rows[:, COUNT]))

        has_died = seem_dead(last) & ~seem_dead(first) & (last[:, COUNT] > 64)
        if subject.wants("dead-units") and has_died.any():
            with subject.measuring("dead-units"), subject.trial("train") as trial:
                watcher = Watcher(subject, trial.stack, None)
                with watcher.watching(), blaming(subject.layout):
                    for call in calls[:MOST_CALLS]:
                        trial.forward(call)
                subject.note(TrainedUnits, watcher.units.results(TrainedUnits))

    def _probe_gradients(self) -> None:
        subject, replay = self._subject, self._replay
        if replay is None:
            return
        if subject.wants("no-gradient"):
            with subject.measuring("no-gradient"):
                gradients.GradientSearch(subject, replay, self._still_idle()).run()
        if subject.wants("vanishing-gradient") and self._has_faint_gradient() and self._waking():
            with subject.measuring("vanishing-gradient"):
                gradients.measure_gradients(subject, replay, self._waking())

    def _still_idle(self) -> dict[Weight, gradients.Facts]:
        waiting = [w for w in self._layout.trainable() if w not in self._learning]
        return {weight: self._idle.setdefault(weight, {}) for weight in waiting}

    def _note_idle(self) -> None:
        facts = [MissingGradient(parameter=w.name, **f) for w, f in self._still_idle().items()]
        self._subject.note(MissingGradient, facts)

    def _has_faint_gradient(self) -> bool:
        squares = self._gradient_squares[self._output_gradients()]
        squares = squares[squares > 0]
        if not len(squares):
            return False
        shares = np.sqrt(squares / squares.max())
        return bool(shares[0] < DOUBTFUL_AT_FRONT or shares.min() < DOUBTFUL_ANYWHERE)


def _ids(owners: list[Any], role: str) -> list[int]:
    return [owner.tensor_ids.get((role, 0), -1) for owner in owners]


def note_model(subject: Subject, watcher: Watcher, calls: list[ModelCall]) -> None:
    with subject.measuring(*UNIT_KINDS):
        subject.note(Units, watcher.units.results(Units))
    with subject.measuring("unregistered"):
        if subject.layout.is_sharded:
            raise CannotProbe("a sharded model swaps its parameters as it runs")
        subject.note(UnregisteredTensor, watcher.unregistered.results())
    subject.note(Choice, watcher.choices.results())
    axis = subject.input_spec.batch_dim or 0
    inputs = [tensor for call in calls[:1] for tensor in dense_inputs(call) if tensor.ndim > axis]
    if inputs and inputs[0].numel():
        subject.note(FirstBatch, [_first_batch(inputs[0].movedim(axis, 0), watcher)])


def note_losses(
    subject: Subject,
    watcher: Watcher,
    replay: Replay,
    first_weights: Callable[[], AbstractContextManager[None]],
) -> None:
    """A loss that looks high is measured again with dropout off."""
    losses = dict(watcher.losses.results)
    is_high = any((one.over_chance or 0) > DOUBTFUL_LOSS for one in losses.values())
    if is_high and subject.wants("initial-loss"):
        # Some models have no loss outside training.
        with suppress(CannotProbe), first_weights(), subject.trial("no_dropout") as trial:
            again = Watcher(subject, trial.stack, None)
            again.losses.wanted = set(losses)
            with again.watching(), blaming(subject.layout):
                replay()
            for index, calm in again.losses.results.items():
                first = losses.get(index)
                if first and first.function == calm.function and first.value and calm.value:
                    losses[index] = replace(first, value=min(first.value, calm.value))
    subject.note(LossCall, losses.values())


def _first_batch(rows: torch.Tensor, watcher: Watcher) -> FirstBatch:
    return FirstBatch(
        samples_equal=len(rows) > 1 and bool((rows == rows[:1]).all()),
        constant=bool((rows == rows.flatten()[0]).all()),
        one_position=watcher.units.saw_one_position and rows.shape[1:2] == (1,),
    )
