"""What the training loop and the probes need of a bare model or of a spaCy component."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Protocol


class Objective(Protocol):
    model: Any  # the Thinc model, initialised
    title: str
    inputs: Any
    is_fresh: bool  # its weights were drawn for this run, so they are not trained ones
    frozen: Collection[Any]  # layers that are not trained
    loss_facts: dict[str, Any]  # of the latest pass, as the "losses" probe has them

    def learn(self) -> float:
        """One forward and backward pass. Returns the loss."""

    def forward(self, inputs: Any) -> None:
        """One pass in eval mode, for a listener to see."""

    def prediction(self) -> Any: ...

    def optimizer(self) -> Any | None:
        """The one that its config names."""
