"""Infers the inputs of an ordinary model from its first layer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import nn

from pytest_modelhealth.backends.torch.inference.calling import (
    EDGES,
    Forward,
    fit_fields,
    unwrapped,
)
from pytest_modelhealth.backends.torch.inference.guess import Guess
from pytest_modelhealth.backends.torch.inference.hf_inputs import hf_inputs
from pytest_modelhealth.backends.torch.inference.layouts import (
    BATCH,
    Layout,
    evident_layout,
    layouts_for,
)
from pytest_modelhealth.backends.torch.inference.placing import Placer
from pytest_modelhealth.backends.torch.inference.trial import Attempt, Trial
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.spec import synthetic
from pytest_modelhealth.spec.options import Options
from pytest_modelhealth.spec.recipes import Fields

_MOST_RESIZED = 3


def infer_inputs(model: nn.Module, placer: Placer, options: Options) -> Guess:
    padded = options.padding_mask is not None
    core, forward = unwrapped(model), Forward(model)
    if (guess := hf_inputs(model, placer, padded)) is not None:
        if missing := [name for name in forward.required if name not in guess.inputs]:
            raise _cannot_infer(core, f"it also needs {', '.join(missing)}")
        return guess
    if any(map(EDGES.search, forward.required[1:])) or _passes_messages(core):
        return _graph_guess(core)
    if options.batch_dim != 1 and (layout := evident_layout(core)) is not None:
        return Guess(layout.inputs(layout.sizes[0], False))
    trial = Trial(model)

    def attempt(guess: Guess) -> Attempt:
        inputs = placer.place(guess.inputs, "inputs")
        if isinstance(inputs, Fields):
            inputs = fit_fields(inputs, model, options).inputs
        return trial(inputs, BATCH)

    return _Search(core, attempt, sequence_first=options.batch_dim == 1).run(
        layouts_for(core, forward, padded)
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

    def run(self, layouts: list[Layout]) -> Guess:
        if not layouts:
            required = ", ".join(Forward(self._model).required)
            raise _cannot_infer(
                self._model,
                f"no Linear, Conv, Embedding, RNN or attention layer explains forward({required})",
            )
        for layout, size in self._candidates(layouts):
            guess = Guess(layout.inputs(size, self._sequence_first))
            self._tried.append((guess, result := self._attempt(guess)))
            if _fits(result):
                return self._oriented(layout, size, guess, result)
        return self._last_resort()

    def _candidates(self, layouts: list[Layout]) -> Iterator[tuple[Layout, int]]:
        """The usual size of every layout, then the other sizes of the likeliest."""
        yield from ((layout, layout.sizes[0]) for layout in layouts)
        resizable = [layout for layout in layouts if layout.sizes[1:]]
        for layout in resizable[:_MOST_RESIZED]:
            yield from ((layout, size) for size in self._other_sizes(layout))

    def _other_sizes(self, layout: Layout) -> Iterator[int]:
        """The common sizes, then a bisection on the features that reach a Linear layer."""
        yield from layout.sizes[1:]
        low, high = 1, layout.largest
        while low <= high:
            # Growing by doubling keeps the trials small.
            size = min((low + high) // 2, 2 * low + 16)
            yield size
            got, wanted = self._tried[-1][1].features or (0, 1)
            low, high = (size + 1, high) if got < wanted else (low, size - 1)

    def _oriented(self, layout: Layout, size: int, guess: Guess, result: Attempt) -> Guess:
        """Put the batch on axis 1 if that is where the model's sequence layers look for it."""
        if self._sequence_first:
            return replace(guess, batch_dim=1)
        if result.sequence_batch != size or size == BATCH:
            return guess
        # A model that keeps only axis 0 means it as the batch, whatever its layers were told.
        if result.output_shapes and size not in result.output_shapes[0][:2]:
            return guess
        turned = Guess(layout.inputs(size, True), batch_dim=1)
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
        error = str(result.error).strip().partition("\n")[0]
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
