"""`train=`: the user's own training code, stopped after a few steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pytest_modelhealth.adapters.locations import starts_user_code
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.redaction import redact
from pytest_modelhealth.run.command.launch import run_command
from pytest_modelhealth.run.context import RunContext, prepared
from pytest_modelhealth.run.following import Stopper, StopTraining
from pytest_modelhealth.run.parity import compare_trainings
from pytest_modelhealth.run.record import Recording
from pytest_modelhealth.run.sandbox.lifetime import Sandbox
from pytest_modelhealth.run.sandbox.notes import sandboxed
from pytest_modelhealth.run.signatures import check_training
from pytest_modelhealth.run.timeout import Alarm
from pytest_modelhealth.spec.options import Options

starts_user_code(__file__)


def run_training(options: Options, context: RunContext) -> Health:
    __tracebackhide__ = True
    compared = compare_trainings(options, context, lambda *given: _run(*given)._record)
    return _run(options, replace(context, compared=tuple(compared)))


def _run(options: Options, context: RunContext) -> Health:
    __tracebackhide__ = True
    if not callable(options.train):
        return run_command(options, context)
    check_training(options.train)
    return sandboxed(partial(_run_function, options), context)


def _run_function(options: Options, context: RunContext, sandbox: Sandbox) -> Callable[[], Health]:
    __tracebackhide__ = True
    if not isinstance(options.model, nn.Module):
        options = replace(options, model=None)
    alarm = Alarm()
    stopper = Stopper(
        options, context.root, context.dump_to, context.hook, alarm.reset, context.compared
    )
    recording = Recording(stopper, context.hook)
    with prepared(options, context.root):
        try:
            with sandbox.this_process(), recording, alarm, _StaysStopped(stopper):
                _call(options.train)
        except Exception as error:
            if isinstance(error, ModelHealthError) or not stopper.explains_errors:
                raise

    def conclude() -> Health:
        __tracebackhide__ = True
        return recording.health

    return conclude


class _StaysStopped:
    """Code that swallows the stop, as a bare `except:` does, meets it again at its next step."""

    def __init__(self, stopper: Stopper) -> None:
        self._stopper = stopper

    def __enter__(self) -> None:
        self._handle = register_optimizer_step_pre_hook(self._before_step)

    def __exit__(self, *error: object) -> None:
        self._handle.remove()

    def _before_step(self, *step: object) -> None:
        if self._stopper.is_closed:
            raise StopTraining


def _call(train: Any) -> None:
    __tracebackhide__ = True
    try:
        train()
    except SystemExit as stop:
        if stop.code:
            raise ModelHealthError(
                f"The training function exited with status {redact(repr(stop.code))}. If it parses "
                "sys.argv, pass its command line as train= instead."
            ) from stop
