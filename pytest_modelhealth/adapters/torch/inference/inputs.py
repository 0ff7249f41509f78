"""Infers the inputs of an ordinary model from the forms that its layers take."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, filterfalse
from typing import Any, NamedTuple

import torch
from torch import nn

from pytest_modelhealth.adapters.torch.inference.calling import (
    EDGES,
    LABELS,
    MASK,
    Forward,
    called_module,
    fit_fields,
)
from pytest_modelhealth.adapters.torch.inference.huggingface import hf_inputs
from pytest_modelhealth.adapters.torch.inference.placing import Guess, Placer
from pytest_modelhealth.adapters.torch.inference.tryouts import Attempt, Tryout
from pytest_modelhealth.errors import ModelHealthError, first_line
from pytest_modelhealth.spec import synthetic
from pytest_modelhealth.spec.fields import Fields
from pytest_modelhealth.spec.options import Options
from pytest_modelhealth.spec.recipes import Recipe

BATCH, LENGTH = 8, 16
_LAZY_FEATURES, _LAZY_CHANNELS = 16, 3
_MOST_FORMS, _MOST_TABLES = 24, 12
_SIDES = {1: (64, 128, 1024), 2: (32, 28, 64, 16, 8, 48, 96, 128, 224), 3: (16, 32, 8)}
_LARGEST = {1: 65536, 2: 512, 3: 64}
_SEQUENCE_ARGUMENT = re.compile(
    r"query|key|value|^[qkv]$|src|source|target|tgt|trg|dec|memory|context"
)
_Convolution = (
    nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
)
_ROW_WISE = (
    nn.Linear,
    nn.ReLU,
    nn.LeakyReLU,
    nn.GELU,
    nn.SiLU,
    nn.Tanh,
    nn.Sigmoid,
    nn.Dropout,
    nn.LayerNorm,
    nn.Identity,
)
_MOST_RESIZED = 3


class Form(NamedTuple):
    """A form of input with one free size: a length, or the side of an image."""

    inputs: Callable[[int, bool], Any]  # from the size, and whether the sequence axis comes first
    sizes: tuple[int, ...]  # the likeliest first
    largest: int = 1024


def evident_form(model: nn.Module) -> Form | None:
    """The form of a plain chain of row-wise layers, which needs no tryout."""
    layers = [module for module in model.modules() if type(module) is not nn.Sequential]
    if not layers or not all(type(layer) in _ROW_WISE for layer in layers[1:]):
        return None
    if type(layers[0]) in (nn.Linear, nn.Embedding):
        return next(_forms_of(layers[0], model))
    return None


def forms_for(model: nn.Module, forward: Forward, padded: bool) -> list[Form]:
    """The forms of the model's layers, as the one defined first need not be called first."""
    others = forward.required[1:]
    if padded and not any(map(MASK.search, others)):
        others += list(filter(MASK.search, forward.names[1:]))[:1]
    # Ids too small for a table would pass unnoticed, so the largest table is tried first.
    layers = sorted(model.modules(), key=lambda layer: -getattr(layer, "num_embeddings", 0))
    found: dict[str, Form] = {}
    for layer in layers:
        for form in _forms_of(layer, model):
            if fitted := _with_other_arguments(form, others, model) if others else form:
                found.setdefault(repr(fitted.inputs(LENGTH, False)), fitted)
        if len(found) >= _MOST_FORMS:
            break
    return list(found.values())


def _forms_of(layer: nn.Module, model: nn.Module) -> Iterator[Form]:
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        yield _token_form(layer.num_embeddings, model)
    elif isinstance(layer, _Convolution):
        yield _image_form(layer, model)
        if len(layer.kernel_size) == 1:
            yield _sequence_form(layer.in_channels or _LAZY_CHANNELS, model)
    elif isinstance(layer, nn.Linear | nn.RNNCellBase):
        features = layer.in_features if isinstance(layer, nn.Linear) else layer.input_size
        yield Form(lambda n, turn: synthetic.normal(BATCH, features or _LAZY_FEATURES), (0,))
        yield _sequence_form(features or _LAZY_FEATURES, model)
    elif isinstance(layer, nn.RNNBase):
        yield _sequence_form(layer.input_size, model)
    elif isinstance(layer, nn.MultiheadAttention):
        yield _sequence_form(layer.embed_dim, model)


