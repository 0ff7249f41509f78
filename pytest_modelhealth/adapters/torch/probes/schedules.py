"""Where a schedule is going, such as whether a rate that has been 0 so far will ever rise."""

from __future__ import annotations

import copy
import gc
import warnings
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from pytest_modelhealth.adapters import private
from pytest_modelhealth.checks.kinds.not_updated import ZeroRate

STEPS_AHEAD = 10_000


def look_ahead(parameters: Collection[int]) -> Iterator[ZeroRate]:
    """Step a copy of each scheduler that drives one of these parameters, given by their ids."""
    schedulers = [one for one in gc.get_objects() if issubclass(type(one), LRScheduler)]
    parts = {id(part) for one in schedulers for part in getattr(one, private.SCHEDULER_PARTS, ())}
    for scheduler in schedulers:
        groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
        drives = any(id(tensor) in parameters for group in groups for tensor in group["params"])
        if drives and id(scheduler) not in parts:
            yield ZeroRate(rises=_rises(scheduler))


def _rises(scheduler: Any) -> bool:
    if isinstance(scheduler, ReduceLROnPlateau):
        return False
    return any(rates_ahead(detached(scheduler), STEPS_AHEAD))


def detached(scheduler: Any) -> Any:
    """A copy that drives no real optimizer, and keeps none alive."""
    groups = scheduler.optimizer.param_groups
    groups = [group | {"lr": float(group["lr"]), "params": []} for group in groups]
    return _copied(scheduler, SimpleNamespace(param_groups=groups, step=None))


def rates_ahead(scheduler: Any, steps: int) -> Iterator[float]:
    """The largest rate now and after each further step, as far as the schedule is defined."""
    for _ in range(steps + 1):
        yield max(float(group["lr"]) for group in scheduler.optimizer.param_groups)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                scheduler.step()
        except (ArithmeticError, LookupError, ValueError):
            return


def _copied(scheduler: Any, optimizer: SimpleNamespace) -> Any:
    """A deep copy would also copy a model whose method gives the factor."""
    scheduler = copy.copy(scheduler)
    scheduler.optimizer = optimizer
    if parts := getattr(scheduler, private.SCHEDULER_PARTS, None):
        setattr(scheduler, private.SCHEDULER_PARTS, [_copied(one, optimizer) for one in parts])
    return scheduler
