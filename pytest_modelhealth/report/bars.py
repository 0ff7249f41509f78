"""Bars on a logarithmic axis, with a mark at the limit."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

_EIGHTHS = " ▏▎▍▌▋▊▉"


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
