"""Rows of cells under headings, each row named by a layer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from pytest_modelhealth.report.style import Style
from pytest_modelhealth.report.words import layer_name

GAP = 3
_MARGIN = 2


@dataclass(frozen=True)
class Row:
    layer: str
    cells: Sequence[str]
    flagged: bool = False


class Grid:
    """A name too long for its column gets a line of its own, so none is ever cut."""

    def __init__(self, headings: Sequence[str], rows: Sequence[Row], style: Style) -> None:
        self._rows = [Row("layer", headings), *rows]
        self._style = style
        self._names = [style.plain(layer_name(row.layer)) for row in self._rows]
        columns = zip(*(row.cells for row in self._rows), strict=True)
        self._widths = [max(map(len, column)) + GAP for column in columns]
        room = style.width - _MARGIN - sum(self._widths)
        self._name_width = max((len(name) for name in self._names if len(name) <= room), default=0)
        self.spare = room - self._name_width - GAP  # columns left for what follows the cells

    def lines(self, tails: Sequence[str] = ()) -> list[str]:
        """`tails` follow the cells: one for the headings, then one a row."""
        lines = []
        for index, (name, row) in enumerate(zip(self._names, self._rows, strict=True)):
            cells = "".join(map(str.ljust, row.cells, self._widths))
            cells += tails[index] if tails else ""
            start = ("- " if row.flagged else "  ") + name
            indent = _MARGIN + self._name_width + GAP
            if len(name) > self._name_width:
                parts = [start, " " * indent + cells]
            else:
                parts = [start.ljust(indent) + cells]
            for part in map(str.rstrip, parts):
                lines.append(self._style.paint(part, "red") if row.flagged else part)
        return lines
