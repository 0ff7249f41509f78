"""Whether schedules keep time with their optimizers, and whether a rebuilt optimizer carries on."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any
from weakref import ref

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.tensors.unpacking import is_strided
from pytest_modelhealth.adapters.torch.loops import discovery
from pytest_modelhealth.adapters.torch.loops.nesting import ForLoop, enclosing_loops
from pytest_modelhealth.adapters.torch.loops.observer import Loop, Observer
from pytest_modelhealth.adapters.torch.loops.optimizers import OptimizerInfo, parameters_of, sample
from pytest_modelhealth.adapters.torch.loops.patching import family, patched
from pytest_modelhealth.adapters.torch.probes.schedules import detached, rates_ahead
from pytest_modelhealth.checks.kinds.optimizer_misuse import KIND
from pytest_modelhealth.checks.kinds.wrong_mode import TOO_SHORT

FIRST_UPDATES = 8  # of an optimizer, in which the pace of its schedule is read
MOST_AHEAD = 2000  # steps that a copy of a schedule makes
SPENT = 1e-3  # of the highest rate


@dataclass
class _Schedule:
    scheduler: ref[Any]
    location: str | None  # where it was built, and then where it is stepped
    positions: list[int] = field(default_factory=list)  # its count at each update
    has_stepped: bool = False
    depth: float = math.inf  # how many loops it was built in, if that was seen
    start: Any = None  # a copy, as it was at the first update
    loops: list[ForLoop] = field(default_factory=list)  # back then: over batches, over epochs, ...
    rates: list[object] = field(default_factory=list)  # of the updates seen in that epoch


@dataclass
class _Ending:
    """An optimizer after its latest update."""

    info: OptimizerInfo
    settings: object
    has_state: bool
    weights: Tensor
    updates: int
    follows_one_update: bool  # the optimizer before it made no more than that
    schedules: dict[str, int]  # their positions, by their settings


class Schedules(Observer):
    kinds = (KIND,)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._known: dict[int, _Schedule] = {}
        self._depth = 0
        self._rates: dict[OptimizerInfo, set[tuple[float, ...]]] = {}  # at the first updates
        self._latest: dict[OptimizerInfo, _Ending] = {}

    def patches(self) -> Iterator[AbstractContextManager[Any]]:
        for cls in family(LRScheduler):
            if "step" in vars(cls):
                yield patched(cls, "step", self._seeing)

    def _seeing(self, step: Any) -> Any:
        def seen(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not self._depth and isinstance(getattr(scheduler, "optimizer", None), Optimizer):
                one = self._of(scheduler)
                if getattr(scheduler, "last_epoch", 0) < 0:  # building it makes one step
                    one.location, one.depth = self.loop.here(), len(list(enclosing_loops()))
                elif not one.has_stepped:
                    one.location, one.has_stepped = self.loop.here(), True
            self._depth += 1
            try:
                return step(scheduler, *args, **kwargs)
            finally:
                self._depth -= 1

        return seen

    def _of(self, scheduler: Any) -> _Schedule:
        known = self._known.get(id(scheduler))
        if known is None or known.scheduler() is not scheduler:
            known = self._known[id(scheduler)] = _Schedule(ref(scheduler), None)
        return known

    def _alive(self) -> list[tuple[Any, _Schedule]]:
        """Those that are no part of another."""
        pairs = [(s, one) for one in self._known.values() if (s := one.scheduler()) is not None]
        pairs = [
            pair for pair in pairs if hasattr(getattr(pair[0], "optimizer", 0), "param_groups")
        ]
        parts = {id(part) for one, _ in pairs for part in getattr(one, private.SCHEDULER_PARTS, ())}
        return [pair for pair in pairs if id(pair[0]) not in parts]

    def _driving(self, optimizer: Optimizer) -> list[tuple[Any, _Schedule]]:
        """A wrapper has the groups of the optimizer inside it."""
        groups = set(map(id, optimizer.param_groups))
        return [p for p in self._alive() if groups & set(map(id, p[0].optimizer.param_groups))]

    def before_update(self, optimizer: Optimizer) -> None:
        info = self.loop.optimizers.info(optimizer)
        if info not in self._latest:
            if any("initial_lr" in group for group in optimizer.param_groups):
                for scheduler in discovery.within_reach(LRScheduler):
                    self._of(scheduler)
            self._check_restart(optimizer, info)
        if info in self._latest and self._latest[info].updates >= FIRST_UPDATES:
            return
        self._rates.setdefault(info, set()).add(_rates(optimizer))
        for scheduler, one in self._driving(optimizer):
            loops = list(enclosing_loops())
            if not one.positions:
                one.loops = loops
                one.start = detached(scheduler) if _is_foreseeable(scheduler) else None
                if not one.has_stepped and discovery.is_never_stepped(scheduler):
                    self.report("idle schedule", one.location or self.loop.here())
            if loops[1:] == one.loops[1:] and len(one.rates) == len(one.positions):
                one.rates.append(_rates(optimizer))
            one.positions.append(_position(scheduler))

    def after_update(self, optimizer: Optimizer, *, was_skipped: bool) -> None:
        info = self.loop.optimizers.info(optimizer)
        if was_skipped:  # some loops then step the schedule, and some do not
            for _, one in self._driving(optimizer):
                one.positions, one.rates = [], []
        before = self._latest.get(info) or self._replaced_by(info)
        is_own = before is not None and before.info is info
        if before and not is_own:
            del self._latest[before.info]
        self._latest[info] = _Ending(
            info,
            _settings(optimizer),
            _has_state(optimizer),
            _weights(optimizer),
            before.updates + 1 if before and is_own else 1,
            before is not None and not is_own and before.updates == 1,
            self._positions(optimizer),
        )

    def _positions(self, optimizer: Optimizer) -> dict[str, int]:
        return {_describe(one): _position(one) for one, _ in self._driving(optimizer)}

    def _replaced_by(self, info: OptimizerInfo) -> _Ending | None:
        earlier = (one for one in self._latest.values() if one.info.optimizer() is None)
        return next((one for one in earlier if one.info.index == info.index), None)

    def _check_restart(self, optimizer: Optimizer, info: OptimizerInfo) -> None:
        """Weights that were loaded from elsewhere, as for a federated client, start afresh."""
        before = self._replaced_by(info)
        if before is None or not before.weights.equal(_weights(optimizer).to(before.weights)):
            return
        if before.has_state and not _has_state(optimizer):
            is_same = before.settings == _settings(optimizer)
            is_habit = before.follows_one_update and before.updates == 1
            self.report("lost moments" if is_same or is_habit else "new phase", info.location)
            return
        for scheduler, one in self._driving(optimizer):
            was, now = before.schedules.get(_describe(scheduler), -1), _position(scheduler)
            if now < was:
                self.report("restarted schedule", one.location, before=was, now=now)

    def finish(self) -> None:
        for one in self._known.values():
            if len(one.positions) > 1:
                self._check_pace(one)
        is_waiting = any(one.positions and not one.has_stepped for one in self._known.values())
        if is_waiting and self.loop.is_cut_short() and not self.reported:
            self.loop.log.skip(TOO_SHORT, KIND)
        optimizers = [(o, rates) for info, rates in self._rates.items() if (o := info.optimizer())]
        constant = [o for o, rates in optimizers if len(rates) == 1 and not self._driving(o)]
        held = {id(tensor) for one in constant for tensor in parameters_of(one)}
        seen: set[object] = set()
        for scheduler, one in self._alive():
            has_worked = any(one is pair[1] for o, _ in optimizers for pair in self._driving(o))
            is_astray = not held.isdisjoint(map(id, parameters_of(scheduler.optimizer)))
            if is_astray and one.has_stepped and not has_worked:
                self.report("stray schedule", one.location)
            if (key := (type(scheduler), id(scheduler.optimizer))) in seen and constant:
                self.report("double schedule", one.location)
            seen.add(key)

    def _check_pace(self, one: _Schedule) -> None:
        paces = [later - earlier for earlier, later in pairwise(one.positions)]
        if min(paces) > 1:
            self.report("repeated schedule", one.location, times=min(paces))
        batches = len(one.rates)
        if not one.start or len(one.loops) < 2 or batches < 2 or one.positions[0] > MOST_AHEAD:
            return
        inner, outer, *_ = one.loops
        if (epochs := outer.rounds or 0) < 2 or outer.position is None:
            return
        steps, paces = epochs * (inner.rounds or batches), paces[: batches - 1]
        rates = list(rates_ahead(one.start, min(steps + 2, MOST_AHEAD)))
        rates = rates[:1] * one.positions[0] + rates
        if set(paces) == {1} and _end_of(rates) == epochs:
            self.report("fast schedule", one.location, epochs=epochs)
        elif set(paces) == {1} and len(one.loops) - one.depth > 1:
            is_planned = not (inner.may_end_early or outer.may_end_early)
            later = rates[min(steps, MOST_AHEAD) // 2 :]
            if is_planned and later and max(later) < SPENT * max(rates):
                self.report("spent schedule", one.location, epochs=epochs)
        elif not any(paces) and inner.rounds and len(set(one.rates)) == 1:  # no warm-up by hand
            lengths = (getattr(one.start, name, None) for name in ("total_steps", "T_max"))
            if steps in (_end_of(rates), *lengths):
                self.report("slow schedule", one.location, steps=steps)


def _end_of(rates: list[float]) -> int | None:
    """The step at which the rate has come down, bit by bit, and falls no further."""
    for step, peak in enumerate(accumulate(rates[:-1], max)):
        if step > 1 and rates[step] <= max(rates[step + 1], 0.0) and rates[step] < 0.2 * peak:
            return step if rates[step - 2] > rates[step - 1] > rates[step] else None
    return None


def _is_foreseeable(scheduler: Any) -> bool:
    """The step of another class might do more than set a rate."""
    is_stock = type(scheduler).__module__ == LRScheduler.__module__
    parts = map(_is_foreseeable, getattr(scheduler, private.SCHEDULER_PARTS, ()))
    return is_stock and not isinstance(scheduler, ReduceLROnPlateau) and all(parts)


def _has_state(optimizer: Optimizer) -> bool:
    return any(isinstance(one, dict) and one for one in getattr(optimizer, "state", {}).values())


def _position(scheduler: Any) -> int:
    return int(getattr(scheduler, "last_epoch", 0))


def _rates(optimizer: Optimizer) -> tuple[float, ...]:
    groups = optimizer.param_groups
    return tuple(float(group.get("lr") or 0.0) for group in groups)


def _settings(optimizer: Optimizer) -> object:
    groups = optimizer.param_groups
    sizes = [(len(group["params"]), group.get("initial_lr", group.get("lr"))) for group in groups]
    return type(optimizer), sizes


def _weights(optimizer: Optimizer) -> Tensor:
    dense = filter(is_strided, reversed(parameters_of(optimizer)))
    return sample(next(dense, Tensor())).clone()


def _describe(scheduler: Any) -> str:
    public = ((k, v) for k, v in vars(scheduler).items() if k[0] != "_" and k != "last_epoch")
    return repr([type(scheduler), *(pair for pair in public if type(pair[1]) in (int, float, str))])
