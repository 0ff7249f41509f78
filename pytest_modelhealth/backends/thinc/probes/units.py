"""Dead and saturated units, from the activation calls that layers make through their `ops`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from pytest_modelhealth.backends.limits import FLAT_BEYOND, OFF_BELOW, ONE_HOT, peak_facts
from pytest_modelhealth.backends.thinc.layout import Layout
from pytest_modelhealth.backends.thinc.probes.watcher import Watcher
from pytest_modelhealth.backends.thinc.values import Array, floats_in
from pytest_modelhealth.dump.facts import BoundedCall, Units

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
