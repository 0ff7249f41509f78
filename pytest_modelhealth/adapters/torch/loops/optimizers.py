"""The optimizers of a program: how far each has come, and what its steps leave behind."""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.tensors.modes import unobserved
from pytest_modelhealth.adapters.tensors.unpacking import PLAIN, is_strided, local
from pytest_modelhealth.adapters.torch.masters import HALF, MasterCopies


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


@dataclass(eq=False)
class OptimizerInfo:
    optimizer: ref[Optimizer]
    is_ours: bool  # made or stepped in the recording, as opposed to merely alive
    index: int | None = None  # given in the order of first steps
    steps: int = 0
    stepped: set[int] = field(default_factory=set)  # what it held at its first step
    is_wrapped: bool = False
    location: str | None = None  # where it was built
    masters: MasterCopies = field(default_factory=MasterCopies)

    def tensors(self) -> list[Tensor]:
        groups = getattr(self.optimizer(), "param_groups", ())
        return [tensor for group in groups for tensor in group["params"]]

    def in_order(self) -> list[int]:
        """The ids of the parameters that it trains."""
        return list(map(id, self._trained(self.tensors())))

    def as_the_model_sees_it(self, optimizer: Optimizer) -> Optimizer:
        """With the model's weights in place of their master copies."""
        if not self.masters.weights:
            return optimizer
        groups = [one | {"params": self._trained(one["params"])} for one in optimizer.param_groups]
        return _Joint(groups)

    def _trained(self, tensors: list[Tensor]) -> list[Tensor]:
        weights = self.masters.weights
        return [w for one in tensors for w in weights.get(id(one), [one])] if weights else tensors

    @property
    def held(self) -> set[int]:
        return set(self.in_order())

    @property
    def is_unused(self) -> bool:
        optimizer = self.optimizer()
        if optimizer is None or optimizer.state:
            return False
        return all(tensor.grad is None for tensor in parameters_of(optimizer))


class Optimizers:
    def __init__(self) -> None:
        self._known: dict[int, OptimizerInfo] = {}
        self._stepped: list[OptimizerInfo] = []
        self._numbered = 0
        self._joint: _Joint | None = None
        self.steps_made = 0  # by all of them together

    def note_older(self, optimizers: list[Optimizer]) -> None:
        """Those that were made before the recording."""
        for found in optimizers:
            if "param_groups" in vars(found):
                self.info(found).is_ours = False

    def info(self, optimizer: Optimizer) -> OptimizerInfo:
        info = self._known.get(id(optimizer))
        if info is None or info.optimizer() is not optimizer:
            info = self._known[id(optimizer)] = OptimizerInfo(ref(optimizer), True)
        info.is_ours = True
        return info

    def begin(self, info: OptimizerInfo) -> None:
        """Its first step is due. One that replaces a discarded optimizer goes on with its count."""
        info.stepped = info.held
        earlier = [
            one
            for one in self._stepped
            if one is not info and not one.stepped.isdisjoint(info.stepped)
        ]
        if any(one.optimizer() is not None for one in earlier):
            gc.collect()  # an optimizer and its scheduler keep each other alive
        if gone := next((one for one in earlier if one.optimizer() is None), None):
            info.index, info.steps = gone.index, gone.steps
            self._stepped.remove(gone)
        self._stepped.append(info)

    def carry_over(self, ids: dict[int, int]) -> None:
        """These parameters were replaced. Their new optimizers go on with the old counts."""
        for info in self._stepped:
            info.stepped = {ids.get(one, one) for one in info.stepped}
        for info in self.alive():
            if not info.stepped and not info.held.isdisjoint(ids.values()):
                self.begin(info)

    def joint(self, stepped: list[Optimizer]) -> Optimizer:
        """Optimizers that step inside backward, often one for each parameter, count as one."""
        joint = self._joint = self._joint or _Joint()
        for info in self.alive():
            if (one := info.optimizer()) is None or one is joint:
                continue
            # One whose parameter gets no gradient has the hook, but never steps.
            has_hooks = all(private.accumulation_hooks(tensor) for tensor in parameters_of(one))
            if one in stepped or (has_hooks and info.is_ours and not info.stepped):
                info.is_wrapped = True
                joint.param_groups += one.param_groups
        return joint

    def detectors(self) -> list[StepDetector]:
        """One for each optimizer that has a gradient to step by."""
        alive = filter(None, (info.optimizer() for info in self._known.values()))
        outer = [one for one in alive if one is not self._joint]
        if not self._joint:
            outer = [one for one in outer if not self._known[id(one)].is_wrapped]
        with unobserved():
            return [one for one in map(StepDetector, outer) if one.parameters]

    def find_masters(self, module: nn.Module, recorded: Callable[[], set[int]]) -> None:
        """A parameter of a recorded model is no master, though a copy of it has been cast."""
        new = [info for info in self.alive() if not info.stepped]
        if halves := [one for one in module.parameters() if one.dtype in HALF] if new else []:
            held, known = {id(one) for info in self.alive() for one in info.tensors()}, recorded()
            for info in new:
                masters = [one for one in info.tensors() if id(one) not in known]
                info.masters.match(masters, (one for one in halves if id(one) not in held))

    def ever_held(self) -> set[int]:
        return set().union(
            *(one.stepped for one in self._stepped), *(one.held for one in self.alive())
        )

    def number(self, info: OptimizerInfo) -> int:
        if info.index is None:
            info.index, self._numbered = self._numbered, self._numbered + 1
        return info.index

    def alive(self) -> list[OptimizerInfo]:
        self._known = {key: one for key, one in self._known.items() if one.optimizer() is not None}
        return [one for one in self._known.values() if not one.is_wrapped]

    def holding(self, parameters: set[int]) -> list[OptimizerInfo]:
        """One that has not stepped counts only if it holds something that the others do not."""
        holders = [one for one in self.alive() if not parameters.isdisjoint(one.held)]
        covered = set().union(*(one.held for one in holders if one.stepped))
        return [one for one in holders if one.stepped or not one.held & parameters <= covered]


