"""What the reader's terminal can show, and text fitted to it."""

from __future__ import annotations

import os
import re
import shutil
import sys
import textwrap
from dataclasses import dataclass, field
from typing import TextIO

_COLOURS = {"bold": 1, "faint": 2, "red": 31, "green": 32, "yellow": 33}
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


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
