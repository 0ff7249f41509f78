"""Following one run's lifecycle hooks without registering a plugin for all runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pytest_modelhealth.exam.setting import Setting


def tapped(setting: Setting, observer: object) -> Setting:
    """The observer's `step_start` is called after `pytest_modelhealth_step_start`, and so on."""
    return replace(setting, hook=_Hooks(setting.hook, observer))


class _Hooks:
    def __init__(self, hook: Any, observer: object) -> None:
        self._hook, self._observer = hook, observer

    def __getattr__(self, name: str) -> Any:
        caller = getattr(self._hook, name)
        tap = getattr(self._observer, name.removeprefix("pytest_modelhealth_"), None)
        return caller if tap is None else _Caller(caller, tap)


class _Caller:
    def __init__(self, caller: Any, tap: Callable[..., None]) -> None:
        self._caller, self._tap = caller, tap

    def __call__(self, **arguments: Any) -> None:
        __tracebackhide__ = True
        self._caller(**arguments)
        self._tap(**arguments)

    def get_hookimpls(self) -> list[Any]:
        return [*self._caller.get_hookimpls(), self._tap]
