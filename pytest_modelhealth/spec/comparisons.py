"""Declared comparisons: two routes through one model that must agree. This imports no torch."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_modelhealth.errors import ArgumentError

Function = Callable[..., Any] | str  # or its dotted name, where only text can be given


@dataclass(frozen=True)
class Comparison:
    """One entry of `compare=`. The functions of `parity` make them."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def kind(self) -> str:
        return "ignored-option" if self.name == "differs" else "mismatch"

    def __repr__(self) -> str:
        """Without values, which may be large or secret."""
        if self.name in ("route", "variant", "training"):
            given = [one for one in self.arguments.values() if one is not None]
            is_command = self.name == "training" and not callable(given[0])
            shown = ["..."] if is_command else [_name_of(one) for one in given]
        else:
            shown = [f"{key}={_brief(value)}" for key, value in self.arguments.items()]
        return f"parity.{self.name}({', '.join(shown)})"


def route(run: Function, against: Function | None = None) -> Comparison:
    """`run(model, *args, **kwargs)` returns the model's prediction, or what `against` returns."""
    _require_function("route", run, "run(model, *args, **kwargs)")
    if against is not None:
        _require_function("route", against, "against(model, *args, **kwargs)")
    return Comparison("route", {"run": run, "against": against})


def variant(change: Function) -> Comparison:
    """`change(model)` edits a copy, or returns another model. Prediction and gradients stay."""
    _require_function("variant", change, "change(model)")
    return Comparison("variant", {"change": change})


def cached() -> Comparison:
    """Decoding with `past_key_values` gives the logits of one full pass."""
    return Comparison("cached")


def compiled(**options: Any) -> Comparison:
    """`torch.compile(model, **options)` gives the same prediction and gradients."""
    return Comparison("compiled", options)


def accumulated(parts: int = 2) -> Comparison:
    """The batch in parts gives the gradients of the whole."""
    if type(parts) is not int or parts < 2:
        raise ArgumentError(f"parity.accumulated takes parts=2 or more, not {parts!r:.80}.")
    return Comparison("accumulated", {"parts": parts})


def training(other: Callable[[], Any] | str | Sequence[str | os.PathLike[str]]) -> Comparison:
    """The function or command `other` gives the weights that `train=` gives, after each step."""
    if not callable(other) and not (other and isinstance(other, str | list | tuple)):
        raise ArgumentError(
            "parity.training takes a function or a command line, as train= does, "
            f"not {type(other).__name__}."
        )
    return Comparison("training", {"other": other})


def differs(**changed: Any) -> Comparison:
    """The prediction changes when `forward` gets these keywords."""
    if not changed:
        raise ArgumentError("parity.differs needs a keyword of forward, as in differs(scale=2.0).")
    return Comparison("differs", changed)


def _require_function(name: str, given: object, form: str) -> None:
    if not callable(given) and not isinstance(given, str):
        raise ArgumentError(
            f"parity.{name} takes a function {form} or its dotted name, not {type(given).__name__}."
        )


def _name_of(function: object) -> str:
    if isinstance(function, str):
        return function
    return getattr(function, "__name__", type(function).__name__)


def _brief(value: object) -> str:
    return repr(value) if value is None or isinstance(value, int | float) else "..."
