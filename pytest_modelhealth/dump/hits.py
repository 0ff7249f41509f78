"""What a watchpoint found, and how it prints. This module imports no numpy."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_modelhealth.dump.views import DumpTensor
    from pytest_modelhealth.dump.watchpoints import Watchpoint

# The bits of `WatchpointHit.error_code`, as MindSpore numbers them.
HAS_NAN, HAS_INF, NO_PREVIOUS_STEP, OUT_OF_MEMORY, NO_VALUE = 1, 2, 4, 8, 32

RELATIONS = {
    "gt": (">", operator.gt),
    "ge": (">=", operator.ge),
    "lt": ("<", operator.lt),
    "le": ("<=", operator.le),
}
_REASONS = {
    HAS_NAN: "it holds NaN",
    HAS_INF: "it holds Inf",
    NO_PREVIOUS_STEP: "the previous step was not recorded",
    OUT_OF_MEMORY: "it is larger than mem_limit",
    NO_VALUE: "its values were not kept: add keep={keep!r}",
}
_ROWS = 30


class CannotCheck(Exception):
    """Raised by a rule for one tensor. It becomes a hit with that error code."""

    def __init__(self, error_code: int) -> None:
        super().__init__(error_code)
        self.error_code = error_code


@dataclass(frozen=True)
class Crossing:
    """A threshold such as `abs_mean_gt`, and the value that crossed it."""

    threshold: str
    value: float
    limit: float

    def cells(self) -> tuple[str, str]:
        """The value and the limit, with enough digits to tell them apart."""
        quantity, _, relation = self.threshold.rpartition("_")
        digits = next(
            (d for d in range(3, 18) if f"{self.value:.{d}g}" != f"{self.limit:.{d}g}"), 3
        )
        value = f"{self.value:.0f}" if self.value.is_integer() and abs(self.value) < 1e9 else None
        limit = f"{self.limit:.{max(digits, 6)}g}"
        return (
            f"{quantity} {value or f'{self.value:.{digits}g}'}",
            f"{RELATIONS[relation][0]} {limit}",
        )


@dataclass(frozen=True, repr=False)
class WatchpointHit:
    """A tensor that crossed a threshold or, with an `error_code`, could not be checked."""

    watchpoint: Watchpoint
    tensor: DumpTensor
    _crossings: tuple[Crossing, ...] = ()
    error_code: int = 0

    @property
    def error_msg(self) -> list[str]:
        keep = keep_glob(self.tensor)
        return [text.format(keep=keep) for bit, text in _REASONS.items() if self.error_code & bit]

    def get_watchpoint(self) -> Watchpoint:
        return self.watchpoint

    def get_threshold(self) -> dict[str, float]:
        """The rule's arguments, such as `{"abs_mean_gt": 0.1}`."""
        return dict(self.watchpoint.parameters)

    def get_hit_detail(self) -> dict[str, float] | None:
        """The measured value for each threshold that was crossed. None if there is an error."""
        return None if self.error_code else {one.threshold: one.value for one in self._crossings}

    def _rows(self) -> list[tuple[str, str]]:
        if self.error_code:
            return [(f"not checked: {'; '.join(self.error_msg)}", "")]
        return [crossing.cells() for crossing in self._crossings]

    def _outcome(self) -> str:
        return ", ".join(" ".join(cells).strip() for cells in self._rows())

    def __repr__(self) -> str:
        tensor = self.tensor
        return (
            f"<{self.watchpoint.name} {tensor.name}, iteration {tensor.iteration}: "
            f"{self._outcome()} (slot {tensor.slot}, rank {tensor.rank}, {tensor.node.graph_name})>"
        )


class Hits(list[WatchpointHit]):
    """A list that prints as a table."""

    def __repr__(self) -> str:
        return "\n".join(table(self)) if self else "[]"


def keep_glob(tensor: DumpTensor) -> str:
    """The `keep=` that would have kept the tensor's values."""
    node = tensor.node
    return (node.name.rpartition(".")[0] if node.is_call else node.name) or "**"


def table(hits: Sequence[WatchpointHit]) -> list[str]:
    """Tensor, step, value and limit. Rank and rule get a column where they differ."""
    rows = [["tensor", "step", "rank", "value", "limit", "rule"]]
    for hit in hits[:_ROWS]:
        tensor = hit.tensor
        name = f"{tensor.name}[{tensor.slot}]" if tensor.slot else tensor.name
        place = [name, str(tensor.iteration), str(tensor.rank)]
        rows += [[*place, *cells, hit.watchpoint.name] for cells in hit._rows()]
    hidden = {
        "rank": all(hit.tensor.rank == 0 for hit in hits),
        "rule": len({hit.watchpoint.name for hit in hits}) == 1,
    }
    columns = [column for column in zip(*rows, strict=True) if not hidden.get(column[0])]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    lines = ["  ".join(cells).rstrip() for cells in zip(*padded, strict=True)]
    if len(hits) > _ROWS:
        lines.append(f"and {len(hits) - _ROWS:,} more hits")
    return lines
