"""Text for any report: what the reader's terminal can show, numbers, names and grids."""

from __future__ import annotations

import os
import re
import shutil
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TextIO

_COLOURS = {"bold": 1, "faint": 2, "red": 31, "green": 32, "yellow": 33}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
GAP = 3
_MARGIN = 2


def _lacks_blocks(stream: TextIO | None) -> bool:
    try:
        "█▏".encode(getattr(stream, "encoding", None) or "ascii")
    except (UnicodeError, LookupError):
        return True
    return False


@dataclass(frozen=True)
class Style:
    """The default suits an exception: no colour, and room for pytest's margin in 80 columns."""

    width: int = 72
    colour: bool = False
    # pytest's capture replaces sys.stdout with a stream that takes anything.
    ascii: bool = field(default_factory=lambda: _lacks_blocks(sys.__stdout__))
    complete: bool = False  # no list is cut short
    see_all: str = "health.findings and health.notes have all"

    @classmethod
    def of(cls, stream: TextIO, *, complete: bool = False) -> Style:
        """The style of a command that prints to `stream`."""
        wanted = os.environ.get("FORCE_COLOR") or (
            stream.isatty() and os.environ.get("TERM") != "dumb"
        )
        colour = bool(wanted) and not os.environ.get("NO_COLOR")
        width = max(40, min(80, shutil.get_terminal_size().columns))
        return cls(width, colour, _lacks_blocks(stream), complete, "--all shows all")

    def cap(self, usual: int) -> int:
        return sys.maxsize if self.complete else usual

    def plain(self, text: str) -> str:
        """Users' text, with nothing in it that the terminal would obey or choke on."""
        text = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
        return text.encode("ascii" if self.ascii else "utf-8", "backslashreplace").decode()

    def paint(self, text: str, colour: str) -> str:
        return f"\x1b[{_COLOURS[colour]}m{text}\x1b[0m" if self.colour else text

    def wrap(self, text: str, indent: int = 0, hang: int = 2) -> list[str]:
        """Lines that fit the width. Names and paths are never split."""
        return textwrap.wrap(
            self.plain(text),
            self.width,
            initial_indent=" " * indent,
            subsequent_indent=" " * (indent + hang),
            break_long_words=False,
            break_on_hyphens=False,
        )


def layer_name(path: str) -> str:
    return path or "(model)"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], cap: int) -> str:
    rest = len(names) - cap
    return ", ".join(names[:cap]) + (f" and {rest:,} more" if rest > 0 else "")


def measured(value: float, decimals: int = 1) -> str:
    """A value in a table, where one notation keeps the column comparable."""
    return f"{value:.{decimals}e}" if value else "0"


def typed(value: float) -> str:
    """A limit, close to how its author typed it: 10, 0.1, 1e-04."""
    if not value or 1e-3 <= abs(value) < 1e6:
        return f"{value:.12g}"
    return re.sub(r"\.?0+e", "e", f"{value:.11e}")


def decimals_to_tell_apart(value: float, limit: float) -> int:
    differing = (n for n in range(1, 17) if measured(value, n) != measured(limit, n))
    return next(differing, 1)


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
