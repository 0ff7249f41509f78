"""From a record's rows of statistics to one row for each layer and step."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from pytest_modelhealth.dump.names import ACTIVATIONS
from pytest_modelhealth.dump.records import Record, Step
from pytest_modelhealth.dump.statistics import COUNT, MAX, MIN, ZEROS, Rows, empty_rows, pool
from pytest_modelhealth.health.layers import Layers


def gather(
    record: Record, layers: Layers, paths: Sequence[str], role: str, steps: Sequence[int]
) -> Rows:
    """Rows shaped [paths, steps, WIDTH]. A count of 0 is a cell with no measurement."""
    members = [
        (row, tensor)
        for row, path in enumerate(paths)
        for owner in _owners(layers, path, role)
        if (tensor := record.tensor_id(owner, role)) is not None
    ]
    groups, ids = np.array(members, dtype=np.int64).reshape(-1, 2).T
    columns = []
    for index in steps:
        step = record.step(index)
        rows = pool(step.rows[ids], groups, len(paths))
        if role in ("grad", "update"):
            for row in np.flatnonzero(rows[:, COUNT] == 0).tolist():
                rows[row] = _untouched(layers, paths[row], step)
        columns.append(rows)
    return np.stack(columns, axis=1)


def _owners(layers: Layers, path: str, role: str) -> list[str]:
    if role in ACTIVATIONS:
        return [layers.nodes[path].name] if path in layers.nodes else []
    return [parameter.name for parameter in layers.parameters_under(path)]


def _untouched(layers: Layers, path: str, step: Step) -> Rows:
    """No gradient or update counts as zeros, unless the layer's optimizer sat this step out."""
    row: Rows = empty_rows(1)[0]
    row[[MIN, MAX]] = 0
    row[[COUNT, ZEROS]] = sum(
        math.prod(parameter.shape)
        for parameter in layers.parameters_under(path)
        if parameter.optimizer is None or parameter.optimizer in step.rates
    )
    return row
