"""Copies of the weights that follow them, such as an exponential average or a target network."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pytest_modelhealth.adapters.tensors.unpacking import PLAIN, is_strided
from pytest_modelhealth.adapters.torch.loops import discovery
from pytest_modelhealth.adapters.torch.loops.observer import Loop, Observer, OuterCall
from pytest_modelhealth.adapters.torch.loops.optimizers import (
    OptimizerInfo,
    parameters_of,
    sample,
)
from pytest_modelhealth.adapters.torch.masters import HALF
from pytest_modelhealth.adapters.torch.probes.calls import Op, TensorMap, seeing_calls
from pytest_modelhealth.checks.kinds.optimizer_misuse import KIND

FIRST_UPDATES = 6
MOST_COPIES, MOST_ITEMS = 4, 4096
SWAPPED = 0.95  # the share of the new weights, from which it must have been meant as the decay
_MIXES = ("add", "sub", "lerp")
_PREPARES = ("mul", "to", "float", "cpu")


@dataclass
class _Copy:
    holder: Any  # a loop may put a new tensor in its place at each step
    key: Any
    values: list[Tensor] = field(default_factory=list)
    versions: set[int] = field(default_factory=set)


@dataclass(eq=False)
class _Followed:
    """One weight stands for all that an optimizer holds."""

    weight: Tensor
    copies: list[_Copy]
    values: list[Tensor] = field(default_factory=list)  # before each update
    location: str | None = None  # of the first call after a step that computes with it


class Averages(Observer):
    kinds = (KIND,)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._followed: dict[OptimizerInfo, _Followed | None] = {}
        self._scaled: TensorMap[_Followed] = TensorMap()  # products of a weight and a number

    def before_update(self, optimizer: Optimizer) -> None:
        self.window.close()
        self._scaled = TensorMap()
        info = self.loop.optimizers.info(optimizer)
        if info not in self._followed:
            is_first = not info.steps and len(self._followed) < MOST_COPIES
            self._followed[info] = self._follow(optimizer) if is_first else None
        if (one := self._followed[info]) and len(one.values) < FIRST_UPDATES:
            one.values.append(sample(one.weight).to("cpu", torch.float64, copy=True))
            for copy in one.copies:
                tensor = _item(copy.holder, copy.key)
                if _is_like(tensor, one.weight):
                    copy.values.append(sample(tensor).to(one.values[0], copy=True))
                    copy.versions.add(tensor._version)

    def after_update(self, optimizer: Optimizer, *, was_skipped: bool) -> None:
        one = self._followed.get(self.loop.optimizers.info(optimizer))
        if one and len(one.values) < 3:
            self.window.enter_context(seeing_calls(self._handle))

    def call_begins(self, call: OuterCall) -> None:
        self.window.close()

    def backward_begins(self, roots: list[Tensor]) -> None:
        self.window.close()

    def _follow(self, optimizer: Optimizer) -> _Followed | None:
        """A copy is known by its values, as no step has been made yet."""
        plain = (one for one in parameters_of(optimizer) if _is_like(one, one) and one.ndim > 1)
        weight = next((w for w in plain if w.grad is not None and sample(w).std() > 0), None)
        if weight is None:
            return None
        held, copies = self.loop.optimizers.ever_held(), {}
        for holder in discovery.within_reach(object):
            if type(holder) in (dict, OrderedDict, list, tuple) and len(holder) <= MOST_ITEMS:
                for key, one in holder.items() if isinstance(holder, dict) else enumerate(holder):
                    if _is_like(one, weight) and id(one) not in held and _is_copy(one, weight):
                        copies[id(one)] = _Copy(holder, key)
        return _Followed(weight, list(copies.values())[:MOST_COPIES])

    def _handle(self, op: Op, func: Any) -> Any:
        __tracebackhide__ = True
        result = func(*op.args, **op.kwargs)
        if (name := op.name.removeprefix("foreach_").removeprefix("r")) in (*_PREPARES, *_MIXES):
            self.guarded(self._see, name, op, result)
        return result

    def _see(self, name: str, op: Op, result: Any) -> None:
        sources = [one for one in map(self._source_of, op.inputs()) if one]
        numbers = (one for one in (*op.args, *op.kwargs.values()) if isinstance(one, float | int))
        if not sources:
            return
        is_positive = name != "sub" and min(numbers, default=1) > 0  # weight decay by hand is not
        one = sources[0]
        one.location = one.location or self.loop.here()
        if name == "mul" and is_positive and isinstance(result, Tensor) and len(op.inputs()) == 1:
            self._scaled.set(result, one)
        elif name in _MIXES and is_positive and sources[1:2] == [one]:
            self.report("average shared", self.loop.here())

    def _source_of(self, tensor: Tensor) -> _Followed | None:
        for one in filter(None, self._followed.values()):
            if _is_like(tensor, one.weight) and _memory(tensor) == _memory(one.weight):
                return one
        return self._scaled.get(tensor)

    def finish(self) -> None:
        for one in filter(None, self._followed.values()):
            for copy in one.copies:
                if len(copy.values) == len(one.values) > 1:
                    self._judge(one, copy)

    def _judge(self, one: _Followed, copy: _Copy) -> None:
        weights, average = torch.stack(one.values), torch.stack(copy.values)
        moves, gaps = average.diff(dim=0), weights[1:] - average[:-1]
        if not gaps.norm() > 1e-4 * weights[1:].norm():
            return
        tensor, moved = _item(copy.holder, copy.key), float((moves != 0).double().mean())
        if moved <= (0.1 if getattr(tensor, "dtype", None) in HALF else 0):
            if len(copy.versions) > 1:
                self.report("average stuck", one.location)
            elif isinstance(tensor, nn.Parameter):
                self.report("still copy", one.location)
            return
        shares = (moves * gaps).sum(1) / gaps.square().sum(1)
        if not (moves - shares[:, None] * gaps).norm() < 0.3 * moves.norm():
            return  # it follows some other rule
        decays = 1 - shares  # one that warms up starts low too, but does not stay
        is_steady = len(decays) > 1 and 1e-5 < decays.min() > 0.9 * decays.max()
        if shares.max() < 0:
            self.report("average leaves", one.location, share=float(-shares.mean()))
        elif is_steady and shares.min() >= SWAPPED:
            self.report("average forgets", one.location, share=float(shares.mean()))


def _item(holder: Any, key: Any) -> Any:
    return holder.get(key) if isinstance(holder, dict) else next(iter(holder[key:]), None)


def _is_like(value: Any, weight: Tensor) -> bool:
    is_plain = type(value) in PLAIN and is_strided(value) and not value.is_meta
    return is_plain and value.shape == weight.shape and value.is_floating_point()


def _memory(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.stride()


def _is_copy(tensor: Tensor, weight: Tensor) -> bool:
    is_apart = tensor.is_leaf and tensor.grad is None and _memory(tensor) != _memory(weight)
    return is_apart and sample(tensor).equal(sample(weight).to(tensor))
