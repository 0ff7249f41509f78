"""Watches the first pass: which layer feeds which, and which layers the model does not list."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from pytest_modelhealth.backends.listeners import Call
from pytest_modelhealth.backends.thinc.layout import Layer, Layout, params_of
from pytest_modelhealth.backends.thinc.paths import stock_module
from pytest_modelhealth.checks.kinds.unregistered import UnregisteredTensor

Sources = frozenset[str]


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
