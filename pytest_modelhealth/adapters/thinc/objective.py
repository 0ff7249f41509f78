"""What the steps and the probes need of a Thinc model, and the loss of a bare one."""

from __future__ import annotations

import math
from collections.abc import Collection
from numbers import Real
from typing import Any, Protocol

import numpy as np
from thinc.api import set_dropout_rate

from pytest_modelhealth.adapters.locations import starts_user_code
from pytest_modelhealth.adapters.thinc.inputs import drawn, given_inputs, guessed_inputs, initialise
from pytest_modelhealth.adapters.thinc.layout import is_initialised, kind_of
from pytest_modelhealth.adapters.thinc.values import (
    Array,
    arrays_in,
    copied,
    floats_in,
    shaped_like,
)
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.spec import synthetic
from pytest_modelhealth.spec.options import Options

starts_user_code(__file__)


class Objective(Protocol):
    model: Any  # the Thinc model, initialised
    title: str
    inputs: Any
    is_fresh: bool  # its weights were drawn for this run, so they are not trained ones
    frozen: Collection[Any]  # layers that are not trained
    loss_facts: dict[str, Any]  # of the latest pass, as the "losses" probe has them

    def learn(self) -> float:
        """One forward and backward pass. Returns the loss."""

    def forward(self, inputs: Any) -> None:
        """One pass in eval mode, for a listener to see."""

    def prediction(self) -> Any: ...

    def optimizer(self) -> Any | None:
        """The one that its config names."""


class Bare:
    frozen: Collection[Any] = ()

    def __init__(self, model: Any, options: Options, inferred: dict[str, str]) -> None:
        __tracebackhide__ = True
        self.model, self.title = model, kind_of(model)
        self.is_fresh = not is_initialised(model)
        self.loss_facts: dict[str, Any] = {}
        self._loss, self._seed, self._inferred = options.loss, options.seed, inferred
        self._targets = drawn(options.targets, options.seed, "targets")
        self._is_classifier: bool | None = None
        example = _example_output(self._targets)
        if options.inputs is None:
            self.inputs = guessed_inputs(model, example, options.seed, inferred)
        else:
            self.inputs = given_inputs(model, options.inputs, options.seed, inferred)
        initialise(model, self.inputs, example, inferred)
        if options.dropout is not None:
            set_dropout_rate(model, options.dropout)

    def learn(self) -> float:
        __tracebackhide__ = True
        Y, backprop = self.model.begin_update(copied(self.inputs))
        if not (outputs := floats_in(Y)):
            raise ModelHealthError(
                f"The model returns {type(Y).__name__}, which holds no floating-point array to "
                "train on. Give a spaCy model in its pipeline's config, with component=."
            )
        if self._is_classifier is None:
            self._choose_loss(outputs[0])
        if self._loss is not None:
            gradient, loss = self._users_loss(Y)
        else:
            measure = self._cross_entropy if self._is_classifier else self._squared_error
            rows, loss = measure(outputs[0].astype(np.float64))
            gradient = shaped_like(Y, rows)
        backprop(gradient)
        return loss

    def forward(self, inputs: Any) -> None:
        self.model.predict(copied(inputs))

    def prediction(self) -> Any:
        return self.model.predict(copied(self.inputs))

    def optimizer(self) -> None:
        """A bare model brings none."""

    def _choose_loss(self, output: Array) -> None:
        given = arrays_in(self._targets)
        self._is_classifier = _are_probabilities(output) or (
            bool(given) and given[0].dtype.kind in "iu" and given[0].shape != output.shape
        )
        if self._targets is None:
            recipe = (
                synthetic.labels(output.shape[:-1], classes=output.shape[-1])
                if self._is_classifier
                else synthetic.normal(output.shape)
            )
            self._targets = drawn(recipe, self._seed, "targets")
            self._inferred["targets"] = repr(recipe)
        if self._loss is None:
            self._inferred["loss"] = "cross-entropy" if self._is_classifier else "squared error"

    def _wanted(self, output: Array) -> Array:
        """The targets in the output's shape, with class indices made one-hot."""
        targets = next(iter(arrays_in(self._targets)), np.asarray(self._targets))
        if targets.shape == output.shape:
            return targets
        classes = output.shape[-1]
        are_indices = targets.dtype.kind in "iu" and targets.shape == output.shape[:-1]
        if are_indices and 0 <= targets.min() <= targets.max() < classes:
            return np.equal.outer(targets, np.arange(classes)).astype(np.float64)
        raise ModelHealthError(
            f"The targets, {targets.dtype} of shape {targets.shape}, do not fit the output, "
            f"{output.shape}. Pass that shape, class indices below {classes}, or your own loss=."
        )

    def _cross_entropy(self, output: Array) -> tuple[Array, float]:
        """Thinc's softmax layers expect the gradient of their logits: guesses less truths."""
        truths, rows = self._wanted(output), output.size // output.shape[-1]
        if not _are_probabilities(output):
            output = np.exp(output - output.max(-1, keepdims=True))
            output /= output.sum(-1, keepdims=True)
        loss = float(-(truths * np.log(np.maximum(output, 1e-38))).sum() / rows)
        classes = output.shape[-1]
        self.loss_facts = {"function": "cross-entropy", "value": loss, "rows": rows}
        self.loss_facts |= {"classes": classes, "chance": math.log(classes)}
        return (output - truths) / rows, loss

    def _squared_error(self, output: Array) -> tuple[Array, float]:
        truths = self._wanted(output)
        loss = float(np.square(output - truths).mean())
        self.loss_facts = {"function": "squared error", "value": loss, "rows": len(output)}
        self.loss_facts["target_square"] = float(np.square(truths).mean())
        return 2 * (output - truths) / output.size, loss

    def _users_loss(self, output: Any) -> tuple[Any, float]:
        __tracebackhide__ = True
        result = self._loss(output, self._targets)
        if isinstance(result, tuple) and len(result) == 2:
            for gradient, loss in (result, result[::-1]):
                if floats_in(gradient) and (isinstance(loss, Real) or np.ndim(loss) == 0):
                    return gradient, float(loss)
        raise ModelHealthError(
            "For a Thinc model, loss(output, targets) returns (gradient, loss), as "
            f"thinc.api.CategoricalCrossentropy() does. This one returned {result!r:.80}."
        )


def _are_probabilities(output: Array) -> bool:
    if output.ndim < 2 or output.min() < 0:
        return False
    return bool(np.allclose(output.sum(-1), 1, atol=1e-3))


def _example_output(targets: Any) -> Array | None:
    """What tells `initialize` the output's width."""
    if not (arrays := arrays_in(targets)):
        return None
    if arrays[0].dtype.kind == "f":
        return arrays[0]
    return np.zeros((len(arrays[0]), int(arrays[0].max()) + 1), np.float32)
