"""Sees every layer call by wrapping `Model`'s three ways to run, so no model is touched."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from thinc.api import Model

from pytest_modelhealth.backends.listeners import Call, Listeners

Backprop = Callable[[Any], Any]


def _shortcuts(call: Call) -> tuple[Call, Call]:
    """`call(model, X, is_train)` returns the output and its `Backprop`."""
    return lambda model, X: call(model, X, True), lambda model, X: call(model, X, False)[0]


listening = Listeners(Model, ("__call__", "begin_update", "predict"), _shortcuts).listening
