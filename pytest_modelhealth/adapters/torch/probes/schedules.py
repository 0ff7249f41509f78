"""Whether a learning rate that has been 0 so far is ever going to rise."""

from __future__ import annotations

import copy
import gc
import warnings
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from pytest_modelhealth.checks.kinds.not_updated import ZeroRate

STEPS_AHEAD = 10_000


def look_ahead(parameters: Collection[int]) -> Iterator[ZeroRate]:
    """Step a copy of each scheduler that drives one of these parameters, given by their ids."""
    schedulers = [one for one in gc.get_objects() if issubclass(type(one), LRScheduler)]
    parts = {id(part) for one in schedulers for part in getattr(one, "_schedulers", ())}
    for scheduler in schedulers:
        groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", ())
        drives = any(id(tensor) in parameters for group in groups for tensor in group["params"])
        if drives and id(scheduler) not in parts:
            yield ZeroRate(rises=_rises(scheduler))


def _rises(scheduler: Any) -> bool:
    if isinstance(scheduler, ReduceLROnPlateau):
        return False
    groups = [group | {"lr": float(group["lr"])} for group in scheduler.optimizer.param_groups]
    scheduler = _copied(scheduler, SimpleNamespace(param_groups=groups, step=None))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(STEPS_AHEAD):
            if any(group["lr"] for group in groups):
                return True
            scheduler.step()
    return False


def _copied(scheduler: Any, optimizer: SimpleNamespace) -> Any:
    """A deep copy would also copy a model whose method gives the factor."""
    scheduler = copy.copy(scheduler)
    scheduler.optimizer = optimizer
    if hasattr(scheduler, "_schedulers"):
        scheduler._schedulers = [_copied(one, optimizer) for one in scheduler._schedulers]
    return scheduler
