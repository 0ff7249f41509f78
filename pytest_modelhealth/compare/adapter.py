"""What a framework must offer, so that a probe is written once for all of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from pytest_modelhealth.compare.distances import Region
from pytest_modelhealth.compare.traces import Array, Event, Trace

# "no_dropout" is eval mode with batch normalisation on the batch's own statistics, as its running
# ones are still untrained after three steps.
Mode = Literal["train", "eval", "no_dropout"]
# "switched_on" gives ordinary values to weights that start silent, such as a zero head.
# "nudged" moves each by one unit in the last place.
Weights = Literal["as_trained", "switched_on", "nudged"]
# "common_future" cuts every sample at one position. "order" gives each sample another's place.
Edit = Literal["other_samples", "future", "common_future", "padding", "order", "data"]
Patch = Callable[[Event], Array | None]  # another value for a call's output, or None to leave it


class CannotProbe(Exception):
    """This model or batch does not allow the probe. The message says why."""


class ModelRaised(CannotProbe):
    """The model's own code raised in a probe's pass. The error is the `__cause__`."""

    def __init__(self, error: str, layer: str = "", location: str | None = None) -> None:
        super().__init__(f"a further pass raised {error}")
        self.error, self.layer, self.location = error, layer, location


@dataclass(frozen=True)
class Variant:
    """An edited batch, and what must not notice the edit."""

    batch: Any
    region: Region | None = None  # of the tensors inside the model
    # Given an output's index and value: the regions of it that must not move.
    protected: Callable[[int, Array], Sequence[Region]] = lambda index, output: ()
    gentler: Sequence[Variant] = ()  # the model is innocent if it ignores any of these instead
    is_inferred: bool = False  # nobody promised that the model ignores this edit


@dataclass(frozen=True)
class UnitWeights:
    """A weight with one row for each of its units."""

    name: str
    axis: int  # of the parameter, along which the units lie
    columns: Callable[[slice], Array]  # copies no more than those


class Adapter(Protocol):
    """One call of a model on its first batch. Nothing done through it outlives the probes."""

    @property
    def uses_batch_statistics(self) -> bool:
        """Whether "no_dropout" differs from "eval"."""

    @property
    def sums_cancel(self) -> bool:
        """Whether the first step had a sum or mean that left only rounding noise."""

    @property
    def name(self) -> str:
        """The path of the layer that is called."""

    @property
    def batch_size(self) -> int: ...

    def forward(
        self,
        batch: Any = None,
        *,
        mode: Mode = "eval",
        weights: Weights = "as_trained",
        seed: int = 0,
        trace: bool = False,
        patch: Patch | None = None,
    ) -> Trace:
        """Run the first batch, or a variant's. Equal seeds draw equal random numbers.

        Passes in a row with one mode and one kind of weights see each other's state.
        """

    def variants(self, edit: Edit, reference: Trace) -> Iterator[Variant]:
        """At least one, or else it raises CannotProbe. `reference` is the unedited pass."""

    def unit_weights(self) -> Iterator[UnitWeights]: ...

    def pushed_gradients(self, names: Sequence[str]) -> Mapping[str, Array]:
        """The gradients of these parameters under a random push on the outputs, with no dropout."""
