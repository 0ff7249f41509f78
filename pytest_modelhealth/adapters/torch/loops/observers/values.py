"""Tells the gate's recorder of a user's loop."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from pytest_modelhealth.adapters.torch.loops.discovery import modules_within_reach
from pytest_modelhealth.adapters.torch.loops.hooks import probing
from pytest_modelhealth.adapters.torch.loops.observer import Loop, Observer, OuterCall
from pytest_modelhealth.adapters.torch.probes.values import ValueRecorder


class Sketching(Observer):
    kinds = ()

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        plan = loop.options.sketching
        self._values = None if plan is None else ValueRecorder(plan)
        self._roots: set[str] = set()
        self._loss: float | None = None

    def call_begins(self, call: OuterCall) -> None:
        if self._values and call.has_gradients:
            layout = call.model.layout
            if layout.root not in self._roots and not layout.is_sharded:
                self._roots.add(layout.root)
                self._values.follow_copies(layout.model, modules_within_reach())
            with probing(layout):
                self._values.call_begins(layout, call.layer, call.args, call.kwargs)

    def call_done(self, call: OuterCall, output: Any) -> None:
        if self._values and call.has_gradients:
            self._values.call_done(output)

    def backward_done(self, roots: list[Tensor]) -> None:
        for root in (one for one in roots if self._values and one.numel() == 1):
            scaler = self.loop.scaler()
            loss = root.item().real / (scaler.get_scale() if scaler else 1.0)
            self._loss = (self._loss or 0.0) + loss

    def before_update(self, optimizer: Optimizer) -> None:
        if self._values:
            self._values.before_update(optimizer)

    def after_update(self, optimizer: Optimizer, *, was_skipped: bool) -> None:
        if self._values and was_skipped:
            self._values.discard_step()
        elif self._values:
            self._values.after_update(self._loss)
        self._loss = None

    def finish(self) -> None:
        if self._values:
            self._values.finish()
