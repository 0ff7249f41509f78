"""The models under recording: those that were given, or those that turn out to be trained."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pytest_modelhealth.adapters.locations import Locator
from pytest_modelhealth.adapters.private import is_compiled_wrapper
from pytest_modelhealth.adapters.selection import require_match
from pytest_modelhealth.adapters.tensors.unpacking import local
from pytest_modelhealth.adapters.torch.layout import Layout, unwrapped
from pytest_modelhealth.adapters.torch.loops import discovery
from pytest_modelhealth.adapters.torch.loops.discovery import parameter_ids
from pytest_modelhealth.adapters.torch.loops.observer import Event
from pytest_modelhealth.adapters.torch.loops.optimizers import OptimizerInfo, Optimizers
from pytest_modelhealth.adapters.torch.loops.recorded import WAITING, RecordedModel
from pytest_modelhealth.adapters.torch.loops.replay import ReplayLocator
from pytest_modelhealth.dump.records import Header, Record
from pytest_modelhealth.errors import ArgumentError, ModelHealthError
from pytest_modelhealth.spec.options import Options

MOST_UNOPTIMIZED = 16


def given_models(model: Any) -> dict[str, nn.Module]:
    """The models by name. With None there are none yet."""
    if model is None:
        return {}
    is_mapping = isinstance(model, Mapping)
    several = list(model.values()) if is_mapping else model
    several = several if isinstance(several, list | tuple) else [model]
    if not several or not all(isinstance(one, nn.Module) for one in several):
        raise ArgumentError(
            "record takes a torch.nn.Module, a list or mapping of them, or None to find them, "
            f"not {model!r:.80}."
        )
    if not is_mapping:
        return discovery.name_models(dict.fromkeys(several))
    for name in model:
        if not isinstance(name, str) or not name or not set(name).isdisjoint(".:*?"):
            raise ArgumentError(f"{name!r:.80} cannot name a model. Use a word with no . : * or ?")
    return dict(model)


@dataclass
class UnoptimizedModule:
    module: nn.Module
    name: str
    location: str | None
    is_training: bool
    has_gradient: bool = False


class UnoptimizedModules:
    """Trainable modules that a program calls, but that no optimizer led us to."""

    def __init__(self) -> None:
        self._seen: set[int] = set()  # parameters
        self._found: list[UnoptimizedModule] = []

    def see(self, module: nn.Module, held: set[int], location: Callable[[], str | None]) -> None:
        """`held` are the ids of the parameters that the known optimizers have."""
        ids = {id(tensor) for tensor in module.parameters() if tensor.requires_grad}
        if (
            ids
            and ids.isdisjoint(held)
            and ids.isdisjoint(self._seen)
            and len(self._found) < MOST_UNOPTIMIZED
        ):
            self._seen |= ids
            if not _has_gradient(module):  # one from earlier training would prove nothing
                (name,) = discovery.name_models([module], (one.name for one in self._found))
                self._found.append(UnoptimizedModule(module, name, location(), module.training))

    def backward_done(self) -> None:
        for one in self._found:
            one.has_gradient = one.has_gradient or _has_gradient(one.module)

    def with_gradient(self, held: set[int]) -> list[UnoptimizedModule]:
        reached = [one for one in self._found if one.has_gradient]
        return [one for one in reached if held.isdisjoint(parameter_ids(one.module))]


def _has_gradient(module: nn.Module) -> bool:
    return any(tensor.grad is not None for tensor in module.parameters())


class Models:
    """Nothing is laid out before its first training call, as a trainer may yet rebuild it."""

    def __init__(
        self,
        options: Options,
        optimizers: Optimizers,
        root: Path,
        open_record: Callable[[], Record],
        before_pass: Callable[[], bool],
        observe: Callable[[Event], None],
    ) -> None:
        self.recorded: list[RecordedModel] = []
        self.passed_over: dict[str, str] = {}  # what `component` did not pick: name -> class
        self.unoptimized = UnoptimizedModules()
        self._given = given_models(options.model)
        self._options, self._optimizers, self._root = options, optimizers, root
        self._open_record, self._before_pass, self._observe = open_record, before_pass, observe
        self.new = discovery.NewModules()
        self._examined: set[int] = set()  # parameters whose model has been looked for
        self._set_aside: set[int] = set()

    def candidates(self) -> list[nn.Module]:
        """The modules that may turn out to be a model's."""
        given = [module for model in self._given.values() for module in model.modules()]
        return given or [*self.new.values(), *discovery.modules_within_reach(self._options.train)]

    def look(self, called: nn.Module | None = None, args: Any = ()) -> list[RecordedModel]:
        """Start on the models that this call shows to be in training, and return them."""
        found = self._given_if_called(called) if self._given else self._discover(called, args)
        found = {name: model for name, model in found.items() if not self._resume(model)}
        if found and (component := self._options.component):
            self.passed_over |= {name: type(model).__name__ for name, model in found.items()}
            found = {} if self.recorded else discovery.pick(found, component)
        return self._track(found)

    def adopt_unoptimized(self) -> None:
        """The optimizer holds nothing that is in use, so what gets the gradients is the model."""
        self._track({one.name: one.module for one in self.unoptimized.with_gradient(set())})

    def restart(self) -> None:
        """Forget passes that were not training, and all that they taught of the models."""
        header, found = self._open_record().header, {}
        for one in self.recorded:
            one.listen(False)
            found[one.layout.root] = one.layout.model
        header.forget_models()
        header.run.input_shapes, header.run.precision = [], "fp32"
        self.recorded.clear()
        self._track(found)

    def assign(self) -> None:
        """Say which optimizers each model has, so that none is thought to have no optimizer."""
        for one in self.recorded:
            self._optimizers.find_masters(one.layout.model, self._parameter_ids)
            one.holders = self._optimizers.holding(one.parameter_ids())
            waiting = set().union(*(holder.held for holder in one.holders))
            for weight in one.layout.weights.values():
                if weight.info.optimizer in (None, WAITING):
                    weight.info.optimizer = WAITING if id(weight.tensor) in waiting else None

    def note_unoptimized(self, called: nn.Module) -> None:
        """Only where the user has not said which models matter."""
        if self._given or self._options.component or any(one.is_inside for one in self.recorded):
            return
        if self._optimizers.alive():
            self.unoptimized.see(called, self._examined, self._here)

    def _parameter_ids(self) -> set[int]:
        return set().union(*(one.parameter_ids() for one in self.recorded))

    def _here(self) -> str | None:
        header = self._open_record().header if self.recorded else Header()
        return Locator(self._root, header).here()

    def missed_component(self) -> ModelHealthError | None:
        if self._options.component and self.passed_over and not self.recorded:
            return discovery.no_such_component(self._options.component, self.passed_over)
        return None

    @property
    def were_built_here(self) -> bool:
        """Whether the weights were drawn during the recording, and so under its seed."""
        is_command = not callable(self._options.train)
        return is_command or all(id(one.layout.model) in self.new for one in self.recorded)

    def _resume(self, model: nn.Module) -> bool:
        """A model that is built anew, and loads the weights of a discarded one, is that one."""
        for one in self.recorded:
            old = one.layout.model
            if one.was_recorded and _has_same_weights(old, model) and discovery.unnamed([old]):
                pairs = zip(old.parameters(), model.parameters(), strict=True)
                self._optimizers.carry_over({id(before): id(now) for before, now in pairs})
                one.replace_model(model)
                self.assign()
                return True
        return False

    def _given_if_called(self, called: nn.Module | None) -> dict[str, nn.Module]:
        if self.recorded or self.passed_over:
            return {}
        if called is not None and is_compiled_wrapper(called):
            called = unwrapped(called)
        known = {id(part) for model in self._given.values() for part in model.modules()}
        return {} if called is not None and id(called) not in known else self._given

    def _discover(self, called: nn.Module | None, args: Any) -> dict[str, nn.Module]:
        infos = self._optimizers.alive()
        if called is None:
            in_use = set().union(*(one.held for one in infos if one.is_ours)) - self._set_aside
        else:
            self._optimizers.find_masters(called, self._parameter_ids)
            in_use = set().union(*(one.held for one in infos)) & parameter_ids(called)
        if in_use <= self._examined:
            return {}
        others = {id(one.optimizer()) for one in infos} if len(infos) > 1 else set()
        if others and others - set(map(id, discovery.within_reach(torch.optim.Optimizer))):
            gc.collect()  # an optimizer that was thrown away must not be found
        infos = self._optimizers_beside(in_use)
        order = [tensor for one in infos for tensor in one.in_order()]
        held = set(order) - self._examined
        known = {id(part) for one in self.recorded for part in one.layout.model.modules()}
        models = [m for m in discovery.find_models(held, called, args) if id(m) not in known]
        models.sort(key=lambda model: _first_position(order, parameter_ids(model)))
        shared = set().union(*(one.held for one in infos if not in_use.isdisjoint(one.held)))
        for model in discovery.unnamed(models):
            # A layer that was replaced lives on in the optimizer. It is a model only once called.
            if (own := parameter_ids(model)) <= shared and own.isdisjoint(in_use):
                models.remove(model)
                self._set_aside |= own
                held -= own
        self._examined |= held
        taken = self._open_record().header.nodes if self.recorded else ()
        return discovery.name_models(models, taken)

    def _optimizers_beside(self, in_use: set[int]) -> list[OptimizerInfo]:
        """One from before the recording counts if the code names it and it is still unused."""
        named = {id(value) for _, value in discovery.variables()}
        return [
            one
            for one in self._optimizers.alive()
            if one.is_ours
            or not in_use.isdisjoint(one.held)
            or (id(one.optimizer()) in named and one.is_unused)
        ]

    def _track(self, found: dict[str, nn.Module]) -> list[RecordedModel]:
        if not found:
            return []
        record, is_first = self._open_record(), not self.recorded
        if is_first and len(found) == 1:
            found = {"": next(iter(found.values()))}
        header = record.header
        layouts = [
            Layout(model, header, ReplayLocator(self._root, header), root)
            for root, model in found.items()
        ]
        if is_first:
            first = next(iter(layouts[0].weights.values()), None)
            header.run.version = str(torch.__version__)
            header.run.device = "cpu" if first is None else str(first.tensor.device)
            if self._options.keep:
                require_match(layouts[0].header, self._options.keep)
        new = [
            RecordedModel(layout, record, self._options, self._before_pass, self._observe)
            for layout in layouts
        ]
        self.recorded += new
        self.assign()
        return new


def _has_same_weights(first: nn.Module, second: nn.Module) -> bool:
    a, b = dict(first.named_parameters()), dict(second.named_parameters())
    if type(first) is not type(second) or list(a) != list(b):
        return False
    return all(local(a[name]).cpu().equal(local(b[name]).cpu()) for name in a)


def _first_position(order: list[int], among: set[int]) -> int:
    return next((position for position, one in enumerate(order) if one in among), len(order))
