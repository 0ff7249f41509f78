"""What happens to gradients between one step and the next: what is left in them, and clipping."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from pytest_modelhealth.adapters.tensors.unpacking import is_strided
from pytest_modelhealth.adapters.torch.loops.discovery import parameter_ids
from pytest_modelhealth.adapters.torch.loops.observer import Loop, Observer, OuterCall
from pytest_modelhealth.adapters.torch.loops.optimizers import (
    OptimizerInfo,
    has_gradient,
    parameters_of,
    sample,
)
from pytest_modelhealth.adapters.torch.loops.patching import patched
from pytest_modelhealth.adapters.torch.trees import tensors_in
from pytest_modelhealth.checks.kinds.optimizer_misuse import KIND

FIRST_STEPS = 2
NO_LIMIT = 1e6  # a clip this high is there to log the norm
_CLIPS = (
    (clip_grad, "_clip_grads_with_norm_", "max_norm"),  # in which `clip_grad_norm_` ends
    (torch.nn.utils, "clip_grads_with_norm_", "max_norm"),
    (torch.nn.utils, "clip_grad_value_", "clip_value"),
)


@dataclass
class _Round:
    """Backward passes, and the steps that follow them."""

    judges: set[int] = field(default_factory=set)  # parameters of layers fed with a graph
    stepped: set[OptimizerInfo] = field(default_factory=set)

    def is_judge(self, *infos: OptimizerInfo) -> bool:
        return any(not self.judges.isdisjoint(info.held) for info in infos)


@dataclass
class _Leftover:
    parameter: Tensor
    gradient: ref[Any]
    version: int
    source: _Round
    location: str | None = None  # of the backward pass that added to it


class _Pass(NamedTuple):
    """One weight after a backward pass."""

    weight: Tensor
    values: Tensor
    gradient: Tensor
    location: str | None


class LeftoverGradients(Observer):
    """A critic that keeps the gradients of the loss which it gave to another model.

    An encoder that two losses train looks much the same, but passes its output on to both.
    """

    kinds = (KIND,)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._round, self._judges = _Round(), set[int]()
        self._left: dict[OptimizerInfo, _Leftover] = {}

    def call_begins(self, call: OuterCall) -> None:
        if call.has_gradients and len(self.loop.optimizers.alive()) > 1:
            inputs = tensors_in((call.args, call.kwargs))
            if any(tensor.grad_fn is not None for tensor in inputs):
                self._judges |= parameter_ids(call.layer.module)

    def backward_begins(self, roots: list[Tensor]) -> None:
        ended = self._round
        for info, left in list(self._left.items()):
            if info in ended.stepped and left.location:
                self._judge(info, left, ended)
            is_kept = left.parameter.grad is left.gradient() and has_gradient(left.parameter)
            if info in ended.stepped or not is_kept:
                del self._left[info]
        if ended.stepped:
            self._round = _Round()
            self._note_leftovers(ended)
        self._round.judges |= self._judges
        self._judges = set()

    def backward_done(self, roots: list[Tensor]) -> None:
        for left in self._left.values():
            if (gradient := left.gradient()) is not None and gradient._version != left.version:
                left.location = left.location or self.loop.here()

    def before_update(self, optimizer: Optimizer) -> None:
        self._round.stepped.add(self.loop.optimizers.info(optimizer))

    def _note_leftovers(self, ended: _Round) -> None:
        used = set().union(*(info.held for info in ended.stepped))
        for info in {info for one in self.loop.models for info in one.holders} - {*self._left}:
            if used.isdisjoint(info.held) and (optimizer := info.optimizer()):
                one = next(filter(has_gradient, parameters_of(optimizer)), None)
                if one is not None and one.grad is not None:
                    self._left[info] = _Leftover(one, ref(one.grad), one.grad._version, ended)

    def _judge(self, info: OptimizerInfo, left: _Leftover, own: _Round) -> None:
        if not own.stepped.isdisjoint(left.source.stepped):
            return  # they share one loss, and this one accumulates for longer
        was_critic = left.source.is_judge(info)
        are_rivals = own.stepped == {info} and (was_critic or own.is_judge(*left.source.stepped))
        is_wrong = are_rivals or (was_critic and not own.is_judge(info))
        self.report("left over" if is_wrong else "shared gradient", left.location)


class LostGradients(Observer):
    """Micro-batches that `zero_grad()` throws away, and a loss scale that is never taken off.

    A pass whose gradients are meant to go has a line of its own, or is made for the gradient of
    the input, as in adversarial training, or moves the weights, as in SAM.
    """

    kinds = (KIND,)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._latest: _Pass | None = None  # since the last step of any optimizer
        self._follows_input = False
        self._has_lost = False
        self._losses: Counter[str | None] = Counter()  # steps that lost a pass, by its line
        self._steps = 0

    def call_begins(self, call: OuterCall) -> None:
        inputs = tensors_in((call.args, call.kwargs))
        self._follows_input |= any(one.requires_grad for one in inputs)

    def backward_begins(self, roots: list[Tensor]) -> None:
        last, self._has_lost = self._latest, False
        if last and not self._follows_input and not has_gradient(last.weight):
            self._has_lost = bool(last.gradient.any()) and last.values.equal(sample(last.weight))

    def backward_done(self, roots: list[Tensor]) -> None:
        last, self._latest = self._latest, None
        if self._steps >= FIRST_STEPS:
            return
        weights = [w.tensor for one in self.loop.models for w in one.layout.weights.values()]
        weight = _last_with_gradient(weights)
        if weight is not None:
            self._latest = _Pass(
                weight, sample(weight).clone(), _gradient(weight), self.loop.here()
            )
            self._has_lost &= last is not None and last.location == self._latest.location

    def after_update(self, optimizer: Optimizer, *, was_skipped: bool) -> None:
        last, has_lost, scaler = self._latest, self._has_lost, self.loop.scaler()
        self._latest, self._has_lost, self._follows_input = None, False, False
        info = self.loop.optimizers.info(optimizer)
        if was_skipped or not last or id(last.weight) not in info.held:
            return
        self._steps += 1
        used = _gradient(last.weight)
        # A loop that gathers the gradients itself, as for gradient surgery, steps by another.
        has_lost = has_lost and bool(torch.cosine_similarity(used, last.gradient, 0) > 0.9999)
        # Once may be a batch that the loop turned down. A library has one line for all passes.
        self._losses[last.location] += has_lost and "site-packages" not in str(last.location)
        if self._losses[last.location] == self._steps == FIRST_STEPS:
            self.report("lost batches", last.location)
        is_unscaled_apart = info.masters.weights or _unscales(optimizer)
        scale = scaler.get_scale() if scaler and not is_unscaled_apart else 1
        if scale > 1 and 0 < used.norm() < math.inf and used.equal(last.gradient):
            self.report("scaled step", self.loop.here(), scale=scale)


def _unscales(optimizer: Optimizer) -> bool:
    """A scaler leaves that to a fused optimizer."""
    return getattr(optimizer, "grad_scale", None) is not None


def _last_with_gradient(parameters: Sequence[Tensor]) -> Tensor | None:
    """The first is often an embedding, whose gradient is mostly zeros."""
    plain = (one for one in parameters[::-1] if type(one.grad) is Tensor and is_strided(one.grad))
    return next(plain, None)


def _gradient(parameter: Tensor) -> Tensor:
    """A copy of its first values."""
    values = sample(parameter if parameter.grad is None else parameter.grad)
    return values.real.float() * (parameter.grad is not None)


class Clips(Observer):
    kinds = (KIND,)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._used: set[int] = set()  # parameters that have stepped since the last backward pass
        self._in_time: set[int] = set()  # those that some clip has served
        self._in_vain: dict[str | None, set[int]] = {}  # by the line of the clip
        self._pending: dict[int, tuple[Tensor, ref[Any], int, str | None]] = {}  # clipped, unused
        self._scaled: tuple[Tensor, Tensor, float, str | None] | None = None

    def patches(self) -> Iterator[AbstractContextManager[Any]]:
        for owner, name, keyword in _CLIPS:
            yield patched(owner, name, lambda clip, key=keyword: self._seeing(clip, key))  # type: ignore[misc]

    def _seeing(self, clip: Any, keyword: str) -> Any:
        def seen(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            result = clip(tensors, *args, **kwargs)
            self.guarded(self._clipped, tensors, args[0] if args else kwargs[keyword])
            return result

        return seen

    def _clipped(self, parameters: list[Tensor], limit: float) -> None:
        ids, here = set(map(id, parameters)), self.loop.here()
        if limit >= NO_LIMIT:
            return
        if ids & self.loop.optimizers.ever_held() <= self._used and (ids & self._used or not ids):
            self._in_vain[here] = ids
            return
        self._in_time |= ids
        one = _last_with_gradient(parameters)
        if one is not None and one.grad is not None:
            self._pending[id(one)] = one, ref(one.grad), one.grad._version, here
            if self.loop.scaler():
                self._scaled = one, _gradient(one).norm(), float(limit), here

    def backward_done(self, roots: list[Tensor]) -> None:
        self._used.clear()

    def backward_begins(self, roots: list[Tensor]) -> None:
        for one, gradient, version, location in self._pending.values():
            if (now := one.grad) is not None and now._version == version and now is gradient():
                self.report("partial clip", location)
        self._pending.clear()

    def before_update(self, optimizer: Optimizer) -> None:
        held = self.loop.optimizers.info(optimizer).held
        self._used |= held
        self._pending = {key: one for key, one in self._pending.items() if key not in held}
        if self._scaled and id(self._scaled[0]) in held and (scaler := self.loop.scaler()):
            (parameter, clipped, limit, location), self._scaled = self._scaled, None
            scale = scaler.get_scale()
            if parameter.grad is None or limit > scale / 100:  # the limit may be scaled too
                return
            shrunk = float(clipped / _gradient(parameter).norm())
            if scale > 1 and (_unscales(optimizer) or math.isclose(shrunk, scale, rel_tol=0.1)):
                self.report("scaled clip", location, limit=limit, scale=scale)

    def finish(self) -> None:
        for location, ids in self._in_vain.items():
            if self._in_time.isdisjoint(ids) and (ids or not self._in_time):
                self.report("late clip" if ids else "empty clip", location)
