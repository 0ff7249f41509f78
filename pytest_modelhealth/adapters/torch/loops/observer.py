"""How a check follows a user's loop. Any subclass in a file of `observers/` is told of it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from pytest_modelhealth.adapters.tensors.modes import unobserved
from pytest_modelhealth.adapters.torch.layout import Layer, Layout
from pytest_modelhealth.adapters.torch.loops.optimizers import OptimizerInfo, Optimizers
from pytest_modelhealth.adapters.torch.probes.subject import Subject
from pytest_modelhealth.checks.mistakes import Mistake
from pytest_modelhealth.spec.options import Options


class Model(Protocol):
    """What an observer may read of a recorded model."""

    layout: Layout
    subject: Subject
    holders: list[OptimizerInfo]

    @property
    def is_listening(self) -> bool: ...


@dataclass(frozen=True, eq=False)
class OuterCall:
    """The program calls a recorded model, or one of its layers, in any mode."""

    model: Model
    layer: Layer
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    has_gradients: bool


@dataclass(frozen=True)
class Loop:
    """What the session knows. The list is live, and is not empty while an observer is told."""

    models: Sequence[Model]
    options: Options
    optimizers: Optimizers
    here: Callable[[], str | None]  # the user's line that is running
    scaler: Callable[[], torch.amp.GradScaler | None]  # that of the latest backward pass
    step: Callable[[], int]  # of the latest recorded update
    is_cut_short: Callable[[], bool]  # whether we are stopping the program

    @property
    def is_recording(self) -> bool:
        return any(one.is_listening for one in self.models)

    @property
    def log(self) -> Subject:
        return self.models[0].subject


class Observer:
    """Events come only during recorded steps. An observer changes nothing, and draws no number."""

    kinds: ClassVar[tuple[str, ...]]  # skipped if it raises. It runs if one is wanted, or has none

    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.window = ExitStack()  # for a function mode: it is closed when the recording pauses
        self.reported: set[tuple[str, str]] = set()

    def report(
        self, what: str, location: str | None, layer: str = "optimizer", **numbers: float
    ) -> None:
        """Only the first of each sort in a layer is kept."""
        if (what, layer) not in self.reported:
            self.reported.add((what, layer))
            step = self.loop.step()
            mistake = Mistake(what=what, layer=layer, step=step, location=location, numbers=numbers)
            self.loop.log.note(Mistake, [mistake])

    def guarded(self, look: Callable[..., None], *args: Any) -> None:
        """For what a patch or a mode sees, outside the events."""
        if self.loop.is_recording:
            with unobserved(), self.loop.log.measuring(*self.kinds):
                look(*args)

    def patches(self) -> Iterable[AbstractContextManager[Any]]:
        """Its own, for the whole session. They are taken off while compiled code runs."""
        return ()

    def call_begins(self, call: OuterCall) -> None: ...

    def call_done(self, call: OuterCall, output: Any) -> None: ...

    def backward_begins(self, roots: list[Tensor]) -> None: ...

    def backward_done(self, roots: list[Tensor]) -> None: ...

    def before_update(self, optimizer: Optimizer) -> None: ...

    def after_update(self, optimizer: Optimizer, *, was_skipped: bool) -> None:
        """A loss scaler skips a step whose gradients overflow."""

    def finish(self) -> None:
        """Write the facts to `loop.log`. Torch is unpatched, and the last probes are yet to run."""


Event = Callable[[Observer], None]


class Observers:
    def __init__(self, loop: Loop, package: ModuleType) -> None:
        for module in iter_modules(package.__path__):
            import_module(f"{package.__name__}.{module.name}")
        classes = sorted(Observer.__subclasses__(), key=lambda cls: cls.__name__)
        self._loop = loop
        checks = loop.options.checks
        wanted = (c for c in classes if checks is None or not c.kinds or {*checks} & {*c.kinds})
        self._all = [cls(loop) for cls in wanted]

    def patches(self) -> Iterable[AbstractContextManager[Any]]:
        return (patch for one in self._all for patch in one.patches())

    def tell(self, event: Event) -> None:
        if self._loop.is_recording:
            self._each(event)

    def pause(self) -> None:
        for one in self._all:
            one.window.close()

    def finish(self) -> None:
        self._each(lambda one: one.finish())

    def _each(self, event: Event) -> None:
        with unobserved():
            for one in self._all:
                with self._loop.log.measuring(*one.kinds):
                    event(one)
