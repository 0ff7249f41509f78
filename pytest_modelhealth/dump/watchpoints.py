"""The base class of all watchpoints. They sit in markers, so this module imports no numpy."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar

from pytest_modelhealth.dump import hits
from pytest_modelhealth.dump.hits import CannotCheck, Crossing
from pytest_modelhealth.errors import ArgumentError, ModelHealthError

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from pytest_modelhealth.dump.views import DumpTensor

    Tensors = str | re.Pattern[str] | Iterable[DumpTensor | str | re.Pattern[str]]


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
            if name.rpartition("_")[2] not in hits.RELATIONS:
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
            raise CannotCheck(hits.OUT_OF_MEMORY)
        value = tensor.value()
        if value is None:
            raise CannotCheck(hits.NO_VALUE)
        return value.astype(complex if value.dtype.kind == "c" else float, copy=False)

    def _crossings(self, tensor: DumpTensor) -> tuple[Crossing, ...]:
        if not self.accepts_nonfinite:
            require_finite(tensor)
        crossings = []
        for threshold, limit in self.thresholds.items():
            quantity, _, relation = threshold.rpartition("_")
            value = float(self.measure(tensor, quantity))
            if math.isnan(value):
                raise CannotCheck(hits.HAS_NAN)
            if hits.RELATIONS[relation][1](value, limit):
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
        raise CannotCheck(hits.HAS_NAN * has_nan | hits.HAS_INF * has_inf)
