"""The `optimizer` and `scheduler` options, each a function or a config mapping, and clipping."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pytest_modelhealth.errors import ArgumentError
from pytest_modelhealth.spec.config.arguments import parameters_of
from pytest_modelhealth.spec.config.targets import instantiate, is_call, target_of


def optimizer_factory(option: Any, where: str = "optimizer") -> Callable[[Any], Any]:
    """A function from a model to its optimizer."""
    if not isinstance(option, Mapping):
        if _first_parameter(option) == "params":  # torch.optim.SGD itself, or a partial of it
            return lambda model: option(model.parameters())
        return option  # type: ignore[no-any-return]
    target = _target(option, where, "torch.optim.AdamW")
    if _first_parameter(target) == "model":
        return lambda model: instantiate(option, where, model)
    return lambda model: instantiate(option, where, model.parameters())


def scheduler_factory(option: Any, where: str = "scheduler") -> Callable[[Any], Any]:
    """A function from an optimizer to its scheduler."""
    if not isinstance(option, Mapping):
        return option  # type: ignore[no-any-return]
    _target(option, where, "torch.optim.lr_scheduler.LinearLR")
    return lambda optimizer: instantiate(option, where, optimizer)


class HeldSchedule:
    """A schedule that moves once an epoch. It sets the first rate, and a short run ends there."""

    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("scheduler"), name)

    def step(self) -> None:
        """Leave the rate as it is."""


def held(factory: Callable[[Any], Any]) -> Callable[[Any], HeldSchedule]:
    return lambda optimizer: HeldSchedule(factory(optimizer))


class Clipping(float):
    """A `clip_norm` from a config, which may limit another norm than L2, or each "value"."""

    kind: float | str

    def __new__(cls, limit: float, kind: float | str = 2) -> Clipping:
        clipping = super().__new__(cls, limit)
        clipping.kind = kind
        return clipping

    def __call__(self, parameters: Iterable[Any]) -> None:
        from torch.nn import utils

        if self.kind == "value":
            utils.clip_grad_value_(parameters, float(self))
        else:
            utils.clip_grad_norm_(parameters, float(self), float(self.kind))


def clip(parameters: Iterable[Any], limit: float) -> None:
    """Clip torch's gradients as the `clip_norm` option says."""
    (limit if isinstance(limit, Clipping) else Clipping(limit))(parameters)


def _target(option: Mapping[str, Any], where: str, example: str) -> Callable[..., Any]:
    if not is_call(option):
        raise ArgumentError(f"{where} has no _target_. Name its class, such as {example!r}.")
    return target_of(option, where)


def _first_parameter(function: Callable[..., Any]) -> str | None:
    return next(iter(parameters_of(function)), None)
