"""Further passes of a Thinc model that show why a gradient is missing or faint."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from pytest_modelhealth.adapters.devices import seeded
from pytest_modelhealth.adapters.limits import is_dormant
from pytest_modelhealth.adapters.listeners import Call
from pytest_modelhealth.adapters.thinc.layout import (
    Layer,
    Layout,
    Weight,
    WrappedParam,
    listening,
    stock_module,
)
from pytest_modelhealth.adapters.thinc.objective import Objective
from pytest_modelhealth.adapters.thinc.private import preserved
from pytest_modelhealth.adapters.thinc.values import floats_in, is_array, map_floats
from pytest_modelhealth.checks.kinds.no_gradient import Detach, MissingGradient
from pytest_modelhealth.checks.kinds.vanishing_gradient import SwitchedOnGradients
from pytest_modelhealth.checks.probing import ProbeLog
from pytest_modelhealth.dump.facts import Site
from pytest_modelhealth.dump.names import is_under, lineage


class Subject(ProbeLog):
    def __init__(self, layout: Layout, objective: Objective) -> None:
        self.layout, self.objective = layout, objective
        super().__init__(layout.header)
        self.dormant = [
            weight
            for weight in layout.trainable()
            if is_dormant(weight.value().min(), weight.value().max())
        ]

    @contextmanager
    def trial(self) -> Iterator[None]:
        with seeded(self.seed), preserved(self.layout.model):
            yield

    @property
    def samples_equal(self) -> bool:
        inputs = self.objective.inputs
        if not (isinstance(inputs, list) or is_array(inputs)) or len(inputs) < 2:
            return False
        samples = [one if is_array(one) else str(one) for one in inputs]
        return all(np.array_equal(one, samples[0]) for one in samples)


def switch_on(weights: Iterable[Weight]) -> None:
    """Give them ordinary values, as training does in time for a zero-initialised softmax."""
    generator = np.random.default_rng(0)
    for weight in weights:
        shape = weight.info.shape
        weight.param.assign(generator.normal(0, shape[-1] ** -0.5 if shape[1:] else 0.1, shape))


@dataclass
class Backward:
    """What each layer's backprop got and gave in one pass."""

    squares: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # of its dY
    blockers: list[Layer] = field(default_factory=list)  # gave only zeros for a real gradient
    read_floats: set[Layer] = field(default_factory=set)


def traced_backward(subject: Subject, push: Callable[[Any], Any] | None = None) -> Backward:
    """`push` changes the gradient that the loss hands to the model."""
    seen, depth = Backward(), 0

    def listener(call: Call) -> Call:
        def watched(model: Any, X: Any, is_train: bool) -> Any:
            nonlocal depth
            if (layer := subject.layout.layers.get(id(model))) is None:
                return call(model, X, is_train)
            if floats_in(X):
                seen.read_floats.add(layer)
            if push is not None and "dropout_rate" in model.attrs:
                model.attrs["dropout_rate"] = 0.0  # a mask would tell equal units apart
            depth += 1
            Y, backprop = call(model, X, is_train)
            depth -= 1
            is_outermost = not depth

            def passed(dY: Any) -> Any:
                dY = map_floats(push, dY) if push and is_outermost else dY
                seen.squares[layer.name] += (square := _square(dY))
                dX = backprop(dY)
                if square and layer in seen.read_floats and not _square(dX):
                    seen.blockers.append(layer)
                return dX

            return Y, passed

        return watched

    subject.layout.clear_gradients()
    with listening(listener):
        subject.objective.learn()
    return seen


def _square(value: Any) -> float:
    return sum(float(np.square(array, dtype=np.float64).sum()) for array in floats_in(value))


def has_gradient(weight: Weight) -> bool:
    return (gradient := weight.param.gradient()) is not None and bool(gradient.any())


def explain_idle(subject: Subject, idle: list[Weight]) -> Iterator[MissingGradient]:
    """Switch on the zero weights that training would move, then see what still gets no gradient."""
    asleep = set(subject.dormant)
    with subject.trial():
        while True:
            seen = traced_backward(subject)
            woken = (weight.name for weight in idle if has_gradient(weight))
            yield from (MissingGradient(parameter=one, woken_by="further steps") for one in woken)
            idle = [weight for weight in idle if not has_gradient(weight)]
            moving = [w for w in subject.dormant if w in asleep and has_gradient(w)]
            if not idle or not moving:
                break
            switch_on(moving)
            asleep.difference_update(moving)
        for weight in idle:
            yield MissingGradient(parameter=weight.name, **_obstacle(subject, weight, seen))


def _obstacle(subject: Subject, weight: Weight, seen: Backward) -> dict[str, Any]:
    nodes, owner = subject.layout.header.nodes, weight.owner

    def site(path: str, operation: str) -> dict[str, Any]:
        place = nodes[path].definition or nodes[path].location
        return {"layer": path, "location": place, "operation": operation}

    cut = partial(Detach, producer=owner.name, reaches_loss=True)
    if seen.squares.get(owner.name):
        if weight.param.gradient() is not None:
            return {}
        if stock_module(owner.model) and not isinstance(weight.param, WrappedParam):
            weight.info.trainable = False  # by design, as an LSTM's first state is
            return {}
        return {"cut": cut(**site(owner.name, "backprop with no inc_grad"))}
    caller = next((path for path in lineage(owner.name) if path in seen.squares), owner.name)
    if caller != owner.name and owner.node.left is not None and nodes[caller].definition:
        return {"cut": cut(**site(caller, "backprop that skips a child"))}
    after = _downstream(subject, owner.name)
    for layer in seen.blockers:  # the innermost comes first
        if any(is_under(name, layer.name) for name in after):
            return {"blocker": Site(**site(layer.name, "backprop"))}
    return {}


def _downstream(subject: Subject, path: str) -> set[str]:
    found = {path}
    ran = (node for node in subject.layout.header.nodes.values() if node.entered is not None)
    for node in sorted(ran, key=lambda node: node.entered or 0):
        if not found.isdisjoint(node.inputs):
            found.add(node.name)
    return found - {path}


def measure_awake_gradients(subject: Subject) -> None:
    with subject.trial():
        switch_on(subject.dormant)
        squares = traced_backward(subject).squares
    norms = {name: total**0.5 for name, total in squares.items()}
    subject.note(SwitchedOnGradients, [SwitchedOnGradients(norms=norms)])
