"""A table of layers by steps, made for plain `assert`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, overload

import numpy as np
from numpy.typing import NDArray

from pytest_modelhealth.checks import GATE_KINDS
from pytest_modelhealth.dump.finding import Verdict
from pytest_modelhealth.errors import ArgumentError, ModelHealthError, did_you_mean
from pytest_modelhealth.report.findings import verdict_text
from pytest_modelhealth.report.series import Failure, Table, failure_text, table_text
from pytest_modelhealth.report.text import Style, counted, layer_name, listed, measured, typed

_RELATIONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}


@dataclass(frozen=True)
class Presentation:
    """How a failure is shown: what only the caller of a run knows."""

    style: Style = field(default_factory=Style)
    reproduce: str = ""  # the command
    accept: str = ""  # how to accept the gate's findings


@dataclass(frozen=True)
class Context:
    """Shared by a `Health` and its series."""

    verdict: Verdict
    inferred: Mapping[str, str]
    presentation: Presentation

    @property
    def style(self) -> Style:
        return self.presentation.style

    def text(self) -> str:
        parts = [verdict_text(self.verdict, self.inferred, self.style)]
        if any(finding.kind in GATE_KINDS for finding in self.verdict.findings):
            parts.append(self.style.plain(self.presentation.accept))
        if self.presentation.reproduce:
            parts.append(self.style.plain(f"Reproduce: {self.presentation.reproduce}"))
        return "\n".join(filter(None, parts))


class Comparison:
    """True, or an `AssertionError` when its truth is asked: `not` cannot turn it into a pass."""

    def __init__(self, outcome: Failure, context: Context, remark: str) -> None:
        self._outcome = outcome
        self._remark = remark
        self._context = context

    def __bool__(self) -> bool:
        __tracebackhide__ = True
        if self._outcome.failing.any():
            style = self._context.style
            table = f"{failure_text(self._outcome, style)}\n{style.plain(self._remark)}".rstrip()
            parts = [table, self._context.text()]
            raise AssertionError("\n\n".join(filter(None, parts)))
        return True

    def __eq__(self, other: object) -> bool:
        __tracebackhide__ = True
        return bool(self) == other

    def __repr__(self) -> str:
        return f"<{self._outcome.claim} {'fails' if self._outcome.failing.any() else 'holds'}>"


class _NaN(float):
    """`max`, `min`, `all` and `not any` would pass over a plain NaN."""

    def _fail(self, *_: object) -> NoReturn:
        __tracebackhide__ = True
        raise AssertionError("The series holds NaN, which fails every comparison.")

    __lt__ = __le__ = __gt__ = __ge__ = __bool__ = _fail


class Series:
    """Layers by steps. A comparison must hold in every measured cell, and NaN fails them all."""

    # Makes numpy leave `np.float64(1) < series` to our reflected method.
    __array_ufunc__ = None

    def __init__(self, table: Table, context: Context, remark: str = "") -> None:
        self._table = table
        self._remark = remark  # said under a failure's table
        self._context = context

    @property
    def layers(self) -> tuple[str, ...]:
        return self._table.layers

    @property
    def steps(self) -> tuple[int, ...]:
        return self._table.steps

    def min(self) -> float:
        return float(self._cells().min())

    def max(self) -> float:
        return float(self._cells().max())

    def spread(self) -> float:
        """The largest value over the smallest."""
        if self.min() < 0:
            raise ArgumentError(
                f"{self._table.name} has negative values, so max / min says nothing. "
                "Use abs(series).spread()."
            )
        with np.errstate(all="ignore"):
            return float(np.divide(self.max(), self.min()))

    def to_numpy(self) -> NDArray[np.float64]:
        """The values, layers by steps. If some cell is absent, this is a masked array."""
        return _masked(self._table.values, self._table.present)

    @overload
    def __getitem__(self, key: str | slice) -> NDArray[np.float64]: ...

    @overload
    def __getitem__(self, key: int) -> float: ...

    def __getitem__(self, key: str | int | slice) -> NDArray[np.float64] | float:
        """A layer's values, one a step. A series of one row also takes a step or a slice."""
        table = self._table
        if isinstance(key, slice) and len(table.layers) == 1:
            if not table.present[0, key].any():
                raise ModelHealthError(f"{table.name} has no measured step in {key}.")
            return self[table.layers[0]][key]
        if isinstance(key, int) and len(table.layers) == 1:
            column = table.steps.index(pick_step(key, table.steps))
            if not table.present[0, column]:
                raise ModelHealthError(f"{table.name} has no measurement at step {key}.")
            return float(table.values[0, column])
        if key not in table.layers:
            advice = did_you_mean(key, table.layers) or " Its `layers` lists the rows."
            raise _UnknownLayerError(f"{table.name} has no row {key!r}.{advice}")
        row = table.layers.index(key)
        return _masked(table.values[row], table.present[row])

    def __contains__(self, layer: object) -> bool:
        if not isinstance(layer, str):
            raise ArgumentError(
                f"`in` asks whether a series has a layer, and {layer!r:.40} names none. "
                f"For its values, compare it: `assert {self._table.name} != {layer!r:.40}`."
            )
        return layer in self._table.layers

    def __iter__(self) -> Iterator[float]:
        """The values of a single row, such as the loss, one a step."""
        if len(self.layers) != 1:
            raise ArgumentError("A series has two axes: use its `layers` or its `to_numpy()`.")
        return (_NaN(one) if math.isnan(one) else float(one) for one in self._cells())

    def __reversed__(self) -> Iterator[float]:
        return reversed(list(self))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._table.values, dtype=dtype)

    def __float__(self) -> float:
        cells = self._cells()
        if cells.size != 1:
            raise ArgumentError(
                f"{self._table.name} has {cells.size} values, not one. "
                "Select one layer and one step, or use min() or max()."
            )
        return float(cells[0])

    def __bool__(self) -> NoReturn:
        raise ArgumentError(
            f"A series is neither true nor false. Compare it: `assert {self._table.name} > 0`."
        )

    def __lt__(self, other: Any) -> Comparison:
        return self._compare("<", other)

    def __le__(self, other: Any) -> Comparison:
        return self._compare("<=", other)

    def __gt__(self, other: Any) -> Comparison:
        return self._compare(">", other)

    def __ge__(self, other: Any) -> Comparison:
        return self._compare(">=", other)

    def __eq__(self, other: Any) -> Comparison:  # type: ignore[override]
        return self._compare("==", other)

    def __ne__(self, other: Any) -> Comparison:  # type: ignore[override]
        return self._compare("!=", other)

    def __truediv__(self, other: Any) -> Series:
        return self._combine("/", operator.truediv, *self._beside(other))

    def __rtruediv__(self, other: Any) -> Series:
        return self._combine("/", operator.truediv, *reversed(self._beside(other)))

    def __mul__(self, other: Any) -> Series:
        return self._combine("*", operator.mul, *self._beside(other))

    __rmul__ = __mul__

    def __abs__(self) -> Series:
        table = self._table
        magnitudes = replace(table, name=f"abs({table.name})", values=np.abs(table.values))
        return Series(magnitudes, self._context, self._remark)

    def __str__(self) -> str:
        return table_text(self._table, self._context.style)

    def __repr__(self) -> str:
        size = f"{counted(len(self.layers), 'layer')} by {counted(len(self.steps), 'step')}"
        extent = f"{measured(self.min(), 2)} to {measured(self.max(), 2)}"
        return f"<Series {self._table.name}: {size}, {extent}>"

    def _cells(self) -> NDArray[np.float64]:
        return self._table.values[self._table.present]

    def _beside(self, other: Any) -> tuple[Table, Table]:
        if isinstance(other, Series):
            return aligned(self._table, other._table)
        return self._table, constant(other, self._table)

    def _compare(self, sign: str, other: Any) -> Comparison:
        relation = _RELATIONS[sign]
        if sign in ("==", "!=") and hasattr(other, "expected") and hasattr(other, "nan_ok"):
            name = f"{other}".replace("±", "+/-")
            left, right = self._table, replace(constant(other.expected, self._table), name=name)
            holds = _near(left.values, right.values, other) == (sign == "==")
        else:
            left, right = self._beside(other)
            holds = relation(left.values, right.values)
        failing = left.present & (~holds | np.isnan(left.values) | np.isnan(right.values))
        claim = f"{left.name} {sign} {right.name}"
        return Comparison(Failure(left, claim, right.values, failing), self._context, self._remark)

    def _combine(self, sign: str, apply: Callable[..., Any], left: Table, right: Table) -> Series:
        with np.errstate(all="ignore"):
            values = np.where(left.present, apply(left.values, right.values), np.nan)
        name = f"{left.name} {sign} {right.name}"
        return Series(replace(left, name=name, values=values), self._context, self._remark)


