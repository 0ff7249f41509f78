"""A Thinc model, as the probes of every framework need it. Its events are its layers' outputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from thinc.api import Padded, Ragged

from pytest_modelhealth.adapters.devices import RandomState, reseed
from pytest_modelhealth.adapters.listeners import Call
from pytest_modelhealth.adapters.thinc.layout import (
    Backprop,
    Layer,
    Weight,
    listening,
    stock_module,
)
from pytest_modelhealth.adapters.thinc.probes.gradients import Subject, switch_on, traced_backward
from pytest_modelhealth.adapters.thinc.values import copied, floats_in, is_array
from pytest_modelhealth.checks.probing import describe
from pytest_modelhealth.compare.adapter import (
    CannotProbe,
    Edit,
    Mode,
    ModelRaised,
    Patch,
    UnitWeights,
    Variant,
    Weights,
)
from pytest_modelhealth.compare.distances import Region
from pytest_modelhealth.compare.traces import Array, Event, Trace
from pytest_modelhealth.errors import ModelHealthError, did_you_mean
from pytest_modelhealth.spec.options import Options

_EPSILON = float(np.finfo(np.float32).eps)
_FIRST_ROW = Region(lambda array: iter([(0, array[:1])]))
_FIRST_POSITION = Region(lambda array: iter([(0, array[:1, :1] if array.ndim > 2 else array[:1])]))


class ThincAdapter(ExitStack):
    """Leaving its `with` block puts the model back."""

    name = ""
    uses_batch_statistics = sums_cancel = False

    def __init__(self, subject: Subject, options: Options) -> None:
        super().__init__()
        self._subject, self._options = subject, options
        self._layout, self._inputs = subject.layout, subject.objective.inputs
        self._is_nudged: bool | None = None  # None: no trial is open

    @property
    def batch_size(self) -> int:
        return len(self._inputs)

    def forward(
        self,
        batch: Any = None,
        *,
        mode: Mode = "eval",
        weights: Weights = "as_trained",
        seed: int = 0,
        trace: bool = False,
        patch: Patch | None = None,
    ) -> Trace:
        if patch:
            raise CannotProbe("a further fault would not show behind the one that is allowed")
        self._open_trial(is_nudged=weights == "nudged")
        reseed(self._subject.seed + seed)
        seeded, outputs = RandomState(), self._layer_outputs(batch, mode)
        draws = RandomState().host_differs(seeded)
        while outputs and not self._is_prediction(outputs[-1][0]):
            outputs.pop()
        events, counts = list[Event](), Counter[str]()
        for layer, value in outputs:
            node, counts[layer.name] = layer.node, counts[layer.name] + 1
            key, place = (node.name, "", counts[node.name]), node.definition or node.location
            # Arrays carry no history, so each output is taken to follow from the one before.
            event = Event(node.class_name, node.name, place, key, events[-1:], value.shape)
            event.value, event.epsilon = value, _EPSILON
            events.append(event)
        return Trace([value for _, value in outputs[-1:]], events, events[-1:], draws, draws)

    def variants(self, edit: Edit, reference: Trace) -> Iterator[Variant]:
        if edit == "padding":
            raise CannotProbe("a Thinc batch has lengths in place of a padding mask")
        if edit in ("future", "common_future"):
            if not self._options.causal:
                raise CannotProbe("on a Thinc model it needs the option causal=True")
            yield _variant(_future_replaced(self._inputs), _FIRST_POSITION)
            return
        samples = _samples(self._inputs)
        if edit != "other_samples":
            if self._subject.samples_equal:
                raise CannotProbe("the batch has no two samples that differ")
            yield Variant(_batch_like(self._inputs, [samples[-1], *samples[:-1]]))
            return
        if self._options.batch_dim != 0:
            raise CannotProbe("it needs batch_dim=0, where the samples of a Thinc batch lie")
        # Thinc joins sequences, so windows reach into neighbours. Only the far half is changed.
        kept = samples[: 1 if is_array(self._inputs) else (len(samples) + 1) // 2]
        layers = (layer.model for layer in self._layout.layers.values())
        windows = [
            one.attrs["window_size"] for one in layers if stock_module(one) == "expand_window"
        ]
        if sum(windows) >= (1 if is_array(self._inputs) else sum(map(len, kept))):
            raise CannotProbe("expand_window takes the rows for one sequence")
        others = samples[:1] * (len(samples) - len(kept))
        yield _variant(_batch_like(self._inputs, kept + others), _FIRST_ROW)

    def unit_weights(self) -> Iterator[UnitWeights]:
        for weight in self._layout.trainable():
            if len(weight.info.shape) > 1:
                yield UnitWeights(weight.name, 0, partial(_columns, weight))

    def pushed_gradients(self, names: Sequence[str]) -> Mapping[str, Array]:
        self._close_trial()
        normal = np.random.default_rng(self._subject.seed).normal
        with self._subject.trial():
            seen = traced_backward(
                self._subject, lambda dY: dY * 0 + normal(size=dY.shape).astype("f")
            )
            # A lookup table's rows are entries, not units.
            wanted = (
                w for w in self._layout.weights if w.name in names and w.owner in seen.read_floats
            )
            return {w.name: one for w in wanted if (one := w.param.gradient()) is not None}

    def _open_trial(self, *, is_nudged: bool) -> None:
        """Thinc's output layers start at zero, so every pass has them switched on."""
        if self._is_nudged is is_nudged:
            return
        self._close_trial()
        self.enter_context(self._subject.trial())
        self._is_nudged = is_nudged
        switch_on(self._subject.dormant)
        signs = partial(np.random.default_rng(0).choice, [-1, 1])
        for weight in self._layout.weights if is_nudged else ():
            weight.param.assign(weight.value() * (1 + _EPSILON * signs(weight.info.shape)))

    def _close_trial(self) -> None:
        self._is_nudged = None
        self.close()

    def _layer_outputs(self, batch: Any, mode: Mode) -> list[tuple[Layer, Array]]:
        """In the order in which they return."""
        outputs, running = [], [(self._layout.layers[id(self._layout.model)], 0)]

        def listener(call: Call) -> Call:
            def watched(model: Any, X: Any, is_train: bool) -> tuple[Any, Backprop]:
                layer, (outer, padding) = self._layout.layers.get(id(model)), running[-1]
                joins = stock_module(model) == "with_array" and isinstance(X, list)
                running.append((layer or outer, model.attrs["pad"] if joins else padding))
                Y, backprop = call(model, X, is_train)
                running.pop()
                if layer and (rows := _rows(Y, padding)) is not None:
                    outputs.append((layer, rows))
                return Y, backprop

            return watched

        objective = self._subject.objective
        try:
            with listening(listener):
                if mode == "train":
                    objective.learn()
                else:
                    objective.forward(self._inputs if batch is None else batch)
        except Exception as error:
            location = self._layout.locator.of_error(error)
            raise ModelRaised(describe(error), running[-1][0].name, location) from error
        return outputs

    def _is_prediction(self, layer: Layer) -> bool:
        wanted, nodes = self._options.output, self._layout.header.nodes
        if wanted is not None and wanted not in nodes:
            raise ModelHealthError(
                f"output={wanted!r} is not the path of a layer.{did_you_mean(wanted, nodes)}"
            )
        # A parser scores its moves outside the model, so what its states are built from stands in.
        is_default = not layer.name or layer.model is self._layout.model.maybe_get_ref("tok2vec")
        return is_default if wanted is None else layer.name == wanted


