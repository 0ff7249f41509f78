"""The numbers kept of every tensor, and the statistics that follow from them.

Minimum, maximum and sums cover the finite values only, so rows merge exactly across calls and
ranks. The counts of NaN and Inf then bring each statistic back to what numpy would give.

Beside a large mean, the sums lose the variance to rounding. Only then does SPREAD hold the sum of
squared deviations from the mean. Otherwise it is 0.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pytest_modelhealth.errors import ModelHealthError, did_you_mean

Rows = NDArray[np.float64]  # [..., WIDTH]; a count of 0 means "not measured"

WIDTH, STORED_WIDTH = 11, 10
COUNT, NAN, POSINF, NEGINF, ZEROS, MIN, MAX, SUM, ABS_SUM, SQUARE_SUM, SPREAD = range(WIDTH)
LEAST_SPREAD = 0.01  # the share of the square sum that float32 sums still give to five digits
_EMPTY = (0.0, 0.0, 0.0, 0.0, 0.0, np.inf, -np.inf, 0.0, 0.0, 0.0, 0.0)


def empty_rows(count: int) -> Rows:
    return np.full((count, WIDTH), _EMPTY)


def measure_array(array: NDArray[Any]) -> Rows:
    """The row of a numpy array. Complex values count by their magnitude."""
    values = np.ravel(np.abs(array) if np.iscomplexobj(array) else array).astype(np.float64)
    finite = values[np.isfinite(values)]
    with np.errstate(over="ignore", invalid="ignore"):
        row = np.array(
            [
                values.size,
                np.isnan(values).sum(),
                np.isposinf(values).sum(),
                np.isneginf(values).sum(),
                (values == 0).sum(),
                finite.min(initial=np.inf),
                finite.max(initial=-np.inf),
                finite.sum(),
                np.abs(finite).sum(),
                np.square(finite).sum(),
                0,
            ]
        )
        if needs_spread(row):
            row[SPREAD] = finite.var() * finite.size
    return row


def needs_spread(rows: Rows) -> Any:
    """For each row, whether it has a variance that its sums do not tell."""
    with np.errstate(all="ignore"):
        is_told = _spread_of_sums(rows) > LEAST_SPREAD * rows[..., SQUARE_SUM]
    return ~is_told & (rows[..., MIN] < rows[..., MAX]) & ~nonfinite_rows(rows)


def _spread_of_sums(rows: Rows) -> Rows:
    return rows[..., SQUARE_SUM] - rows[..., SUM] * (rows[..., SUM] / rows[..., COUNT])


def _spread(rows: Rows) -> Rows:
    of_sums = np.where(rows[..., MIN] < rows[..., MAX], np.maximum(_spread_of_sums(rows), 0), 0)
    return np.where(rows[..., SPREAD] > 0, rows[..., SPREAD], of_sums)


def to_stored(rows: Rows) -> tuple[Rows, dict[int, float]]:
    """The columns that a dump holds of every row, and by position the spreads that few have."""
    positions = np.flatnonzero(rows[:, SPREAD]).tolist()
    return rows[:, :STORED_WIDTH], {one: float(rows[one, SPREAD]) for one in positions}


def from_stored(table: Rows, spreads: Mapping[int, float]) -> Rows:
    rows = np.pad(table, ((0, 0), (0, WIDTH - STORED_WIDTH)))
    rows[list(spreads), SPREAD] = list(spreads.values())
    return rows


def pool(rows: Rows, groups: NDArray[np.integer[Any]], count: int) -> Rows:
    """`count` rows: row i describes together all the `rows` whose group is i."""
    pooled = empty_rows(count)
    for column in range(WIDTH):
        if column not in (MIN, MAX, SPREAD):
            pooled[:, column] = np.bincount(groups, rows[:, column], count)
    np.minimum.at(pooled[:, MIN], groups, rows[:, MIN])
    np.maximum.at(pooled[:, MAX], groups, rows[:, MAX])
    if (needed := needs_spread(pooled)).any():
        members = needed[groups] & (rows[:, COUNT] > 0)
        rows, groups = rows[members], groups[members]
        with np.errstate(all="ignore"):
            gaps = rows[:, SUM] / rows[:, COUNT] - pooled[groups, SUM] / pooled[groups, COUNT]
            pooled[:, SPREAD] = np.bincount(groups, _spread(rows) + rows[:, COUNT] * gaps**2, count)
    return pooled


def unscale(rows: Rows, scale: float | Rows) -> Rows:
    """The rows that the same tensors would give after division by a positive `scale`."""
    result = rows.copy()
    for column in (MIN, MAX, SUM, ABS_SUM, SQUARE_SUM, SQUARE_SUM, SPREAD, SPREAD):
        result[..., column] /= scale
    return result


def _where(rows: Rows, column: int, value: float) -> Rows:
    return np.where(rows[..., column] > 0, value, 0.0)


def _signed(rows: Rows, column: int) -> Rows:
    infinite = _where(rows, POSINF, np.inf) + _where(rows, NEGINF, -np.inf)
    return rows[..., column] + infinite + _where(rows, NAN, np.nan)


def _unsigned(rows: Rows, column: int) -> Rows:
    infinite = _where(rows, POSINF, np.inf) + _where(rows, NEGINF, np.inf)
    return rows[..., column] + infinite + _where(rows, NAN, np.nan)


def _extreme(rows: Rows, column: int, infinities: int, infinity: float) -> Rows:
    value = np.where(rows[..., infinities] > 0, infinity, rows[..., column])
    return value + _where(rows, NAN, np.nan)


def _std(rows: Rows) -> Rows:
    return np.where(nonfinite_rows(rows), np.nan, np.sqrt(_spread(rows) / rows[..., COUNT]))


_FORMULAS: dict[str, Callable[[Rows], Rows]] = {
    "count": lambda rows: rows[..., COUNT],
    "nan_count": lambda rows: rows[..., NAN],
    "inf_count": lambda rows: rows[..., POSINF] + rows[..., NEGINF],
    "zero_count": lambda rows: rows[..., ZEROS],
    "zero_fraction": lambda rows: rows[..., ZEROS] / rows[..., COUNT],
    "min": lambda rows: _extreme(rows, MIN, NEGINF, -np.inf),
    "max": lambda rows: _extreme(rows, MAX, POSINF, np.inf),
    "abs_max": lambda rows: np.maximum(-_FORMULAS["min"](rows), _FORMULAS["max"](rows)),
    "mean": lambda rows: _signed(rows, SUM) / rows[..., COUNT],
    "abs_mean": lambda rows: _unsigned(rows, ABS_SUM) / rows[..., COUNT],
    "rms": lambda rows: np.sqrt(_unsigned(rows, SQUARE_SUM) / rows[..., COUNT]),
    "norm": lambda rows: np.sqrt(_unsigned(rows, SQUARE_SUM)),
    "std": _std,
}
STATISTICS = tuple(_FORMULAS)


def statistic(name: str, rows: Rows) -> Rows:
    """One value a row, as numpy would compute it in float64 from the whole tensor."""
    if name not in _FORMULAS:
        raise ModelHealthError(
            f"Unknown statistic {name!r}.{did_you_mean(name, STATISTICS)} "
            f"The statistics are {', '.join(STATISTICS)}."
        )
    with np.errstate(all="ignore"):
        return _FORMULAS[name](rows)


def nonfinite_rows(rows: Rows) -> Any:
    """For each row, whether its tensor holds NaN or Inf."""
    return rows[..., NAN : NEGINF + 1].any(axis=-1)
