"""What happens to gradients between one step and the next: what is left in them, and clipping."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from pytest_modelhealth.adapters.torch.loops.discovery import parameter_ids
from pytest_modelhealth.adapters.torch.loops.observer import Loop, Observer, OuterCall
from pytest_modelhealth.adapters.torch.loops.optimizers import (
    OptimizerInfo,
    has_gradient,
    parameters_of,
)
from pytest_modelhealth.adapters.torch.loops.patching import patched
from pytest_modelhealth.adapters.torch.trees import tensors_in
from pytest_modelhealth.checks.kinds.optimizer_misuse import KIND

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
        one = next((one for one in parameters if type(one.grad) is Tensor), None)
        if one is not None and one.grad is not None:
            self._pending[id(one)] = one, ref(one.grad), one.grad._version, here
            if self.loop.scaler():
                self._scaled = one, one.grad.abs().sum(), float(limit), here

    def backward_done(self, roots: list[Tensor]) -> None:
        self._used.clear()

    def backward_begins(self, roots: list[Tensor]) -> None:
        for one, gradient, version, location in self._pending.values():
            if one.grad is not None and one.grad is gradient() and one.grad._version == version:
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
            shrunk = float(clipped / parameter.grad.abs().sum())
            is_fused = getattr(optimizer, "grad_scale", None) is not None  # it unscales by itself
            if scale > 1 and (is_fused or math.isclose(shrunk, scale, rel_tol=0.1)):
                self.report("scaled clip", location, limit=limit, scale=scale)

    def finish(self) -> None:
        for location, ids in self._in_vain.items():
            if self._in_time.isdisjoint(ids) and (ids or not self._in_time):
                self.report("late clip" if ids else "empty clip", location)