def _axes(length: int, sequence_first: bool) -> tuple[int, int]:
    return (length, BATCH) if sequence_first else (BATCH, length)


def _table_sizes(model: nn.Module) -> list[int]:
    """The model's small dimensions, among which is the length of any table of positions."""
    tensors = filterfalse(nn.parameter.is_lazy, chain(model.parameters(), model.buffers()))
    sizes = dict.fromkeys(size for tensor in tensors for size in tensor.shape if 1 < size <= 512)
    return list(sizes)[:_MOST_TABLES]


def _lengths(model: nn.Module) -> tuple[int, ...]:
    return tuple(dict.fromkeys((LENGTH, 12, *_table_sizes(model), 4)))


def _token_form(vocab: int, model: nn.Module) -> Form:
    def inputs(length: int, sequence_first: bool) -> Recipe:
        if not length:  # one id a row
            return synthetic.labels(BATCH, classes=vocab)
        return synthetic.tokens(*_axes(length, sequence_first), vocab=vocab)

    return Form(inputs, (*_lengths(model), 0))


def _sequence_form(features: int, model: nn.Module) -> Form:
    return Form(lambda n, turn: synthetic.normal(*_axes(n, turn), features), _lengths(model))


def _image_form(layer: _Convolution, model: nn.Module) -> Form:
    axes, channels = len(layer.kernel_size), layer.in_channels or _LAZY_CHANNELS
    sides = _SIDES[axes]
    if layer.transposed:  # a generator, which starts from a small code
        sides = (4, 1, *sides)
    elif axes == 2 and sum(map(_strides, model.modules())) > 3:
        sides = (64, *sides)  # or the last maps would be single pixels
    if layer.stride[0] > 1:  # it may cut patches, each with a place in a table of positions
        tables = _table_sizes(model)
        patches = (*(round(size ** (1 / axes)) for size in tables), *tables)
        sides += tuple(count * layer.stride[0] for count in patches)

    def inputs(side: int, sequence_first: bool) -> Recipe:
        return synthetic.images(BATCH, channels, side if axes == 2 else (side,) * axes)

    # A single patch would fit any table of positions, by broadcasting.
    least = 1 if layer.transposed else min(2 * layer.stride[0], max(sides))
    most = max(_LARGEST[axes], least)
    return Form(inputs, tuple(side for side in dict.fromkeys(sides) if least <= side <= most), most)


def _strides(layer: nn.Module) -> bool:
    stride = getattr(layer, "stride", None)
    return stride in (2, 4, (2, 2), (4, 4))


def _with_other_arguments(form: Form, others: list[str], model: nn.Module) -> Form | None:
    """The form with a value for each further required argument, if its name tells which."""
    sample = form.inputs(LENGTH, False)
    padding, labelled = (any(map(kind.search, others)) for kind in (MASK, LABELS))
    translates = any(isinstance(one, nn.TransformerDecoderLayer) for one in model.modules())
    lengths = tuple(filter(None, form.sizes))
    if (
        sample.name == "tokens"
        and len(others) == padding + labelled
        and (padding or not translates)
    ):
        vocab = dict(sample.settings)["vocab"]
        tokens = partial(synthetic.tokens, BATCH, vocab=vocab, padding=padding, labels=labelled)
        return Form(lambda n, turn: tokens(n), lengths)
    if sample.name != "images" and lengths and all(map(_SEQUENCE_ARGUMENT.search, others)):
        return Form(lambda n, turn: (form.inputs(n, turn),) * (1 + len(others)), lengths)
    return None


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
