"""Running one watchpoint over a dump."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from pytest_modelhealth.dump.names import glob_matches, is_exclusion, leaves_out, lineage
from pytest_modelhealth.dump.records import Record, Tensor
from pytest_modelhealth.dump.views import DumpTensor, RankView
from pytest_modelhealth.errors import ArgumentError, ModelHealthError, did_you_mean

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
_NAMED_LAYERS = 6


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


class _Dump(Protocol):
    _records: list[Record]

    def _select(
        self, name_if_chosen: Callable[[RankView, Tensor], str | None]
    ) -> Iterator[DumpTensor]: ...


@dataclass
class Outcome:
    hits: list[WatchpointHit] = field(default_factory=list)
    checked: set[tuple[int, int]] = field(default_factory=set)  # rank and id, in any step


def check_watchpoint(dump: _Dump, watchpoint: Watchpoint, no_value_hits: bool) -> Outcome:
    outcome, firsts = Outcome(), []
    for tensor, by_glob in _watched(dump, watchpoint):
        try:
            hit = WatchpointHit(watchpoint, tensor, watchpoint._crossings(tensor))
        except CannotCheck as error:
            hit = WatchpointHit(watchpoint, tensor, error_code=error.error_code)
        if hit.error_code != NO_PREVIOUS_STEP:
            outcome.checked.add((tensor.rank, tensor._id))
        if hit.error_code == NO_PREVIOUS_STEP and by_glob:
            firsts.append(hit)
        elif hit.error_code or hit._crossings:
            outcome.hits.append(hit)
    # A glob asks for no step in particular, so a first step counts only if nothing followed it.
    outcome.hits += [h for h in firsts if (h.tensor.rank, h.tensor._id) not in outcome.checked]
    if not no_value_hits:
        _require_values(watchpoint, outcome.hits)
    if watchpoint._outputs_only:
        outcome.hits = _innermost(outcome.hits)
    return outcome


def _watched(dump: _Dump, watchpoint: Watchpoint) -> Iterator[tuple[DumpTensor, bool]]:
    """Each watched tensor once, and whether a glob chose it."""
    listed = [one for one in watchpoint.tensors if isinstance(one, DumpTensor)]
    globs = [one for one in watchpoint.tensors if not isinstance(one, DumpTensor)]
    if watchpoint._outputs_only:
        listed = [tensor for tensor in listed if tensor._about.role == "output"]
        globs = [f"{g}:output" if isinstance(g, str) and ":" not in g else g for g in globs]
        if not listed and not globs:
            raise ModelHealthError(f"{watchpoint!r} watches outputs, and was given none.")
    for tensor in dict.fromkeys(listed):
        yield tensor, False
    exclusions = list(filter(is_exclusion, globs))
    globs = [one for one in globs if not is_exclusion(one)] or ([] if listed else globs[:1])
    for position, glob in enumerate(globs):
        is_empty = True
        for tensor in _matching(dump, glob, watchpoint._outputs_only):
            if any(_is_left_out(one, tensor) for one in exclusions):
                continue
            is_empty = False
            if not any(_name_matching(g, tensor._view, tensor._about) for g in globs[:position]):
                yield tensor, True
        if is_empty:
            raise _no_match(dump, watchpoint, glob)


def _is_left_out(exclusion: str, tensor: DumpTensor) -> bool:
    """A `!` glob with no suffix takes away every tensor of its layers."""
    path, _, suffix = exclusion.partition(":")
    about = tensor._about
    return leaves_out(path, about.owner) and fnmatchcase(about.role, suffix or "*")


def _matching(dump: _Dump, glob: Any, outputs_only: bool) -> Iterator[DumpTensor]:
    def name_if_chosen(view: RankView, tensor: Tensor) -> str | None:
        if outputs_only and tensor.role != "output":
            return None
        return _name_matching(glob, view, tensor)

    return dump._select(name_if_chosen)


def _name_matching(glob: str | re.Pattern[str], view: RankView, tensor: Tensor) -> str | None:
    """A glob matches a `:suffix`, or a plain call's `()`, only where it spells one."""
    names = view.names_of(tensor)
    if isinstance(glob, re.Pattern):
        return next(filter(glob.search, names), None)
    path, colon, suffix = glob.rpartition(":") if ":" in glob else (glob, "", "")
    if tensor.role == "weight":
        return None if colon else next((n for n in names if glob_matches(path, n)), None)
    if not fnmatchcase(tensor.role, suffix) or ("(" not in path and view.node_of(tensor).is_call):
        return None
    return next((n for n in names if glob_matches(path, n.rpartition(":")[0])), None)


def _no_match(dump: _Dump, watchpoint: Watchpoint, glob: Any) -> ModelHealthError:
    names = dict.fromkeys(tensor.name for tensor in dump._records[0].header.tensors)
    return ModelHealthError(
        f"{watchpoint!r} has no tensors to watch: {glob!r} matches none that was recorded."
        f"{did_you_mean(glob, names)} A glob picks parameters, as in '**.weight', unless it spells "
        "a suffix, as in '**.weight:grad' or '**:output'."
    )


def _require_values(watchpoint: Watchpoint, found: list[WatchpointHit]) -> None:
    lacking = [hit.tensor for hit in found if hit.error_code & NO_VALUE]
    if not lacking:
        return
    layers = list(dict.fromkeys(map(keep_glob, lacking)))
    is_all = "**" in layers or len(layers) > _NAMED_LAYERS
    keep = "**" if is_all else layers[0] if len(layers) == 1 else layers
    others = len({tensor.name for tensor in lacking}) - 1
    raise ModelHealthError(
        f"{watchpoint!r} needs the values of {lacking[0].name}"
        f"{f' and {others} more' if others else ''}, which were not kept. "
        f"Record with keep={keep!r}, or mark the modules with set_dump()."
    )


def _innermost(found: list[WatchpointHit]) -> list[WatchpointHit]:
    """Without the containers that only pass on the overflow of a watched module inside them."""
    around = {
        (hit.tensor.rank, hit.tensor.iteration, ancestor)
        for hit in found
        for ancestor in list(lineage(hit.tensor.node.name))[1:]
    }
    return [
        h for h in found if (h.tensor.rank, h.tensor.iteration, h.tensor.node.name) not in around
    ]
