"""Draws each kind of recipe with numpy, from a generator of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from pytest_modelhealth.spec.fields import IGNORED, Fields
from pytest_modelhealth.spec.texts import sentences, tokenized

LARGE = 100.0  # past where exp() overflows in float32, yet within float16

_Array = NDArray[Any]


def sample(
    name: str,
    sizes: Sequence[int],
    settings: Mapping[str, Any],
    edges: Sequence[str],
    entropy: Sequence[int],
) -> Any:
    """An array, a list of strings, or `Fields` of arrays."""
    rng = np.random.default_rng(entropy)
    return _SAMPLERS[name](rng, edges, *sizes, **settings)


def _floats(values: _Array, edges: Sequence[str]) -> _Array:
    if "zeros" in edges:
        values = np.zeros_like(values)
    if "large" in edges:
        values = values * LARGE
    return _rows(np.asarray(values, np.float32), edges)


def _indices(values: _Array, count: int, edges: Sequence[str]) -> _Array:
    values = np.array(values, np.int64)
    if "zeros" in edges:
        values[...] = 0
    if "last-id" in edges:
        values.flat[0] = count - 1
    return _rows(values, edges)


def _rows(values: _Array, edges: Sequence[str]) -> _Array:
    return np.repeat(values[:1], len(values), axis=0) if "repeated-rows" in edges else values


def _normal(rng: Generator, edges: Sequence[str], *shape: int, mean: float, std: float) -> _Array:
    return _floats(rng.normal(mean, std, shape), edges)


def _uniform(rng: Generator, edges: Sequence[str], *shape: int, low: float, high: float) -> _Array:
    return _floats(rng.uniform(low, high, shape), edges)


def _labels(rng: Generator, edges: Sequence[str], *shape: int, classes: int) -> _Array:
    # A batch of one class alone would teach any model a constant output.
    count = math.prod(shape)
    chosen = rng.choice(classes, min(count, classes), replace=False)
    return _indices(rng.permutation(np.resize(chosen, count)).reshape(shape), classes, edges)


def _images(
    rng: Generator, edges: Sequence[str], *sizes: int, size: tuple[int, ...] | None = None
) -> _Array:
    """Noise over coarse patches, so that images still differ after pooling, as photographs do."""
    batch, channels, *sides = (*sizes, *(sizes[-1:] if size is None else size))
    patches = rng.standard_normal((batch, channels, *[2] * len(sides)))
    for axis, side in enumerate(sides, start=2):
        patches = patches.take(np.arange(side) * 2 // side, axis=axis)
    return _floats(0.6 * patches + 0.8 * rng.standard_normal(patches.shape), edges)


def _series(
    rng: Generator, edges: Sequence[str], *sizes: int, horizon: int | None
) -> _Array | Fields:
    batch, length, features = sizes
    time = np.arange(length + (horizon or 0))[:, None]
    period, phase = rng.uniform(4, 32, (2, batch, 1, features))
    waves = 1.3 * np.sin(2 * np.pi * time / period + phase)
    values = _floats(waves + 0.4 * rng.standard_normal(waves.shape), edges)
    if horizon is None:
        return values
    fields = Fields(past_values=values[:, :length].copy(), future_values=values[:, length:].copy())
    fields.targets = fields["future_values"]
    return fields


def _graphs(rng: Generator, extremes: Sequence[str], /, *sizes: int, edges: int | None) -> Fields:
    batch, nodes, features = sizes
    count = 0 if "no-edges" in extremes else 2 * nodes if edges is None else edges
    x = _floats(rng.standard_normal((batch * nodes, features)), extremes)
    pairs = np.concatenate([_pairs(rng, nodes, count) + nodes * graph for graph in range(batch)])
    both_ways = np.unique(np.concatenate([pairs, pairs[:, ::-1]]), axis=0)
    return Fields(x=x, edge_index=both_ways.T.copy(), batch=np.arange(batch).repeat(nodes))


def _pairs(rng: Generator, nodes: int, count: int) -> _Array:
    """Distinct edges, of which the first form a path, so that no node is left alone."""
    count = min(count, nodes * (nodes - 1) // 2)
    pairs = {(node, node + 1) for node in range(min(count, nodes - 1))}
    while len(pairs) < count:
        low, high = sorted(rng.choice(nodes, 2, replace=False))
        pairs.add((low, high))
    return rng.permutation(nodes)[np.array(sorted(pairs), np.int64).reshape(-1, 2)]


def _tokens(
    rng: Generator,
    edges: Sequence[str],
    *sizes: int,
    vocab: int,
    padding: bool,
    pad_id: int,
    labels: str | None,
) -> _Array | Fields:
    batch, length = sizes
    # One column more than asked for, so that the last position has a next token too.
    ids = rng.integers(vocab - padding, size=(batch, length + 1))
    ids = _indices(ids + (padding & (ids >= pad_id)), vocab, edges)
    fields, following = Fields(input_ids=ids[:, :-1].copy()), ids[:, -1]
    if padding:
        lengths = rng.integers((length + 3) // 4, max(length, 2), batch)
        lengths[0] = length if batch > 1 else max(lengths[0], 2)
        mask = np.arange(length) < lengths[:, None]
        fields["attention_mask"] = _rows(mask.astype(np.int64), edges)
        _pad(fields, pad_id, edges)
    return _labelled(fields, labels, following) if padding or labels else fields["input_ids"]


def _docs(
    rng: Generator,
    edges: Sequence[str],
    batch: int,
    *,
    tokenizer: Any,
    max_length: int | None,
    labels: str | None,
) -> list[str] | Fields:
    texts = sentences(rng, 1) * batch if "repeated-rows" in edges else sentences(rng, batch)
    if tokenizer is None:
        return texts
    fields, pad_id = tokenized(texts, tokenizer, max_length)
    if "padded-row" in edges:
        _pad(fields, pad_id, edges)
    return _labelled(fields, labels, np.full(batch, IGNORED))


def _pad(fields: Fields, pad_id: int, edges: Sequence[str]) -> None:
    if "padded-row" in edges:
        fields["attention_mask"][-1] = 0
    fields["input_ids"][fields["attention_mask"] == 0] = pad_id


def _labelled(fields: Fields, mode: str | None, following: _Array) -> Fields:
    """`following` is the token that comes after each row."""
    if mode is None:
        return fields
    ids = fields["input_ids"]
    real = fields.get("attention_mask", np.ones_like(ids)) != 0
    fields["labels"] = fields.targets = np.where(real, ids, IGNORED)
    if mode == "next":
        shifted = np.column_stack([fields["labels"][:, 1:], following])
        fields.targets = np.where(real, shifted, IGNORED)
    return fields


_SAMPLERS: dict[str, Callable[..., Any]] = {
    "docs": _docs,
    "graphs": _graphs,
    "images": _images,
    "labels": _labels,
    "normal": _normal,
    "series": _series,
    "tokens": _tokens,
    "uniform": _uniform,
}