class _Joint(Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]] = ()) -> None:
        self.param_groups, self.state = list(groups), defaultdict(dict)


class StepDetector:
    """Tells by its parameters whether an optimizer has stepped, as compiled code tells nobody."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.parameters = [one for one in parameters_of(optimizer) if one.grad is not None]
        self._versions = [one._version for one in self.parameters]
        # A write through `.data`, or by a fused kernel, leaves the version as it was.
        self._samples = [sample(one).clone() for one in self._ends]

    @property
    def _ends(self) -> list[Tensor]:
        return self.parameters[:2] + self.parameters[-2:]

    def has_stepped(self) -> bool:
        with unobserved():
            versions = zip(self.parameters, self._versions, strict=True)
            samples = zip(map(sample, self._ends), self._samples, strict=True)
            return all(one._version != version for one, version in versions) or not all(
                torch.allclose(now, before, 0, 0, equal_nan=True) for now, before in samples
            )


def sample(parameter: Tensor) -> Tensor:
    return local(parameter.detach()).flatten()[:4096]


class Rewind:
    """Parameters and their gradients from before a step that is recorded only afterwards."""

    def __init__(self) -> None:
        self._values: dict[int, tuple[Tensor, Tensor]] = {}  # a live tensor, and what it held
        self._gradients: dict[Tensor, Tensor | None] = {}

    def save(self, optimizer: Optimizer) -> None:
        with unobserved():
            for parameter in parameters_of(optimizer):
                if (gradient := parameter.grad) is not None and id(parameter) not in self._values:
                    self._gradients[parameter] = gradient
                    for tensor in filter(is_strided, (parameter, gradient)):
                        self._values[id(tensor)] = tensor, local(tensor.data).clone()

    def clear(self) -> None:
        self._values, self._gradients = {}, {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        with unobserved(), torch.no_grad():
            for tensor, other in self._values.values():
                live = local(tensor.data)
                held = live.clone()
                live.copy_(other)
                other.copy_(held)
            for parameter, gradient in self._gradients.items():
                self._gradients[parameter], parameter.grad = parameter.grad, gradient


def holds_a_gradient(optimizer: Optimizer) -> bool:
    """A shard of a gradient may be empty or zero, and counts all the same."""
    gradients = (tensor.grad for tensor in parameters_of(optimizer))
    return any(
        g is not None and (local(g) is not g or g.layout != torch.strided or bool(g.any()))
        for g in gradients
    )


class StaleGradients:
    """Notices gradients that are never cleared between two steps of an optimizer.

    One gradient of each optimizer stands for all, as `zero_grad` clears them together.
    """

    def __init__(self) -> None:
        self.places: dict[int, str | None] = {}  # by optimizer: the line of its step
        self._cleared: set[int] = set()  # those that have been cleared once are watched no more
        self._watched: dict[int, tuple[Tensor, ref[Any]]] = {}  # a parameter and its gradient
        self._added_to: set[int] = set()

    def stepping(self, optimizer: Optimizer, index: int, here: Callable[[], str | None]) -> None:
        self._forget_cleared()
        if index in self._watched and index in self._added_to:
            self.places.setdefault(index, here())
        elif index not in self._cleared:
            parameter = next(filter(has_gradient, parameters_of(optimizer)), None)
            if parameter is not None:
                self._watched[index] = parameter, ref(parameter.grad)

    def backward_begins(self) -> None:
        self._forget_cleared()
        self._added_to.update(self._watched)

    def _forget_cleared(self) -> None:
        for index, (parameter, gradient) in list(self._watched.items()):
            if parameter.grad is not gradient() or not has_gradient(parameter):
                del self._watched[index]
                self.places.pop(index, None)
                self._cleared.add(index)


def has_gradient(parameter: Tensor) -> bool:
    gradient = parameter.grad
    if gradient is None or type(gradient) not in PLAIN or not is_strided(gradient):
        return False
    return bool(gradient.any())
