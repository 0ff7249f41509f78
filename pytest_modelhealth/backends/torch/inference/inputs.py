"""Infers the inputs of an ordinary model from its first layer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import nn

from pytest_modelhealth.backends.torch.inference.calling import (
    EDGES,
    Forward,
    called_module,
    fit_fields,
)
from pytest_modelhealth.backends.torch.inference.forms import (
    BATCH,
    Form,
    evident_form,
    forms_for,
)
from pytest_modelhealth.backends.torch.inference.guess import Guess
from pytest_modelhealth.backends.torch.inference.hf_inputs import hf_inputs
from pytest_modelhealth.backends.torch.inference.placing import Placer
from pytest_modelhealth.backends.torch.inference.tryouts import Attempt, Tryout
from pytest_modelhealth.errors import ModelHealthError, first_line
from pytest_modelhealth.spec import synthetic
from pytest_modelhealth.spec.fields import Fields
from pytest_modelhealth.spec.options import Options

_MOST_RESIZED = 3


def infer_inputs(model: nn.Module, placer: Placer, options: Options) -> Guess:
    padded = isinstance(options.padding_mask, str) or type(options.padding_mask) is int
    core, forward = called_module(model), Forward(model)
    if (guess := hf_inputs(model, placer, padded)) is not None:
        if missing := [name for name in forward.required if name not in guess.inputs]:
            raise _cannot_infer(core, f"it also needs {', '.join(missing)}")
        return guess
    if any(map(EDGES.search, forward.required[1:])) or _passes_messages(core):
        return _graph_guess(core)
    if options.batch_dim != 1 and (form := evident_form(core)) is not None:
        return Guess(form.inputs(form.sizes[0], False))
    tryout = Tryout(model)

    def attempt(guess: Guess) -> Attempt:
        inputs = placer.place(guess.inputs, "inputs")
        if isinstance(inputs, Fields):
            inputs = fit_fields(inputs, model, options).inputs
        return tryout(inputs, BATCH)

    return _Search(core, attempt, sequence_first=options.batch_dim == 1).run(
        forms_for(core, forward, padded)
    )


def _passes_messages(model: nn.Module) -> bool:
    return any(hasattr(module, "propagate") for module in model.modules())


def _graph_guess(model: nn.Module) -> Guess:
    for module in model.modules():
        features = getattr(module, "in_channels", getattr(module, "in_features", None))
        if isinstance(features, int):
            return Guess(synthetic.graphs(4, 12, features if features > 0 else 8), batch_dim=None)
    raise _cannot_infer(model, "no layer says how many features a node has")


def _cannot_infer(model: nn.Module, reason: str) -> ModelHealthError:
    return ModelHealthError(
        f"The inputs of {type(model).__name__} cannot be inferred: {reason}. Pass inputs=, "
        "for example inputs=synthetic.normal(4, 16) or synthetic.tokens(4, 16, vocab=100)."
    )


class _Search:
    def __init__(
        self, model: nn.Module, attempt: Callable[[Guess], Attempt], sequence_first: bool
    ) -> None:
        self._model, self._attempt, self._sequence_first = model, attempt, sequence_first
        self._tried: list[tuple[Guess, Attempt]] = []

    def run(self, forms: list[Form]) -> Guess:
        if not forms:
            required = ", ".join(Forward(self._model).required)
            raise _cannot_infer(
                self._model,
                f"no Linear, Conv, Embedding, RNN or attention layer explains forward({required})",
            )
        for form, size in self._candidates(forms):
            guess = Guess(form.inputs(size, self._sequence_first))
            self._tried.append((guess, result := self._attempt(guess)))
            if _fits(result):
                return self._oriented(form, size, guess, result)
        return self._last_resort()

    def _candidates(self, forms: list[Form]) -> Iterator[tuple[Form, int]]:
        """The usual size of every form, then the other sizes of the likeliest."""
        yield from ((form, form.sizes[0]) for form in forms)
        resizable = [form for form in forms if form.sizes[1:]]
        for form in resizable[:_MOST_RESIZED]:
            yield from ((form, size) for size in self._other_sizes(form))

    def _other_sizes(self, form: Form) -> Iterator[int]:
        """The common sizes, then a bisection on the features that reach a Linear layer."""
        yield from form.sizes[1:]
        low, high = 1, form.largest
        while low <= high:
            # Growing by doubling keeps the tryouts small.
            size = min((low + high) // 2, 2 * low + 16)
            yield size
            got, wanted = self._tried[-1][1].features or (0, 1)
            low, high = (size + 1, high) if got < wanted else (low, size - 1)

    def _oriented(self, form: Form, size: int, guess: Guess, result: Attempt) -> Guess:
        """Put the batch on axis 1 if that is where the model's sequence layers look for it."""
        if self._sequence_first:
            return replace(guess, batch_dim=1)
        if result.sequence_batch != size or size == BATCH:
            return guess
        # A model that keeps only axis 0 means it as the batch, whatever its layers were told.
        if result.output_shapes and size not in result.output_shapes[0][:2]:
            return guess
        turned = Guess(form.inputs(size, True), batch_dim=1)
        return turned if self._attempt(turned).error is None else replace(guess, batch_dim=1)

    def _last_resort(self) -> Guess:
        for guess, result in self._tried:
            if result.error is None:
                return guess
        # If the first layer took the inputs, and their size changes nothing, the fault is the
        # model's. The run will raise it, with its traceback.
        started = [(guess, result) for guess, result in self._tried if result.ran_a_layer]
        if len({result.features for _, result in started}) == 1:
            return started[0][0]
        guess, result = (started or self._tried)[0]
        error = first_line(result.error)
        raise _cannot_infer(
            self._model,
            f"none of {len(self._tried)} shapes fits "
            f"({guess.description} gave {type(result.error).__name__}: {error})",
        ) from result.error


def _fits(result: Attempt) -> bool:
    if result.error is not None or result.unbatched or result.sequence_batch == 1:
        return False
    shapes = [shape for shape in result.output_shapes if shape != torch.Size()]
    was_regrouped = result.features is not None and result.features[0] != result.features[1]
    return not shapes or not was_regrouped or any(BATCH in shape for shape in shapes)
