"""The forms of input that each kind of layer takes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from pytest_modelhealth.backends.torch.inference.calling import LABELS, MASK, Forward
from pytest_modelhealth.spec import synthetic
from pytest_modelhealth.spec.recipes import Recipe

BATCH, LENGTH = 8, 16
_LAZY_FEATURES, _LAZY_CHANNELS = 16, 3
_MOST_LAYOUTS = 6
_LENGTHS = (LENGTH, 12, 4, 32, 64, 128)
_SIDES = {1: (64, 128, 1024), 2: (32, 28, 64, 16, 8, 224), 3: (16, 32, 8)}
_LARGEST = {1: 65536, 2: 512, 3: 64}
_SEQUENCE_ARGUMENT = re.compile(r"query|key|value|^[qkv]$|src|source|tgt|trg|dec|memory|context")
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


class Layout(NamedTuple):
    """A form of input with one free size: a length, or the side of an image."""

    inputs: Callable[[int, bool], Any]  # from the size, and whether the sequence axis comes first
    sizes: tuple[int, ...]  # the likeliest first
    largest: int = 1024


def evident_layout(model: nn.Module) -> Layout | None:
    """The layout of a plain chain of row-wise layers, which needs no trial."""
    layers = [module for module in model.modules() if type(module) is not nn.Sequential]
    if not layers or not all(type(layer) in _ROW_WISE for layer in layers[1:]):
        return None
    if type(layers[0]) in (nn.Linear, nn.Embedding):
        return next(_layouts_of(layers[0], model))
    return None


def layouts_for(model: nn.Module, forward: Forward, padded: bool) -> list[Layout]:
    """The layouts of the model's first layers. The one defined first need not be called first."""
    found: dict[str, Layout] = {}
    others = forward.required[1:]
    if padded and not any(map(MASK.search, others)):
        others += list(filter(MASK.search, forward.names[1:]))[:1]
    layers = list(model.modules())
    layers.sort(key=lambda layer: not isinstance(layer, nn.Embedding | nn.EmbeddingBag))
    kinds: list[type] = []
    for layer in layers:
        for layout in _layouts_of(layer, model):
            fitted = _with_other_arguments(layout, others, model) if others else layout
            # Each kind of layer gets a turn before any kind gets a third.
            if fitted is not None and kinds.count(type(layer)) < _MOST_LAYOUTS // 2 + 1:
                key = repr(fitted.inputs(LENGTH, False))
                kinds += [] if key in found else [type(layer)]
                found.setdefault(key, fitted)
    return list(found.values())[:_MOST_LAYOUTS]


def _layouts_of(layer: nn.Module, model: nn.Module) -> Iterator[Layout]:
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        vocab = layer.num_embeddings
        yield Layout(lambda n, turn: synthetic.tokens(*_axes(n, turn), vocab=vocab), _LENGTHS)
        yield Layout(lambda n, turn: synthetic.labels(BATCH, classes=vocab), (0,))
    elif isinstance(layer, nn.modules.conv._ConvNd):
        yield _image_layout(layer, model)
        if len(layer.kernel_size) == 1:
            yield _sequence_layout(layer.in_channels or _LAZY_CHANNELS)
    elif isinstance(layer, nn.Linear | nn.RNNCellBase):
        features = layer.in_features if isinstance(layer, nn.Linear) else layer.input_size
        yield Layout(lambda n, turn: synthetic.normal(BATCH, features or _LAZY_FEATURES), (0,))
        yield _sequence_layout(features or _LAZY_FEATURES)
    elif isinstance(layer, nn.RNNBase):
        yield _sequence_layout(layer.input_size)
    elif isinstance(layer, nn.MultiheadAttention):
        yield _sequence_layout(layer.embed_dim)


def _axes(length: int, sequence_first: bool) -> tuple[int, int]:
    return (length, BATCH) if sequence_first else (BATCH, length)


def _sequence_layout(features: int) -> Layout:
    return Layout(lambda n, turn: synthetic.normal(*_axes(n, turn), features), _LENGTHS)


def _image_layout(layer: nn.modules.conv._ConvNd, model: nn.Module) -> Layout:
    axes, channels = len(layer.kernel_size), layer.in_channels or _LAZY_CHANNELS
    sides = _SIDES[axes]
    if layer.transposed:  # a generator, which starts from a small code
        sides = (4, 1, *sides)
    elif axes == 2 and sum(map(_strides, model.modules())) > 3:
        sides = (64, *sides)  # or the last maps would be single pixels

    def inputs(side: int, sequence_first: bool) -> Recipe:
        return synthetic.images(BATCH, channels, side if axes == 2 else (side,) * axes)

    return Layout(inputs, tuple(dict.fromkeys(sides)), _LARGEST[axes])


def _strides(layer: nn.Module) -> bool:
    stride = getattr(layer, "stride", None)
    return stride in (2, 4, (2, 2), (4, 4))


def _with_other_arguments(layout: Layout, others: list[str], model: nn.Module) -> Layout | None:
    """The layout with a value for each further required argument, if its name tells which."""
    sample = layout.inputs(LENGTH, False)
    has_mask, has_labels = (any(map(kind.search, others)) for kind in (MASK, LABELS))
    attends = any(isinstance(one, nn.MultiheadAttention) for one in model.modules())
    is_sequence = sample.name == "tokens" or (sample.name == "normal" and len(sample.sizes) == 3)
    if (
        sample.name == "tokens"
        and len(others) == has_mask + has_labels
        and (has_mask or not attends)
    ):
        vocab = dict(sample.settings)["vocab"]
        mode: Any = "next" if has_labels else None
        return layout._replace(
            inputs=lambda n, turn: synthetic.tokens(BATCH, n, vocab, padding=has_mask, labels=mode)
        )
    if is_sequence and all(_SEQUENCE_ARGUMENT.search(name) or name == "target" for name in others):
        return layout._replace(inputs=lambda n, turn: (layout.inputs(n, turn),) * (1 + len(others)))
    return None
