"""The debugger behind `--modelhealth-break` and `--modelhealth-break-at`."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING

import pytest

from pytest_modelhealth.plugin import flags

if TYPE_CHECKING:
    from pytest_modelhealth.exam.debugging import Debugger
    from pytest_modelhealth.exam.setting import Setting
    from pytest_modelhealth.spec.options import Options


def debugger_for(config: pytest.Config, options: Options, setting: Setting) -> Debugger | None:
    if not flags.wants_debugger(config):
        return None
    from pytest_modelhealth.exam.debugging import Debugger

    def announce(text: str) -> None:
        capture = config.pluginmanager.getplugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            print(f"\n{text}", flush=True)

    return Debugger(options, setting, config.getoption("modelhealth_break_at"), announce)
