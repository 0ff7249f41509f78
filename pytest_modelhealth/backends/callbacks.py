"""What a run tells those who follow it."""

from __future__ import annotations

from typing import Any

from pytest_modelhealth.spec.options import Options


class Callbacks:
    """Does nothing. Override the events that you need; `hookspecs.py` says when each comes."""

    @property
    def needs_evaluation(self) -> bool:
        """If not, a run with no probes leaves the prediction until someone asks for it."""
        return False

    def run_start(self, model: Any, options: Options) -> None: ...

    def step_start(self, model: Any, step: int) -> None: ...

    def step_end(self, model: Any, step: int, loss: float | None) -> None: ...

    def evaluation_start(self, model: Any) -> None: ...

    def evaluation_end(self, model: Any, prediction: Any) -> None: ...
