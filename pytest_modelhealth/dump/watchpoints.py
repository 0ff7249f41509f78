"""Watchpoints and their hits. They sit in markers, so this module imports no numpy."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar

from pytest_modelhealth.errors import ArgumentError, ModelHealthError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from pytest_modelhealth.dump.views import DumpTensor

    Tensors = str | re.Pattern[str] | Iterable[DumpTensor | str | re.Pattern[str]]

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


class Watchpoint:
    """Thresholds on some tensors, given as a `select_tensors()` list or as globs. Any one hits.

    A threshold is named `<quantity>_gt`, `_ge`, `_lt` or `_le`. Each recorded statistic is a
    quantity, as in `Watchpoint("**:grad", norm_gt=10)`. Override `measure` to add your own.
    """

    #: Whether `measure` is called for a tensor with NaN or Inf. If not, that is an error hit.
    accepts_nonfinite: ClassVar[bool] = False
    _outputs_only: ClassVar[bool] = False

    def __init__(self, tensors: Tensors, **thresholds: float | None) -> None:
        self.tensors = self._listed(tensors)
        self.thresholds = {
            name: self._number(name, limit)
            for name, limit in thresholds.items()
            if limit is not None
        }
        if not self.thresholds:
            choices = ", ".join(thresholds) or "such as norm_gt=10"
            raise ArgumentError(f"{type(self).__name__} needs at least one threshold: {choices}.")
        for name in self.thresholds:
            if name.rpartition("_")[2] not in RELATIONS:
                raise ArgumentError(f"The threshold {name} must end in _gt, _ge, _lt or _le.")
        self.parameters = dict(self.thresholds)

    @property
    def name(self) -> str:
        return type(self).__name__.removesuffix("Watchpoint") or "Watchpoint"

    def measure(self, tensor: DumpTensor, quantity: str) -> float:
        """The number to compare with the thresholds named after `quantity`."""
        return tensor.stat(quantity)

    def values(self, tensor: DumpTensor) -> NDArray[Any]:
        """The tensor's values in double precision. If none were kept, the user is told how to."""
        if tensor._exceeds_memory_limit():
            raise CannotCheck(OUT_OF_MEMORY)
        value = tensor.value()
        if value is None:
            raise CannotCheck(NO_VALUE)
        return value.astype(complex if value.dtype.kind == "c" else float, copy=False)

    def _crossings(self, tensor: DumpTensor) -> tuple[Crossing, ...]:
        if not self.accepts_nonfinite:
            require_finite(tensor)
        crossings = []
        for threshold, limit in self.thresholds.items():
            quantity, _, relation = threshold.rpartition("_")
            value = float(self.measure(tensor, quantity))
            if math.isnan(value):
                raise CannotCheck(HAS_NAN)
            if RELATIONS[relation][1](value, limit):
                crossings.append(Crossing(threshold, value, limit))
        return tuple(crossings)

    def _listed(self, tensors: Tensors) -> list[Any]:
        is_several = isinstance(tensors, Iterable) and not isinstance(tensors, str)
        listed: list[Any] = list(tensors) if is_several else [tensors]  # type: ignore[arg-type]
        if not listed:
            raise ModelHealthError(
                f"{type(self).__name__} has no tensors to watch, so it could never hit. "
                "Check the query that selected them."
            )
        for one in listed:
            if not isinstance(one, str | re.Pattern) and not hasattr(one, "iteration"):
                raise ArgumentError(
                    f"{type(self).__name__} watches a glob such as '**.weight:grad', or a list "
                    f"from select_tensors(), not {one!r:.80}."
                )
        return listed

    def _number(
        self, name: str, value: object, low: float = -math.inf, high: float = math.inf
    ) -> float:
        if (
            isinstance(value, bool)
            or not isinstance(value, Real)
            or not low <= float(value) <= high
        ):
            bounds = f" from {low:g} to {high:g}" if low > -math.inf else ""
            raise ArgumentError(
                f"{type(self).__name__}: {name}={value!r:.80} must be a number{bounds}."
            )
        return float(value)

    def _setting(self, name: str, value: float, low: float = -math.inf) -> float:
        """Note an argument that is not a threshold."""
        self.parameters[name] = self._number(name, value, low)
        return self.parameters[name]

    def _percentage(self, name: str, value: float | None) -> float | None:
        return None if value is None else self._number(name, value, 0, 100)

    def __repr__(self) -> str:
        globs = [one for one in self.tensors if isinstance(one, str | re.Pattern)]
        watched = repr(globs[0] if len(globs) == 1 else globs)
        if len(globs) < len(self.tensors):
            watched = f"<{len(self.tensors)} tensors>"
        given = "".join(f", {name}={value:g}" for name, value in self.parameters.items())
        return f"{type(self).__name__}({watched}{given})"


def as_watchpoints(given: Iterable[Watchpoint] | Watchpoint) -> list[Watchpoint]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for one in listed:
        if not isinstance(one, Watchpoint):
            raise ArgumentError(
                f"{one!r:.80} is not a watchpoint. "
                "Pass instances such as TensorTooLargeWatchpoint('**.weight', max_gt=10)."
            )
    return listed


def require_finite(tensor: DumpTensor) -> None:
    has_nan, has_inf = tensor.stat("nan_count") > 0, tensor.stat("inf_count") > 0
    if has_nan or has_inf:
        raise CannotCheck(HAS_NAN * has_nan | HAS_INF * has_inf)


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
