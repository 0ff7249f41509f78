"""The contract between a run and a framework: the job, and what it tells those who follow it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_modelhealth.dump.records import Record, Run
from pytest_modelhealth.spec.options import Options

DEFAULT_RATE = 1e-3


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


@dataclass(frozen=True)
class Job:
    """One model to train for a few steps, under a seed that is already set."""

    model: Any
    options: Options
    record: Record  # to fill; `header.run` already holds the seed, the device and the checks
    hook: Callbacks
    root: Path  # locations under it are written as relative paths
    borrowed: bool  # the user's own instance, to be left as it was found
    build: Callable[[], Any] | None = None  # makes a fresh model, if the user gave a way to


# Runs the job and returns a function that gives the final prediction.
Backend = Callable[[Job], Callable[[], Any]]


def note_default_optimizer(run: Run) -> None:
    run.default_optimizer = True
    run.inferred["optimizer"] = f"Adam at {DEFAULT_RATE:g}"
