"""Lining up a table with a number or with another table, cell by cell."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from pytest_modelhealth.errors import ArgumentError, ModelHealthError
from pytest_modelhealth.report.series import Table
from pytest_modelhealth.report.words import layer_name, listed, typed


def constant(value: Any, like: Table) -> Table:
    """A number, or an array that broadcasts, in the shape of `like`."""
    try:
        numbers = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
        values = np.broadcast_to(numbers.astype(np.float64, casting="same_kind"), like.values.shape)
    except (TypeError, ValueError):
        raise ArgumentError(
            f"{like.name} goes with a number, one number for each of its {len(like.steps)} steps, "
            f"or another series, not with {value!r:.80}."
        ) from None
    name = typed(float(numbers)) if numbers.ndim == 0 else f"{numbers.tolist()!s:.60}"
    return replace(like, name=name, values=values)


def aligned(left: Table, right: Table) -> tuple[Table, Table]:
    """Both tables over the same layers and steps, present only where both are."""
    layers, steps = _shared_layers(left, right), _shared_steps(left, right)
    one, other = _spread(left, layers, steps), _spread(right, layers, steps)
    present = one.present & other.present
    if not present.any():
        raise ModelHealthError(f"{left.name} and {right.name} have no measured cell in common.")
    return replace(one, present=present), replace(other, present=present)


def _shared_layers(left: Table, right: Table) -> tuple[str, ...]:
    on_left, on_right = {*left.layers, *left.unmeasured}, {*right.layers, *right.unmeasured}
    if on_left == on_right:
        measured = set(right.layers)
        return tuple(layer for layer in left.layers if layer in measured)
    if len(right.layers) == 1 or len(left.layers) == 1:
        return left.layers if len(right.layers) == 1 else right.layers
    unpaired = listed([layer_name(layer) for layer in sorted(on_left ^ on_right)], 4)
    raise ModelHealthError(
        f"{left.name} and {right.name} cover different layers: only one has {unpaired}. "
        "Select the same layers on both sides, or a single layer on one side."
    )


def _shared_steps(left: Table, right: Table) -> tuple[int, ...]:
    if set(left.steps) == set(right.steps) or len(right.steps) == 1:
        return left.steps
    if len(left.steps) == 1:
        return right.steps
    raise ModelHealthError(
        f"{left.name} has steps {list(left.steps)} and {right.name} has {list(right.steps)}. "
        "Select the same steps on both sides, or a single step on one side."
    )


def _spread(table: Table, layers: tuple[str, ...], steps: tuple[int, ...]) -> Table:
    cells = np.ix_(_positions(table.layers, layers), _positions(table.steps, steps))
    name = table.name
    if len(table.layers) == 1 and table.layers != layers:
        name += f" of {layer_name(table.layers[0])}"
    if len(table.steps) == 1 and table.steps != steps:
        name += f" at step {table.steps[0]}"
    return Table(name, layers, steps, table.values[cells], table.present[cells], table.unmeasured)


def _positions(have: tuple[Any, ...], want: tuple[Any, ...]) -> list[int]:
    index = {label: position for position, label in enumerate(have)}
    return [0 if len(have) == 1 else index[label] for label in want]
