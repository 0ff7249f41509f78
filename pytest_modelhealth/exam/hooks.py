"""The built-in loaders, backends and checks, registered as any third party's are."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any

import pluggy

from pytest_modelhealth import hookspecs

ENTRY_POINTS = "pytest_modelhealth"
# None of these imports a framework until it is handed one of that framework's models.
_BUILT_IN = (
    "spec.config.native",
    "spec.config.varied",
    "spec.search",
    "spec.config.hydra",
    "spec.config.lightning_cli",
    "spec.config.huggingface",
    "spec.config.basicts",
    "spec.config.thinc",
    "backends.frameworks",
    "backends.torch.lightning",
    "checks.partial",
    "checks.builtin",
)


def register_builtins(manager: pluggy.PluginManager) -> None:
    """Add ours and those that other packages list under the `pytest_modelhealth` entry point."""
    names = [f"pytest_modelhealth.{name}" for name in _BUILT_IN]
    if manager.has_plugin(names[-1]):
        return
    for name in names:
        manager.register(import_module(name), name)
    manager.load_setuptools_entrypoints(ENTRY_POINTS)


@cache
def standalone_hook() -> Any:
    """The hooks outside pytest, for `examine`, `record` and the command line."""
    manager = pluggy.PluginManager("pytest")
    manager.add_hookspecs(hookspecs)
    register_builtins(manager)
    return manager.hook
