"""Numbers, names and lists as every report spells them."""

from __future__ import annotations

import re
from collections.abc import Sequence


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
