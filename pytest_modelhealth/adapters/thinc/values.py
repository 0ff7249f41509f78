"""The arrays inside what Thinc layers pass to each other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from thinc.api import Padded, Ragged, to_numpy

Array = NDArray[Any]


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or type(value).__module__.startswith("cupy")


def arrays_in(value: Any) -> list[Array]:
    """One array a slot, floating-point ones first. A list is one batch, so its items are joined."""
    return sorted(_arrays(value), key=lambda array: array.dtype.kind != "f")


def floats_in(value: Any) -> list[Array]:
    return [array for array in _arrays(value) if array.dtype.kind == "f"]


def _arrays(value: Any) -> list[Array]:
    if isinstance(value, Ragged | Padded):
        value = value.dataXd if isinstance(value, Ragged) else value.data
    if is_array(value):
        return [to_numpy(value)] if value.size and value.dtype.kind in "fiub" else []
    if isinstance(value, dict):
        value = tuple(value.values())
    if not isinstance(value, tuple | list):
        return []
    arrays = [array for item in value for array in _arrays(item)]
    if isinstance(value, list) and len({array.shape[1:] for array in arrays}) == 1:
        return [np.concatenate([np.atleast_1d(array) for array in arrays])]
    return arrays


def map_floats(change: Callable[[Any], Any], value: Any) -> Any:
    """The same structure, with each floating-point array changed."""
    if isinstance(value, Ragged):
        return Ragged(change(value.dataXd), value.lengths) if floats_in(value) else value
    if isinstance(value, Padded):
        return replace(value, data=map_floats(change, value.data))
    if type(value) in (tuple, list):
        return type(value)(map_floats(change, item) for item in value)
    return change(value) if is_array(value) and value.dtype.kind == "f" else value


def copied(value: Any) -> Any:
    """Layers may write into what they are given."""
    return map_floats(lambda array: array.copy(), value)


def shaped_like(value: Any, rows: Array) -> Any:
    """The reverse of `floats_in(value)[0]`: `rows`, laid out as `value`, with zeros after them."""
    left = rows.ravel()

    def take(array: Any) -> Any:
        nonlocal left
        part, left = left[: array.size], left[array.size :]
        result = array.copy()
        result[...] = part.reshape(array.shape) if part.size == array.size else 0
        return result

    return map_floats(take, value)


def as_tensor(array: Array) -> torch.Tensor:
    """A view where possible, so that the meter serves here too."""
    if array.dtype.kind == "u":  # spaCy's hashes, on which torch has few operations
        array = array.astype(np.float64)
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))
