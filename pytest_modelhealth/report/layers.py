"""One line a layer: the overview that the command line prints."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from pytest_modelhealth.dump.names import parent_of
from pytest_modelhealth.report.grid import Grid, Row
from pytest_modelhealth.report.series import Table
from pytest_modelhealth.report.style import Style
from pytest_modelhealth.report.words import counted, measured

_ROWS = 30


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
