"""What one forward pass gave, and on request every call that it made."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from numpy.typing import NDArray

Array = NDArray[Any]


class Chance(Enum):
    """The part that a call's result plays in a random draw."""

    UNIFORM = auto()  # numbers from 0 to 1, as drawn
    THRESHOLD = auto()  # such numbers, rounded or compared
    MASK = auto()  # keep or drop, as dropout draws it
    NOISE = auto()  # the data, with Gaussian noise of a fixed size on it


class Sketch(NamedTuple):
    size: int
    rms: float
    projections: tuple[float, ...]  # on random directions, each about as large as the RMS


@dataclass(eq=False)
class Event:
    """One output of one call. In a trace of layers, the operation is one of `difference.ROLES`."""

    operation: str
    layer: str
    location: str | None
    key: tuple[str, str, int]  # pairs it with the same call of another pass
    parents: list[Event] = field(default_factory=list)
    shape: tuple[int, ...] | None = None
    reads_input: bool = True
    value: Array | None = None
    sketch: Sketch | None = None  # in the place of the value
    epsilon: float = 0.0  # of the dtype that the value had in the framework
    chance: Chance | None = None
    left_framework: bool = False  # as a number or an array, which may steer later calls

    @classmethod
    def of(cls, role: str, layer: str, value: Array | Sketch | None, number: int = 0) -> Event:
        """For a trace of layers. `number` tells the calls of one layer apart."""
        event = cls(role, layer, None, (layer, role, number))
        if isinstance(value, Sketch):
            event.sketch = value
        elif value is not None:
            event.value, event.shape = value, value.shape
        return event

    def site(self) -> dict[str, Any]:
        return {"layer": self.layer, "location": self.location, "operation": self.operation}


@dataclass
class Trace:
    outputs: list[Array]  # the floating-point ones, the prediction first
    events: list[Event] = field(default_factory=list)  # in running order, if it was traced
    results: list[Event] = field(default_factory=list)  # the event behind each output
    draws: bool = False  # it moved a random generator
    draws_unseen: bool = False  # one whose calls are no events, such as numpy's
    keeps_state: bool = True  # it may have left something behind in the model

    @property
    def prediction(self) -> Array:
        return self.outputs[0]

    def forms(self) -> list[tuple[Any, ...]]:
        return [(event.key, event.shape) for event in self.events]


def ancestry(events: Iterable[Event]) -> set[Event]:
    found = set(events)
    waiting = list(found)
    while waiting:
        new = set(waiting.pop().parents) - found
        found |= new
        waiting += new
    return found
