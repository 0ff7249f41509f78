"""The layers of a model that is in memory, for the debugger and for `modelhealth debug`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from numpy.typing import NDArray

from pytest_modelhealth.adapters.frameworks import is_thincs


class LiveLayer(Protocol):
    @property
    def paths(self) -> list[str]:
        """Its names in the dump. Thinc's chains and adapters have none."""

    @property
    def kind(self) -> str: ...

    @property
    def forward(self) -> Any:
        """The function that computes its output."""

    @property
    def is_stock(self) -> bool:
        """Whether that function is the framework's rather than the user's."""

    def dimensions(self) -> dict[str, Any]: ...

    def attributes(self) -> dict[str, Any]: ...

    def parameters(self) -> dict[str, NDArray[Any] | None]:
        """None stands for one that is not made yet."""

    def gradients(self) -> dict[str, NDArray[Any] | None]: ...

    def watched(
        self, enter: Callable[[], None], leave: Callable[[], None]
    ) -> AbstractContextManager[None]:
        """Inside, each call of the layer is announced."""


def live_layers(model: Any, component: str | None = None) -> list[LiveLayer]:
    """In the order of Thinc's `walk()`, or of torch's `modules()`."""
    if is_thincs(model):
        from pytest_modelhealth.adapters.thinc.live import thinc_layers

        return list(thinc_layers(model, component))
    from pytest_modelhealth.adapters.torch.live import torch_layers

    return list(torch_layers(model))
