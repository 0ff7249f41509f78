"""What probes saw, as typed records. In a header each class has a table of plain mappings.

The facts here serve several checks. One that serves a single check lies in that check's file.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, TypeVar

from pytest_modelhealth.dump.disk.schema import SchemaError, decode
from pytest_modelhealth.dump.records import Header, Parameter
from pytest_modelhealth.errors import ModelHealthError

F = TypeVar("F", bound="Fact")


@dataclass(frozen=True, kw_only=True)
class Fact:
    """Field names are the keys on disk, so they stay. A new field needs a default."""

    table: ClassVar[str]
    about: ClassVar[str] = "what it needs"  # completes "the run did not measure"

    @classmethod
    def key(cls) -> str:
        """Its entry in `Header.measured`."""
        return cls.table

    @classmethod
    def stored(cls, header: Header) -> list[dict[str, Any]]:
        return header.probes.get(cls.table, [])


def read_facts(header: Header, cls: type[F]) -> list[F]:
    try:
        return [decode(cls, row) for row in cls.stored(header)]
    except SchemaError as error:
        raise ModelHealthError(f"The dump's table {cls.table!r} is damaged: {error}.") from None


def write_facts(header: Header, cls: type[F], *facts: F) -> None:
    """With no facts, this says that they were looked for and that there are none."""
    if facts:
        header.probes.setdefault(cls.table, []).extend(map(_plain, facts))
    if cls.key() not in (measured := header.measured or []):
        header.measured = [*measured, cls.key()]
    header.revision += 1


def was_measured(header: Header, cls: type[Fact]) -> bool:
    """A dump that does not list what it measured has measured all that it did not skip."""
    return header.measured is None or cls.key() in header.measured


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if hasattr(value, "__dataclass_fields__"):
        return {name: _plain(one) for name, one in vars(value).items()}
    return value


@dataclass(frozen=True, kw_only=True)
class Site:
    """A call inside a layer."""

    layer: str
    location: str | None = None
    operation: str | None = None


@dataclass(frozen=True, kw_only=True)
class Definitions(Fact):
    """Where the user's functions of these names are written."""

    table = "definitions"
    optimizer: str | None = None
    loss: str | None = None


@dataclass(frozen=True, kw_only=True)
class LargeInputs(Fact):
    """The inputs were made large on purpose."""

    table = "magnified"


@dataclass(frozen=True, kw_only=True)
class FirstBatch(Fact):
    """What makes a batch too poor to judge by."""

    table = "batch"
    constant: bool = False
    samples_equal: bool = False
    one_position: bool = False


@dataclass(frozen=True, kw_only=True)
class EmptyStep(Fact):
    """An optimizer of the user's loop that met no gradient in any of its steps."""

    table = "cleared"
    optimizer: int
    location: str | None


@dataclass(frozen=True, kw_only=True)
class Unstepped(Fact):
    """Trainable parameters that no recorded step of the user's loop speaks of."""

    table = "unstepped"
    parameters: list[str]
    has_gradient: bool
    other_steps: int


def recorded_parameters(header: Header) -> dict[str, Parameter]:
    """One of which no step speaks counts as frozen, in every check, assertion and baseline."""
    names = (name for fact in read_facts(header, Unstepped) for name in fact.parameters)
    parameters = header.parameters
    return parameters | {name: replace(parameters[name], trainable=False) for name in names}


@dataclass(frozen=True, kw_only=True)
class Units(Fact):
    """One activation call in the first step."""

    table = "units"
    about = "the activation calls"
    layer: str
    location: str | None
    function: str
    family: str  # "dead", "saturated" or "one-hot": the fault that such a function can have
    sources: list[str]  # the layers that feed it
    units: int
    count: float  # of rows for "dead" and "one-hot", else of values
    share: float  # that has the fault
    share_at_unit_scale: float = 0.0  # the same, had the layer's input been of size 1
    peak_mean: float = 0.0  # over units, of the largest input less the point where a unit is off
    peak_spread: float = 0.0
    is_surrogate: bool = False  # a hard threshold gives the value, and this only the gradient


@dataclass(frozen=True, kw_only=True)
class BoundedCall:
    """A softmax, sigmoid, tanh or ReLU whose values a tensor holds."""

    function: str
    layer: str
    location: str | None


@dataclass(frozen=True, kw_only=True)
class LossCall(Fact):
    """What a loss function was given in the first step. Most fields apply to some losses only."""

    table = "losses"
    about = "the calls of the loss"
    function: str
    layer: str
    location: str | None
    sources: list[str]
    squashes: list[BoundedCall] = field(default_factory=list)  # the latest first
    value: float | None = None
    rows: int = 0
    chance: float | None = None  # the cross-entropy of a blind guess
    target_square: float | None = None  # the squared error of guessing 0
    handicap: float = 0.0  # how far the right class lies below the others, in standard deviations
    classes: int | None = None
    reduced: bool = True
    swapped: bool = False
    reshaped: list[list[int]] | None = None  # the scores' shape before and after a reshape
    broadcast: list[list[int]] | None = None  # the shapes of prediction and target
    targets: list[float] | None = None  # their least and largest
    min: float | None = None  # of the scores
    max: float | None = None
    sum_error: float | None = None  # how far a row of scores is from summing to 1
    log_sum_error: float = 0.0
    target_sum_error: float = 0.0  # the same for soft targets, along the class axis
    target_last_axis_error: float = 1.0

    @property
    def over_chance(self) -> float | None:
        """The value over that of a model that knows nothing."""
        chance = self.chance_level
        return None if self.value is None or not chance else self.value / chance

    @property
    def chance_level(self) -> float:
        return max(self.target_square or 0.0, 1.0) if self.chance is None else self.chance
