"""`train=`: the user's own training code, stopped after a few steps."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pytest_modelhealth.backends.devices import current_device, is_available
from pytest_modelhealth.backends.locations import starts_user_code
from pytest_modelhealth.backends.seeding import seeded
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.exam.command.launch import run_command
from pytest_modelhealth.exam.following import Stopper, StopTraining
from pytest_modelhealth.exam.patience import Alarm
from pytest_modelhealth.exam.record import Recording
from pytest_modelhealth.exam.setting import Setting
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.spec.config.user_code import importable
from pytest_modelhealth.spec.options import Options

starts_user_code(__file__)


def run_training(options: Options, setting: Setting) -> Health:
    __tracebackhide__ = True
    if not callable(options.train):
        return run_command(options, setting)
    _require_no_arguments(options.train)
    if not isinstance(options.model, nn.Module):
        options = replace(options, model=None)
    device = options.device if is_available(options.device) else "cpu"
    alarm = Alarm()
    stopper = Stopper(options, setting.root, setting.dump_to, setting.hook, alarm.reset)
    recording = Recording(stopper, setting.hook)
    with importable(options.user_dir, setting.root), current_device(device), seeded(options.seed):
        try:
            with recording, alarm, _StaysStopped(stopper):
                _call(options.train)
        except Exception as error:
            if isinstance(error, ModelHealthError) or not stopper.explains_errors:
                raise
    return recording.health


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
                f"The training function exited with status {stop.code!r}. If it parses sys.argv, "
                "pass its command line as train= instead."
            ) from stop


def _require_no_arguments(train: Any) -> None:
    try:
        inspect.signature(train).bind()
    except ValueError:
        return  # it has no signature to read
    except TypeError as error:
        raise ModelHealthError(
            f"train= is called with no arguments, and this function is {error}. "
            "Pass train=lambda: main(...)."
        ) from None
