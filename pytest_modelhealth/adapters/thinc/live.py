"""A Thinc model's layers as `LiveLayer`s."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from thinc.api import Model

from pytest_modelhealth.adapters.listeners import Call
from pytest_modelhealth.adapters.thinc.layout import (
    kind_of,
    listening,
    named_layers,
    params_of,
    users_forward,
)
from pytest_modelhealth.adapters.thinc.private import forward_of
from pytest_modelhealth.adapters.thinc.values import Array


class ThincLayer:
    def __init__(self, model: Any, paths: list[str]) -> None:
        self._model = model
        self.paths, self.kind = paths, kind_of(model)
        self.forward = users_forward(model) or forward_of(model)
        self.is_stock = users_forward(model) is None

    def dimensions(self) -> dict[str, Any]:
        return {name: self._model.maybe_get_dim(name) for name in self._model.dim_names}

    def attributes(self) -> dict[str, Any]:
        return dict(self._model.attrs)

    def parameters(self) -> dict[str, Array | None]:
        return {param.name: param.value() for param in params_of(self._model)}

    def gradients(self) -> dict[str, Array | None]:
        return {param.name: param.gradient() for param in params_of(self._model)}

    def watched(
        self, enter: Callable[[], None], leave: Callable[[], None]
    ) -> AbstractContextManager[None]:
        def listener(call: Call) -> Call:
            def announced(model: Any, X: Any, is_train: bool) -> Any:
                __tracebackhide__ = True
                if model is not self._model:
                    return call(model, X, is_train)
                enter()
                try:
                    return call(model, X, is_train)
                finally:
                    leave()

            return announced

        return listening(listener)


def thinc_layers(model: Any, component: str | None) -> Iterator[ThincLayer]:
    if not isinstance(model, Model):
        from pytest_modelhealth.adapters.thinc.component import chosen_pipe

        model = chosen_pipe(model, component).model
    paths = defaultdict(list)
    for path, layer in named_layers(model):
        paths[id(layer)].append(path)
    return (ThincLayer(layer, paths[id(layer)]) for layer in model.walk())