class _UnknownLayerError(ModelHealthError, KeyError):
    __str__ = ModelHealthError.__str__  # KeyError would quote the message


def pick_step(step: Any, steps: tuple[int, ...]) -> int:
    """A recorded step by its number, or counted from the end."""
    if isinstance(step, bool) or not isinstance(step, int | np.integer):
        raise ArgumentError(f"step must be a whole number or a list of them, not {step!r:.80}.")
    if -len(steps) <= step < 0:
        return steps[step]
    if step not in steps:
        have = ", ".join(map(str, steps if len(steps) <= 8 else (*steps[:4], "...", steps[-1])))
        raise ModelHealthError(f"Step {step} was not recorded. The steps are {have}.")
    return int(step)


def _near(values: NDArray[np.float64], expected: NDArray[np.float64], approx: Any) -> Any:
    """Each cell against a `pytest.approx`, which decides for itself what is near enough."""
    alone = copy(approx)
    shape = np.shape(approx.expected)

    def is_near(value: float, wanted: float) -> bool:
        alone.expected = np.full(shape, wanted) if shape else wanted
        return bool(alone == (np.full(shape, value) if shape else value))

    return np.vectorize(is_near)(values, expected)


def _masked(values: NDArray[np.float64], present: NDArray[np.bool_]) -> NDArray[np.float64]:
    if present.all():
        return values.copy()
    return np.ma.masked_array(values, ~present, copy=True, fill_value=np.nan)


