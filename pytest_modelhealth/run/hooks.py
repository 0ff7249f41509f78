"""The hooks of a run. Built-in loaders, backends and checks register as a third party's do."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

import pluggy

from pytest_modelhealth import hookspecs
from pytest_modelhealth.adapters.job import Callbacks
from pytest_modelhealth.dump.analyzer import DumpAnalyzer
from pytest_modelhealth.dump.finding import Finding, Verdict
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.health.series import Presentation
from pytest_modelhealth.run import running_item
from pytest_modelhealth.spec.options import Options

Review = Callable[
    [DumpAnalyzer, Verdict], Verdict
]  # adds to what the checks said, as the gate does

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
    "adapters.frameworks",
    "adapters.torch.lightning",
    "checks.partial",
    "checks.builtin",
)


@dataclass(frozen=True)
class Hooks(Callbacks):
    """The plugins that apply to a run, and after them what follows this run alone."""

    relay: Any  # pluggy's
    callbacks: tuple[Callbacks, ...] = ()
    reviews: tuple[Review, ...] = ()
    is_repeat: bool = False
    presentation: Presentation = field(default_factory=Presentation)

    @property
    def needs_evaluation(self) -> bool:
        return bool(
            self.relay.pytest_modelhealth_evaluation_start.get_hookimpls()
            or self.relay.pytest_modelhealth_evaluation_end.get_hookimpls()
            or any(one.needs_evaluation for one in self.callbacks)
        )

    @property
    def may_alter_the_model(self) -> bool:
        """Whether a plugin's callback is handed the model as it trains."""
        events = ("run_start", "step_start", "step_end")
        callers = (getattr(self.relay, f"pytest_modelhealth_{event}") for event in events)
        return any("model" in one.argnames for caller in callers for one in caller.get_hookimpls())

    def run_start(self, model: Any, options: Options) -> None:
        __tracebackhide__ = True
        self._tell("run_start", model=model, options=options)

    def step_start(self, model: Any, step: int) -> None:
        __tracebackhide__ = True
        self._tell("step_start", model=model, step=step)

    def step_end(self, model: Any, step: int, loss: float | None) -> None:
        __tracebackhide__ = True
        self._tell("step_end", model=model, step=step, loss=loss)

    def evaluation_start(self, model: Any) -> None:
        __tracebackhide__ = True
        self._tell("evaluation_start", model=model)

    def evaluation_end(self, model: Any, prediction: Any) -> None:
        __tracebackhide__ = True
        self._tell("evaluation_end", model=model, prediction=prediction)

    def check(self, dump: DumpAnalyzer) -> list[Finding]:
        __tracebackhide__ = True
        results = [] if self.is_repeat else self.relay.pytest_modelhealth_check(dump=dump)
        return [one for found in results for one in found]

    def review(self, dump: DumpAnalyzer, verdict: Verdict) -> Verdict:
        __tracebackhide__ = True
        for review in self.reviews:
            verdict = review(dump, verdict)
        return verdict

    def run_end(self, health: Health) -> None:
        __tracebackhide__ = True
        if not self.is_repeat:
            self.relay.pytest_modelhealth_run_end(health=health)

    def _tell(self, event: str, **arguments: Any) -> None:
        __tracebackhide__ = True
        getattr(self.relay, f"pytest_modelhealth_{event}")(**arguments)
        for one in self.callbacks:
            getattr(one, event)(**arguments)


def current_hooks() -> Hooks:
    """Those of the running test, or outside pytest those of installed packages."""
    if test := running_item.current():
        manager, relay = test
        register_builtins(manager)
        return Hooks(relay())
    return Hooks(_own_manager().hook)


def register_builtins(manager: pluggy.PluginManager) -> None:
    """Add ours and those that other packages list under the `pytest_modelhealth` entry point."""
    names = [f"pytest_modelhealth.{name}" for name in _BUILT_IN]
    if manager.has_plugin(names[-1]):
        return
    for name in names:
        manager.register(import_module(name), name)
    manager.load_setuptools_entrypoints(ENTRY_POINTS)


@cache
def _own_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("pytest")
    manager.add_hookspecs(hookspecs)
    register_builtins(manager)
    return manager
