"""One line a layer: the overview that the command line prints."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pytest_modelhealth.dump.names import parent_of
from pytest_modelhealth.report.text import (
    Grid,
    Row,
    Style,
    counted,
    decimals_to_tell_apart,
    layer_name,
    listed,
    measured,
)

_EIGHTHS = " ▏▎▍▌▋▊▉"
_FAILING_ROWS = 20
_NEIGHBOURS = 2
_STEP_COLUMNS = 4
_BAR_WIDTHS = range(12, 25)
_ROWS = 30


@dataclass(frozen=True)
class Axis:
    low: int  # powers of ten
    high: int
    width: int
    limit: float | None

    @classmethod
    def around(cls, values: Iterable[float], limit: float | None, width: int) -> Axis | None:
        """None where a logarithmic axis has nothing true to show."""
        points = [*values, *([] if limit is None else [limit])]
        powers = [math.log10(point) for point in points if 0 < point < math.inf]
        if not powers or any(point < 0 for point in points):
            return None
        marked = limit if limit is not None and 0 < limit < math.inf else None
        return cls(math.ceil(min(powers)) - 1, math.floor(max(powers)) + 1, width, marked)

    def ticks(self) -> str:
        low, high = f"1e{self.low:+d}", f"1e{self.high:+d}"
        line = low + high.rjust(self.width - len(low))
        if self.limit is None:
            return line
        mantissa, _, power = f"{self.limit:.0e}".partition("e")
        label = f"{mantissa}e{int(power):+d}"
        start = self._column(self.limit) - 1
        fits = len(low) < start < self.width - len(high) - len(label)
        return line[:start] + label + line[start + len(label) :] if fits else line

    def bar(self, value: float, *, ascii: bool) -> str:
        eighths = max(1, round(8 * self._length(value))) if value > 0 else 0
        if ascii:
            bar = "#" * math.ceil(eighths / 8)
        else:
            bar = "█" * (eighths // 8) + _EIGHTHS[eighths % 8].strip()
        if self.limit is None:
            return bar
        mark = self._column(self.limit)
        return f"{bar[:mark]:{mark}}|{bar[mark + 1 :]}"

    def _length(self, value: float) -> float:
        return self.width * min(1.0, (math.log10(value) - self.low) / (self.high - self.low))

    def _column(self, value: float) -> int:
        return min(int(self._length(value)), self.width - 1)


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    layers: tuple[str, ...]
    steps: tuple[int, ...]
    values: NDArray[np.float64]  # layers by steps; NaN where absent
    present: NDArray[np.bool_]
    unmeasured: tuple[str, ...] = ()  # selected layers that have no cell, and so no row


@dataclass(frozen=True, eq=False)
class Failure:
    table: Table
    claim: str  # "grad_norm > 1e-04"
    limits: NDArray[np.float64]  # what each cell was compared with
    failing: NDArray[np.bool_]


def table_text(table: Table, style: Style) -> str:
    rows, columns = range(len(table.layers)), range(len(table.steps))
    grid = _grid(table, rows, columns, np.zeros(len(rows), bool), 2, style)
    return "\n".join([style.plain(table.name), *grid.lines(), *_unmeasured(table, style)])


def failure_text(failure: Failure, style: Style) -> str:
    """A line that stands alone, then the failing rows beside a passing neighbour or two."""
    table, fails = failure.table, np.asarray(failure.failing.any(axis=1))
    badness = _badness(failure)
    row, column = divmod(int(badness.argmax()), len(table.steps))
    value = table.values[row, column]
    decimals = decimals_to_tell_apart(value, failure.limits[row, column])
    worst = f"{layer_name(table.layers[row])}, {measured(value, decimals)}"
    headline = (
        f"{failure.claim} fails for {fails.sum():,} of {counted(len(fails), 'layer')}; "
        f"worst: {worst} at step {table.steps[column]}"
    )
    rows = _rows_to_show(fails, badness.max(axis=1), style.cap(_FAILING_ROWS))
    columns = _columns_to_show(len(table.steps), column)
    grid = _grid(table, rows, columns, fails, decimals, style)
    lines = grid.lines(_bars(failure, rows, badness, grid.spare, style))
    left_out = _left_out(fails, rows, len(table.steps) - len(columns))
    return "\n".join(
        [style.plain(headline), "", *lines, *style.wrap(left_out, 2), *_unmeasured(table, style)]
    )


def _badness(failure: Failure) -> NDArray[np.float64]:
    """A rank for each cell: NaN is worst, then the distance from the limit."""
    with np.errstate(all="ignore"):
        values, limits = failure.table.values, failure.limits
        # Far below the limit, the difference rounds to the limit itself, but the ratio does not.
        by_ratio = bool((values[failure.failing] >= 0).all() and (limits > 0).all())
        distance = np.abs(np.log(values) - np.log(limits) if by_ratio else values - limits)
    distance = np.where(np.isnan(values), np.inf, np.nan_to_num(distance))
    return np.where(failure.failing, distance, np.where(failure.table.present, -distance, -np.inf))


def _rows_to_show(fails: NDArray[np.bool_], badness: NDArray[np.float64], cap: int) -> list[int]:
    failing = sorted(np.flatnonzero(fails).tolist(), key=lambda row: -badness[row])[:cap]
    passing = np.flatnonzero(~fails).tolist()
    beside = [row for row in passing if fails[max(row - 1, 0) : row + 2].any()]
    return sorted(failing + (passing if len(passing) <= _NEIGHBOURS else beside[:_NEIGHBOURS]))


def _columns_to_show(count: int, worst: int) -> list[int]:
    wanted = dict.fromkeys([worst, 0, count - 1, max(worst - 1, 0), *range(count)])
    return sorted(list(wanted)[:_STEP_COLUMNS])


def _grid(
    table: Table,
    rows: Sequence[int],
    columns: Sequence[int],
    fails: NDArray[np.bool_],
    decimals: int,
    style: Style,
) -> Grid:
    def cell(row: int, column: int) -> str:
        return measured(table.values[row, column], decimals) if table.present[row, column] else "."

    return Grid(
        [f"step {table.steps[column]}" for column in columns],
        [Row(table.layers[row], [cell(row, c) for c in columns], fails[row]) for row in rows],
        style,
    )


def _bars(
    failure: Failure, rows: list[int], badness: NDArray[np.float64], room: int, style: Style
) -> list[str]:
    """The axis, then a bar for the worst cell of each row."""
    values = failure.table.values[rows, badness[rows].argmax(axis=1)].tolist()
    limit = float(failure.limits.flat[0])
    width = min(room, _BAR_WIDTHS[-1])
    axis = Axis.around(values, limit if (failure.limits == limit).all() else None, width)
    if axis is None or width not in _BAR_WIDTHS:
        return []
    return [axis.ticks(), *(axis.bar(value, ascii=style.ascii) for value in values)]


def _left_out(fails: NDArray[np.bool_], rows: list[int], steps: int) -> str:
    failing = int(fails.sum() - fails[rows].sum())
    passing = len(fails) - len(rows) - failing
    parts = [
        f"{failing:,} more fail{'s' * (failing == 1)}" * bool(failing),
        f"{passing:,} more pass{'es' * (passing == 1)}" * bool(passing),
        f"{counted(steps, 'step')} not shown" * bool(steps),
    ]
    advice = "; print() the series to see all" if failing or steps else ""
    return ", ".join(filter(None, parts)) + advice


def _unmeasured(table: Table, style: Style) -> list[str]:
    names = [layer_name(layer) for layer in table.unmeasured]
    lines = style.wrap(f"No measurement: {listed(names, style.cap(3))}", 2) if names else []
    return lines if table.present.all() else [*lines, "  A dot is a cell with no measurement."]


def layer_table(columns: Sequence[Table], guilty: Collection[str], style: Style) -> list[str]:
    """A column for the last step of each table. `guilty` layers are marked, and cut last."""
    cells = [_last_cells(table) for table in columns]
    layers = list(dict.fromkeys(layer for table in columns for layer in table.layers))
    owners = {path if path in layers else parent_of(path) for path in guilty if path} - {""}
    by_interest = sorted(layers, key=lambda layer: layer not in owners)
    shown = set(by_interest[: style.cap(_ROWS)])
    rows = [
        Row(layer, [column.get(layer, ".") for column in cells], layer in owners)
        for layer in layers
        if layer in shown
    ]
    lines = Grid([table.name for table in columns], rows, style).lines()
    if rest := len(layers) - len(rows):
        lines += style.wrap(f"{counted(rest, 'more layer')}; {style.see_all}.", 2)
    return lines


def _last_cells(table: Table) -> dict[str, str]:
    rows = zip(table.layers, table.values[:, -1], table.present[:, -1], strict=True)
    return {layer: measured(value) for layer, value, present in rows if present}
