"""`--modelhealth-break` and `--modelhealth-break-at`."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from pytest_modelhealth.exam.debugging import Debugger
    from pytest_modelhealth.exam.setting import Setting
    from pytest_modelhealth.spec.options import Options


def add_flags(group: pytest.OptionGroup) -> None:
    group.addoption(
        "--modelhealth-break",
        action="store_true",
        help="On a finding, stop in the debugger inside the guilty layer, at the failing step.",
    )
    group.addoption(
        "--modelhealth-break-at",
        metavar="GLOB",
        help="Stop in the debugger inside the first layer that matches GLOB.",
    )


def check(config: pytest.Config) -> None:
    is_parallel = config.getoption("dist", "no") != "no" and config.getoption("tx", None)
    if _is_wanted(config) and is_parallel:
        raise pytest.UsageError(
            "--modelhealth-break and --modelhealth-break-at cannot stop in an xdist worker, "
            "which has no terminal. Run with -n0."
        )


def debugger_for(config: pytest.Config, options: Options, setting: Setting) -> Debugger | None:
    if not _is_wanted(config):
        return None
    from pytest_modelhealth.exam.debugging import Debugger

    def announce(text: str) -> None:
        capture = config.pluginmanager.getplugin("capturemanager")
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            print(f"\n{text}", flush=True)

    return Debugger(options, setting, config.getoption("modelhealth_break_at"), announce)


def _is_wanted(config: pytest.Config) -> bool:
    at = config.getoption("modelhealth_break_at")
    return bool(config.getoption("modelhealth_break")) or at is not None
