"""Watches the first pass: which layer feeds which, unlisted layers, and activations."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from pytest_modelhealth.adapters.limits import FLAT_BEYOND, OFF_BELOW, ONE_HOT, peak_facts
from pytest_modelhealth.adapters.listeners import Call
from pytest_modelhealth.adapters.thinc.layout import Layer, Layout, params_of, stock_module
from pytest_modelhealth.adapters.thinc.values import Array, floats_in
from pytest_modelhealth.checks.kinds.unregistered import UnregisteredTensor
from pytest_modelhealth.dump.facts import BoundedCall, Units

Sources = frozenset[str]
# Thinc's names for the functions whose limits the torch probe lists.
_RECTIFIERS = {
    "relu": "relu",
    "relu_k": "relu",
    "gelu": "gelu",
    "gelu_approx": "gelu",
    "swish": "silu",
    "mish": "mish",
    "hard_swish": "hardswish",
    "hard_swish_mobilenet": "hardswish",
}
_SQUASHES = ("sigmoid", "softmax")


@dataclass
class _Frame:
    model: Any
    layer: Layer  # its own, or the nearest one above that has a path
    X: Any
    sources: Sources
    children: list[tuple[Any, Sources]] = field(default_factory=list)  # outputs so far
    unread: Sources = frozenset()  # of those, what no later child took


class Watcher:
    """Arrays carry no history, so data is followed by identity, and else by the order of calls."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        root = layout.layers[id(layout.model)]
        # spaCy's parser calls its upper layer after the model's forward has returned.
        self._frames = [_Frame(None, root, None, frozenset())]
        self.unregistered: dict[int, UnregisteredTensor] = {}

    @property
    def layer(self) -> Layer:
        """The one that is running."""
        return self._frames[-1].layer

    @property
    def sources(self) -> list[str]:
        """The layers that feed the running one, or that made the output once none runs."""
        frame = self._frames[-1]
        return sorted(frame.unread or frame.sources)

    def location(self) -> str | None:
        return self._layout.locator.here() if self.layer.node.definition else None

    def listener(self, call: Call) -> Call:
        def watched(model: Any, X: Any, is_train: bool) -> Any:
            __tracebackhide__ = True
            if id(model) not in self._layout.members:
                self._note_unregistered(model)
                return call(model, X, is_train)
            frame = self._enter(model, X)
            self._frames.append(frame)
            try:
                Y, backprop = call(model, X, is_train)
            finally:
                self._frames.pop()
            sources, caller = self._made_by(frame, Y), self._frames[-1]
            caller.children.append((Y, sources))
            caller.unread = (caller.unread - frame.sources) | sources
            return Y, backprop

        return watched

    def _enter(self, model: Any, X: Any) -> _Frame:
        caller = self._frames[-1]
        known = [*reversed(caller.children), (caller.X, caller.sources)]
        if caller.model is not None and stock_module(caller.model) in ("concatenate", "add"):
            known = [(X, caller.sources)]  # each branch gets the same input
        found = next((sources for value, sources in known if value is X), None)
        sources = known[0][1] if found is None else found
        if layer := self._layout.layers.get(id(model)):
            is_repeat = caller.model is None and layer.node.calls > 1
            sources = frozenset(layer.node.inputs) if is_repeat else sources
            layer.node.inputs = sorted({*layer.node.inputs, *sources})
            layer.node.glued |= found is None and caller.layer.node.definition is not None
        return _Frame(model, layer or caller.layer, X, sources)

    def _made_by(self, frame: _Frame, Y: Any) -> Sources:
        if not frame.children:
            return (
                frozenset([frame.layer.name]) if frame.layer.model is frame.model else frame.sources
            )
        if stock_module(frame.model) == "residual":
            return frame.unread | frame.sources
        passed_on = (sources for value, sources in reversed(frame.children) if value is Y)
        return next(passed_on, frame.unread)

    def _note_unregistered(self, model: Any) -> None:
        values = [value for param in params_of(model) if (value := param.value()) is not None]
        if values and id(model) not in self.unregistered:
            path, size = self.layer.name, sum(value.size for value in values)
            self.unregistered[id(model)] = UnregisteredTensor(
                layer=path, holder=path, location=self.location(), size=size
            )


class UnitWatcher:
    def __init__(self, layout: Layout, watcher: Watcher) -> None:
        self._layout, self._watcher = layout, watcher
        self._inputs: dict[tuple[str, str, int], list[Array]] = {}
        self._sites: dict[tuple[str, str, int], dict[str, Any]] = {}
        self._is_inside = False
        self._squashed: list[Array] = []  # the latest result of a squash
        self.squashes: list[BoundedCall] = []  # those that led to it, the last one first

    @contextmanager
    def watching(self) -> Iterator[None]:
        every = {id(layer.ops): layer.ops for layer in self._layout.model.walk()}
        with ExitStack() as stack:
            for ops in every.values():
                for name in {*_RECTIFIERS, *_SQUASHES, "clipped_linear"} - set(vars(ops)):
                    setattr(ops, name, partial(self._seen, name, getattr(ops, name)))
                    stack.callback(delattr, ops, name)
            yield

    def is_squashed(self, output: Any) -> bool:
        """Whether this is the result of the latest squash."""
        pairs = zip(floats_in(output), self._squashed, strict=False)
        return any(np.array_equal(given, made) for given, made in pairs)

    def results(self) -> Iterator[Units]:
        for key, site in self._sites.items():
            yield Units(**site | _summary(site["function"], np.concatenate(self._inputs[key])))

    def _seen(self, name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        given = floats_in(args[:1])
        if self._is_inside or not given or given[0].ndim < 2:
            return function(*args, **kwargs)
        watcher = self._watcher
        site: dict[str, Any] = {
            "function": name,
            "layer": watcher.layer.name,
            "location": watcher.location(),
        }
        follows = self.is_squashed(given[0])
        self._note(site, given[0], kwargs)
        self._is_inside = True  # swish calls sigmoid, which is not a unit of its own
        try:
            result = function(*args, **kwargs)
        finally:
            self._is_inside = False
        if name in _SQUASHES:
            self.squashes = [BoundedCall(**site), *(self.squashes if follows else ())]
            self._squashed = [array.copy() for array in floats_in(result)]
        return result

    def _note(self, site: dict[str, Any], given: Array, settings: dict[str, Any]) -> None:
        if site["function"] == "clipped_linear":
            if settings.get("min_val", 0) or settings.get("offset", 0):
                return  # it has no off side
            site = site | {"function": "relu_k"}
        key = site["layer"], site["function"], given.shape[-1]
        self._sites.setdefault(key, site | {"sources": self._watcher.sources, "units": key[2]})
        self._inputs.setdefault(key, []).append(given.reshape(-1, key[2]).astype(np.float64))


def _summary(function: str, rows: Array) -> dict[str, Any]:
    if function in _RECTIFIERS:
        peaks = rows.max(0) - OFF_BELOW[_RECTIFIERS[function]]
        return {"family": "dead", "count": len(rows), **peak_facts(peaks.tolist())}
    if function == "softmax":
        largest = 1 / np.exp(rows - rows.max(1, keepdims=True)).sum(1)
        family, flat = "one-hot", (largest > ONE_HOT) & (rows.shape[1] > 1)
    else:
        family, flat = "saturated", np.abs(rows) > FLAT_BEYOND[function]
    share = float(flat.mean())
    return {"family": family, "count": flat.size, "share": share, "share_at_unit_scale": share}