def _rows(value: Any, padding: int) -> Array | None:
    """A copy that starts with the first sample. `with_array` puts `padding` rows before that."""
    if isinstance(value, Padded):
        by_sample = value.data.swapaxes(0, 1)[np.argsort(list(value.indices))]
        value = by_sample.reshape(-1, *by_sample.shape[2:])
    return next((np.atleast_1d(array)[padding:].copy() for array in floats_in(value)), None)


def _columns(weight: Weight, columns: slice) -> Array:
    return weight.value().reshape(weight.info.shape[0], -1)[:, columns]


def _variant(batch: Any, region: Region) -> Variant:
    return Variant(batch, region, lambda index, output: [region])


def _samples(inputs: Any) -> list[Any]:
    if isinstance(inputs, Ragged):
        inputs = np.split(inputs.dataXd, np.cumsum(inputs.lengths)[:-1])
    if not (isinstance(inputs, list) or is_array(inputs)):
        raise CannotProbe(f"a batch of type {type(inputs).__name__} has no samples to change")
    if len(inputs) < 2:
        raise CannotProbe("the batch has one sample")
    return list(inputs)


def _batch_like(inputs: Any, samples: list[Any]) -> Any:
    if isinstance(inputs, Ragged):
        return Ragged(np.concatenate(samples), np.array([len(one) for one in samples], np.int32))
    return samples if isinstance(inputs, list) else np.stack(samples)


def _future_replaced(inputs: Any) -> Any:
    """In the first sample, the first position takes the place of the later ones."""
    is_batch = isinstance(inputs, list) or (is_array(inputs) and inputs.ndim > 2)
    if not is_batch or isinstance(inputs[0], str) or len(inputs[0]) < 2:
        raise CannotProbe("the batch is not made of sequences with several positions")
    changed, first = copied(inputs).copy(), inputs[0]
    if is_array(first):
        changed[0] = first[:1].repeat(len(first), axis=0)
    elif isinstance(first, list):
        changed[0] = first[:1] * len(first)
    else:
        changed[0] = type(first)(first.vocab, words=[first[0].text] * len(first))
    return changed
