"""Recipes for synthetic batches. Making one imports neither torch nor numpy."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any, Literal

from pytest_modelhealth.errors import ArgumentError
from pytest_modelhealth.spec.recipes import Recipe

_Labels = Literal["next", "same"] | bool | None
_Shape = int | Sequence[int]


def tokens(
    batch: int = 4,
    length: int = 16,
    vocab: int = 100,
    *,
    padding: bool = False,
    pad_id: int = 0,
    labels: _Labels = None,
) -> Recipe:
    """Token ids below `vocab`, of shape [batch, length].

    With `padding`, rows have different lengths and come with a mask whose zeros mark padding.
    `labels="next"` trains each position to predict the next token, and `"same"` its own.
    """
    vocab = _count(tokens, "vocab", vocab, least=2 if padding else 1)
    if not isinstance(padding, bool):
        raise _refuse(tokens, "padding", padding, "True or False")
    if _count(tokens, "pad_id", pad_id, least=0) >= vocab:
        raise _refuse(tokens, "pad_id", pad_id, f"below vocab={vocab}")
    return _recipe(
        tokens,
        _counts(tokens, batch=batch, length=length),
        always="vocab",
        vocab=vocab,
        padding=padding,
        pad_id=int(pad_id),
        labels=_label_mode(tokens, labels),
    )


def docs(
    batch: int = 4,
    tokenizer: Any = None,
    *,
    max_length: int | None = None,
    labels: _Labels = None,
) -> Recipe:
    """English sentences: a list of strings, or padded ids and a mask if there is a `tokenizer`.

    The tokenizer is a Hugging Face name or folder, an object with `encode`, or a function of the
    sentences. It is left unchanged, and needs no pad token. `labels` is as for `tokens`.
    """
    if isinstance(tokenizer, os.PathLike):
        tokenizer = os.fspath(tokenizer)
    if tokenizer is None:
        if labels or max_length is not None:
            raise ArgumentError("synthetic.docs needs a tokenizer= to give labels or a max_length.")
    elif not (callable(tokenizer) or hasattr(tokenizer, "encode")):
        raise _refuse(
            docs, "tokenizer", tokenizer, "a Hugging Face name, a tokenizer or a function"
        )
    return _recipe(
        docs,
        _counts(docs, batch=batch),
        tokenizer=tokenizer,
        max_length=None if max_length is None else _count(docs, "max_length", max_length),
        labels=_label_mode(docs, labels),
    )


def images(batch: int = 4, channels: int = 3, size: _Shape = 32) -> Recipe:
    """Standardised images of shape [batch, channels, *size]. One number means a square."""
    sides = _shape(images, (size,), None, name="size")
    sizes = _counts(images, batch=batch, channels=channels)
    if isinstance(size, Integral):
        return _recipe(images, (*sizes, *sides))
    return _recipe(images, sizes, size=sides)


def series(
    batch: int = 4, length: int = 32, features: int = 1, *, horizon: int | None = None
) -> Recipe:
    """Noisy waves of shape [batch, length, features]. The next `horizon` steps are the targets."""
    return _recipe(
        series,
        _counts(series, batch=batch, length=length, features=features),
        horizon=None if horizon is None else _count(series, "horizon", horizon),
    )


def graphs(
    batch: int = 4, nodes: int = 12, features: int = 8, *, edges: int | None = None
) -> Recipe:
    """`batch` undirected graphs, joined into one: `x`, `edge_index` and each node's `batch`.

    Each has `nodes` nodes, and `edges` edges (twice the nodes by default) or as many as fit.
    """
    return _recipe(
        graphs,
        _counts(graphs, batch=batch, nodes=nodes, features=features),
        edges=None if edges is None else _count(graphs, "edges", edges, least=0),
    )


def normal(
    *sizes: _Shape, mean: float = 0.0, std: float = 1.0, shape: int | Sequence[int] | None = None
) -> Recipe:
    """Normally distributed floats. A config file gives the sizes as `shape`."""
    if _real(normal, "std", std) < 0:
        raise _refuse(normal, "std", std, "0 or more")
    return _recipe(normal, _shape(normal, sizes, shape), mean=_real(normal, "mean", mean), std=std)


def uniform(
    *sizes: _Shape, low: float = 0.0, high: float = 1.0, shape: int | Sequence[int] | None = None
) -> Recipe:
    """Floats spread evenly from `low` to `high`. A config file gives the sizes as `shape`."""
    if _real(uniform, "high", high) < _real(uniform, "low", low):
        raise _refuse(uniform, "high", high, f"at least low={low}")
    return _recipe(uniform, _shape(uniform, sizes, shape), low=low, high=high)


def labels(*sizes: _Shape, classes: int = 2, shape: int | Sequence[int] | None = None) -> Recipe:
    """Class indices below `classes`, as balanced as the shape allows."""
    classes = _count(labels, "classes", classes)
    return _recipe(labels, _shape(labels, sizes, shape), always="classes", classes=classes)


_Maker = Callable[..., Recipe]


def _recipe(maker: _Maker, sizes: tuple[int, ...], always: str = "", **settings: Any) -> Recipe:
    """`always` names a setting that the repr spells even at its default."""
    parameters = inspect.signature(maker).parameters
    defaults = {name: parameters[name].default for name in settings if name != always}
    return Recipe(maker.__name__, sizes, tuple(settings.items()), defaults=defaults)


def _refuse(maker: _Maker, name: str, value: Any, expected: str) -> ArgumentError:
    return ArgumentError(
        f"synthetic.{maker.__name__}: {name} must be {expected}, not {value!r:.80}."
    )


def _count(maker: _Maker, name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise _refuse(maker, name, value, f"a whole number, {least} or more")
    return int(value)


def _counts(maker: _Maker, **values: Any) -> tuple[int, ...]:
    return tuple(_count(maker, name, value) for name, value in values.items())


def _real(maker: _Maker, name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise _refuse(maker, name, value, "a finite number")
    return float(value)


def _shape(
    maker: _Maker, sizes: tuple[Any, ...], shape: Any, name: str = "each size"
) -> tuple[int, ...]:
    if bool(sizes) == (shape is not None):
        raise ArgumentError(
            f"synthetic.{maker.__name__} needs one shape: "
            f"{maker.__name__}(4, 8), or shape = [4, 8] in a config file."
        )
    sizes = sizes or (shape,)
    if len(sizes) == 1 and isinstance(sizes[0], Iterable) and not isinstance(sizes[0], str):
        sizes = tuple(sizes[0])
    return tuple(_count(maker, name, size) for size in sizes)


def _label_mode(maker: _Maker, value: Any) -> str | None:
    if isinstance(value, bool):
        return "next" if value else None
    if value not in (None, "next", "same"):
        raise _refuse(maker, "labels", value, "'next', 'same' or None")
    return None if value is None else str(value)
