"""MindSpore's nine rules, with its thresholds and formulas. No numpy is imported."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar

from pytest_modelhealth.dump.watchpoints import (
    NO_PREVIOUS_STEP,
    CannotCheck,
    Watchpoint,
    require_finite,
)
from pytest_modelhealth.errors import ArgumentError

if TYPE_CHECKING:
    from pytest_modelhealth.dump.views import DumpTensor
    from pytest_modelhealth.dump.watchpoints import Tensors

_ROUNDING = 1e-5  # of float32 sums, relative to the largest element


class TensorTooLargeWatchpoint(Watchpoint):
    """The mean magnitude, maximum, minimum or mean is above its threshold."""

    def __init__(
        self,
        tensors: Tensors,
        abs_mean_gt: float | None = None,
        max_gt: float | None = None,
        min_gt: float | None = None,
        mean_gt: float | None = None,
    ) -> None:
        super().__init__(
            tensors, abs_mean_gt=abs_mean_gt, max_gt=max_gt, min_gt=min_gt, mean_gt=mean_gt
        )


class TensorTooSmallWatchpoint(Watchpoint):
    """The mean magnitude, maximum, minimum or mean is below its threshold."""

    def __init__(
        self,
        tensors: Tensors,
        abs_mean_lt: float | None = None,
        max_lt: float | None = None,
        min_lt: float | None = None,
        mean_lt: float | None = None,
    ) -> None:
        super().__init__(
            tensors, abs_mean_lt=abs_mean_lt, max_lt=max_lt, min_lt=min_lt, mean_lt=mean_lt
        )


class TensorRangeWatchpoint(Watchpoint):
    """The percentage of elements within a range, or max - min, crosses its threshold."""

    def __init__(
        self,
        tensors: Tensors,
        range_start_inclusive: float | None = None,
        range_end_inclusive: float | None = None,
        range_percentage_lt: float | None = None,
        range_percentage_gt: float | None = None,
        max_min_lt: float | None = None,
        max_min_gt: float | None = None,
    ) -> None:
        super().__init__(
            tensors,
            range_percentage_lt=self._percentage("range_percentage_lt", range_percentage_lt),
            range_percentage_gt=self._percentage("range_percentage_gt", range_percentage_gt),
            max_min_lt=max_min_lt,
            max_min_gt=max_min_gt,
        )
        if range_percentage_lt is None and range_percentage_gt is None:
            return
        if range_start_inclusive is None or range_end_inclusive is None:
            raise ArgumentError(
                "TensorRangeWatchpoint: a percentage needs both range_start_inclusive "
                "and range_end_inclusive."
            )
        self._start = self._setting("range_start_inclusive", range_start_inclusive)
        self._end = self._setting("range_end_inclusive", range_end_inclusive, self._start)

    def measure(self, tensor: DumpTensor, quantity: str) -> float:
        if quantity == "max_min":
            return tensor.stat("max") - tensor.stat("min")
        values = self.values(tensor)
        values = abs(values) if values.dtype.kind == "c" else values
        return 100 * int(((values >= self._start) & (values <= self._end)).sum()) / values.size


class TensorAllZeroWatchpoint(Watchpoint):
    """At least this percentage of the elements is zero."""

    def __init__(self, tensors: Tensors, zero_percentage_ge: float) -> None:
        super().__init__(
            tensors, zero_percentage_ge=self._percentage("zero_percentage_ge", zero_percentage_ge)
        )

    def measure(self, tensor: DumpTensor, quantity: str) -> float:
        return 100 * tensor.stat("zero_count") / tensor.stat("count")


class TensorOverflowWatchpoint(Watchpoint):
    """The tensor holds NaN or Inf."""

    accepts_nonfinite: ClassVar[bool] = True

    def __init__(self, tensors: Tensors) -> None:
        super().__init__(tensors, nan_count_gt=0, inf_count_gt=0)
        self.parameters = {}


class OperatorOverflowWatchpoint(TensorOverflowWatchpoint):
    """Finite inputs and weights gave an output with NaN or Inf. It watches outputs only."""

    _outputs_only: ClassVar[bool] = True

    def measure(self, tensor: DumpTensor, quantity: str) -> float:
        count = tensor.stat(quantity)
        if count and all(math.isfinite(cause.stat("abs_max")) for cause in tensor._causes()):
            return count
        return 0


class TensorUnchangedWatchpoint(Watchpoint):
    """Every element is within `atol + rtol * abs(previous)` of its value one step earlier."""

    def __init__(self, tensors: Tensors, rtol: float = 1e-5, atol: float = 1e-8) -> None:
        super().__init__(tensors, changed_elements_le=0)
        self.parameters = {}
        self._rtol, self._atol = self._setting("rtol", rtol, 0), self._setting("atol", atol, 0)

    def measure(self, tensor: DumpTensor, quantity: str) -> float:
        previous = _previous(tensor)
        if change := _recorded_change(tensor, previous):
            # Statistics tell only whether any element changed, and that is all the rule asks.
            mean, largest = change
            smallest_previous = max(previous.stat("min"), -previous.stat("max"), 0)
            if largest <= self._tolerance(smallest_previous):
                return 0
            if largest > self._tolerance(previous.stat("abs_max")):
                return 1
            if mean > self._tolerance(previous.stat("abs_mean")):
                return 1
        now, before = self.values(tensor), self.values(previous)
        if now.shape != before.shape:
            return now.size
        return int((abs(now - before) > self._tolerance(abs(before))).sum())

    def _tolerance(self, magnitude: Any) -> Any:
        return self._atol + self._rtol * magnitude


class _ChangeWatchpoint(Watchpoint):
    def __init__(self, tensors: Tensors, epsilon: float, **thresholds: float) -> None:
        super().__init__(tensors, **thresholds)
        self._epsilon = self._setting("epsilon", epsilon, 0)

    def measure(self, tensor: DumpTensor, quantity: str) -> float:
        previous = _previous(tensor)
        if change := _recorded_change(tensor, previous):
            mean, _ = change
        else:
            now, before = self.values(tensor), self.values(previous)
            if now.shape != before.shape:
                raise CannotCheck(NO_PREVIOUS_STEP)
            mean = float(abs(now - before).mean())
        scale = previous.stat("abs_mean") + self._epsilon
        if not scale:
            return math.inf if mean else 0.0
        return mean / scale


class TensorChangeAboveThresholdWatchpoint(_ChangeWatchpoint):
    """mean(abs(x - previous)) / (mean(abs(previous)) + epsilon) is above the threshold."""

    def __init__(
        self, tensors: Tensors, abs_mean_update_ratio_gt: float, epsilon: float = 1e-9
    ) -> None:
        super().__init__(tensors, epsilon, abs_mean_update_ratio_gt=abs_mean_update_ratio_gt)


class TensorChangeBelowThresholdWatchpoint(_ChangeWatchpoint):
    """mean(abs(x - previous)) / (mean(abs(previous)) + epsilon) is below the threshold."""

    def __init__(
        self, tensors: Tensors, abs_mean_update_ratio_lt: float, epsilon: float = 1e-9
    ) -> None:
        super().__init__(tensors, epsilon, abs_mean_update_ratio_lt=abs_mean_update_ratio_lt)


def _previous(tensor: DumpTensor) -> DumpTensor:
    previous = tensor._earlier()
    if previous is None:
        raise CannotCheck(NO_PREVIOUS_STEP)
    require_finite(previous)
    return previous


def _recorded_change(tensor: DumpTensor, previous: DumpTensor) -> tuple[float, float] | None:
    """The mean and the largest magnitude of a parameter's change, if statistics tell them.

    They do not if something other than the optimizer, such as a clamp after its step, also
    changed the parameter. Kept values are exact, so they are preferred.
    """
    if tensor._about.role != "weight" or (tensor._is_kept() and previous._is_kept()):
        return None
    update = tensor._earlier("update")
    if update is None or update.stat("abs_max") == 0:
        return (0.0, 0.0) if (tensor._row == previous._row).all() else None
    slack = _ROUNDING * (previous.stat("abs_max") + update.stat("abs_max"))
    is_explained = abs(tensor.stat("mean") - previous.stat("mean") - update.stat("mean")) <= slack
    for name in ("min", "max"):
        is_explained &= (
            abs(tensor.stat(name) - previous.stat(name)) <= update.stat("abs_max") + slack
        )
    return (update.stat("abs_mean"), update.stat("abs_max")) if is_explained else None
