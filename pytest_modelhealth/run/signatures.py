"""Refuses a function of the user's that could not be called as the run will call it."""

from __future__ import annotations

from inspect import signature
from typing import Any

from pytest_modelhealth.errors import ArgumentError, ModelHealthError
from pytest_modelhealth.spec.options import Options

_CALLED_WITH = {
    "loss": ("output", "targets"),
    "compute_loss": ("model", "inputs", "targets"),
    "optimizer": ("model",),
    "scheduler": ("optimizer",),
}


def check_factory(factory: Any) -> None:
    if problem := _misfit(factory, ()):
        name = getattr(factory, "__name__", "factory")
        raise ModelHealthError(
            f"The model's factory is called with no arguments, and {name} is {problem}. "
            f"Pass model=lambda: {name if name.isidentifier() else 'Model'}(...)."
        )


def check_functions(options: Options) -> None:
    for name, arguments in _CALLED_WITH.items():
        if problem := _misfit(getattr(options, name), arguments):
            listed = ", ".join(arguments)
            raise ArgumentError(
                f"{name} is called as {name}({listed}), which this one does not accept: {problem}. "
                f"Pass {name}=lambda {listed}: ..."
            )


def check_training(train: Any) -> None:
    if problem := _misfit(train, ()):
        raise ModelHealthError(
            f"train= is called with no arguments, and this function is {problem}. "
            "Pass train=lambda: main(...)."
        )


def _misfit(function: Any, arguments: tuple[str, ...]) -> str | None:
    """Why the signature refuses these arguments. A decorator may supply some, so its own counts."""
    try:
        parameters = signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return None
    try:
        parameters.bind(*arguments)
    except TypeError as error:
        return str(error)
    return None
