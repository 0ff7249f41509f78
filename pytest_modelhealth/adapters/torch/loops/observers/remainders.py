"""Which optimizers lose no update to the rounding of half-precision weights."""

from __future__ import annotations

from torch.optim import Optimizer

from pytest_modelhealth.adapters.torch.loops.observer import Loop, Observer
from pytest_modelhealth.adapters.torch.loops.optimizers import OptimizerInfo
from pytest_modelhealth.adapters.torch.masters import keeps_remainder
from pytest_modelhealth.checks.kinds.not_updated import KIND, KeptRemainder


class Remainders(Observer):
    kinds = (KIND,)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._seen: set[OptimizerInfo] = set()

    def after_update(self, optimizer: Optimizer, *, was_skipped: bool) -> None:
        info = self.loop.optimizers.info(optimizer)
        if info.index is not None and not was_skipped and info not in self._seen:
            self._seen.add(info)
            if info.masters.weights or keeps_remainder(optimizer):
                self.loop.log.note(KeptRemainder, [KeptRemainder(optimizer=info.index)])
