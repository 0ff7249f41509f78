"""Batches that differ from the real one where the first sample's start must not notice."""

from __future__ import annotations

from typing import Any

import numpy as np
from thinc.api import Padded, Ragged

from pytest_modelhealth.backends.probing import CannotProbe
from pytest_modelhealth.backends.thinc.values import Array, copied, floats_in, is_array


def first_rows(value: Any, padding: int, *, one_position: bool) -> Array | None:
    """The values of the first sample, or of its first position."""
    if isinstance(value, Padded):
        value = value.data[:, list(value.indices).index(0)]
    elif isinstance(value, list | tuple) and value:
        value = value[0]
    if not (arrays := floats_in(value)):
        return None
    array = np.atleast_1d(arrays[0])[padding:]
    return array[:1, :1] if one_position and array.ndim > 2 else array[:1]


def others_replaced(inputs: Any) -> Any:
    """The first sample takes the place of others.

    Of a list, only the far half changes: Thinc joins sequences, so windows reach into neighbours.
    """
    if isinstance(inputs, Ragged):
        changed = others_replaced(np.split(inputs.dataXd, np.cumsum(inputs.lengths)[:-1]))
        return Ragged(np.concatenate(changed), np.array([len(one) for one in changed], np.int32))
    if not (isinstance(inputs, list) or is_array(inputs)):
        raise CannotProbe(f"a batch of type {type(inputs).__name__} has no samples to change")
    if len(inputs) < 2:
        raise CannotProbe("the batch has one sample")
    if isinstance(inputs, list):
        kept = (len(inputs) + 1) // 2
        return inputs[:kept] + inputs[:1] * (len(inputs) - kept)
    return inputs[:1].repeat(len(inputs), axis=0)


def future_replaced(inputs: Any) -> Any:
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