def constant(value: Any, like: Table) -> Table:
    """A number, or an array that broadcasts, in the shape of `like`."""
    try:
        numbers = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
        values = np.broadcast_to(numbers.astype(np.float64, casting="same_kind"), like.values.shape)
    except (TypeError, ValueError):
        raise ArgumentError(
            f"{like.name} goes with a number, one number for each of its {len(like.steps)} steps, "
            f"or another series, not with {value!r:.80}."
        ) from None
    name = typed(float(numbers)) if numbers.ndim == 0 else f"{numbers.tolist()!s:.60}"
    return replace(like, name=name, values=values)


def aligned(left: Table, right: Table) -> tuple[Table, Table]:
    """Both tables over the same layers and steps, present only where both are."""
    layers, steps = _shared_layers(left, right), _shared_steps(left, right)
    one, other = _spread(left, layers, steps), _spread(right, layers, steps)
    present = one.present & other.present
    if not present.any():
        raise ModelHealthError(f"{left.name} and {right.name} have no measured cell in common.")
    return replace(one, present=present), replace(other, present=present)


def _shared_layers(left: Table, right: Table) -> tuple[str, ...]:
    on_left, on_right = {*left.layers, *left.unmeasured}, {*right.layers, *right.unmeasured}
    if on_left == on_right:
        measured = set(right.layers)
        return tuple(layer for layer in left.layers if layer in measured)
    if len(right.layers) == 1 or len(left.layers) == 1:
        return left.layers if len(right.layers) == 1 else right.layers
    unpaired = listed([layer_name(layer) for layer in sorted(on_left ^ on_right)], 4)
    raise ModelHealthError(
        f"{left.name} and {right.name} cover different layers: only one has {unpaired}. "
        "Select the same layers on both sides, or a single layer on one side."
    )


def _shared_steps(left: Table, right: Table) -> tuple[int, ...]:
    if set(left.steps) == set(right.steps) or len(right.steps) == 1:
        return left.steps
    if len(left.steps) == 1:
        return right.steps
    raise ModelHealthError(
        f"{left.name} has steps {list(left.steps)} and {right.name} has {list(right.steps)}. "
        "Select the same steps on both sides, or a single step on one side."
    )


def _spread(table: Table, layers: tuple[str, ...], steps: tuple[int, ...]) -> Table:
    cells = np.ix_(_positions(table.layers, layers), _positions(table.steps, steps))
    name = table.name
    if len(table.layers) == 1 and table.layers != layers:
        name += f" of {layer_name(table.layers[0])}"
    if len(table.steps) == 1 and table.steps != steps:
        name += f" at step {table.steps[0]}"
    return Table(name, layers, steps, table.values[cells], table.present[cells], table.unmeasured)


def _positions(have: tuple[Any, ...], want: tuple[Any, ...]) -> list[int]:
    index = {label: position for position, label in enumerate(have)}
    return [0 if len(have) == 1 else index[label] for label in want]
