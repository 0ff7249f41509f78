"""Command-line flags and ini keys."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import pytest

_RUN_OPTIONS = {
    "seed": "the seed of weights and synthetic data",
    "steps": "the number of training steps",
    "device": "the device, such as cpu or cuda",
}
_POLICIES = ("cpu", "skip", "fail")
_REPORT_SUFFIXES = (".md", ".html", ".json")
_LISTING_ONLY = ("collectonly", "setuponly", "showfixtures", "show_fixtures_per_test", "cacheshow")


def add(parser: pytest.Parser) -> None:
    group = parser.getgroup("modelhealth", "model health")
    group.addoption(
        "--modelhealth",
        action="store_true",
        help="Compare each model with its baseline, collect *.modelhealth.{toml,yaml,yml,json} "
        "files, print the model health summary, and fail if no model was examined.",
    )
    group.addoption(
        "--modelhealth-update",
        action="store_true",
        help="Write baselines to __modelhealth__/ beside each test file. Implies --modelhealth.",
    )
    group.addoption(
        "--modelhealth-against",
        metavar="REF",
        help="Compare each model with itself at the merge base of this git ref, and read no "
        "committed baseline. Implies --modelhealth.",
    )
    parser.addini("modelhealth_against", "The git ref that --modelhealth compares with.")
    group.addoption(
        "--modelhealth-report",
        action="append",
        default=[],
        metavar="PATH",
        help="Write a report, as .md, .html or .json. May repeat.",
    )
    for name, meaning in _RUN_OPTIONS.items():
        group.addoption(
            f"--modelhealth-{name}", metavar=name.upper(), help=f"Set {meaning}, over any mark."
        )
        kind = None if name == "device" else _number_type()
        parser.addini(f"modelhealth_{name}", f"The default for {meaning}.", kind, default="")
    policy = "What a test does when its device is missing: cpu (the default), skip or fail."
    group.addoption("--modelhealth-missing-device", choices=_POLICIES, help=policy)
    parser.addini("modelhealth_missing_device", policy)
    parser.addini("modelhealth_config", "The config file of the model for tests that name none.")
    group.addoption(
        "--modelhealth-dump", metavar="DIR", help="Keep each test's dump in a folder under DIR."
    )
    group.addoption(
        "--modelhealth-tensorboard",
        metavar="DIR",
        help="Write each test's statistics as TensorBoard events in a folder under DIR.",
    )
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
    """Refuse a bad flag or ini value before any model is built."""
    missing_device(config)
    if config.getoption("modelhealth_update") and config.getoption("modelhealth_against"):
        raise pytest.UsageError(
            "--modelhealth-against reads no baseline, so --modelhealth-update has none to write. "
            "To accept a change, put the line that its failure prints in a commit message."
        )
    is_parallel = config.getoption("dist", "no") != "no" and config.getoption("tx", None)
    if is_parallel and wants_debugger(config):
        raise pytest.UsageError(
            "--modelhealth-break and --modelhealth-break-at cannot stop in an xdist worker, "
            "which has no terminal. Run with -n0."
        )
    for prefix, given in [
        ("--modelhealth-", command_line(config)),
        ("The ini key modelhealth_", ini_defaults(config)),
    ]:
        for name, value in given.items():
            _check_option(prefix + name, name, value)
    for name in ("dump", "tensorboard"):
        path = folder(config, name)
        if path and path.exists() and not path.is_dir():
            raise pytest.UsageError(f"--modelhealth-{name} needs a folder, and {path} is a file.")
    for path in reports(config):
        if path.suffix.lower() not in _REPORT_SUFFIXES or path.is_dir():
            raise pytest.UsageError(
                f"--modelhealth-report needs a file that ends in .md, .html or .json, not {path}."
            )


def command_line(config: pytest.Config) -> dict[str, Any]:
    given = {name: config.getoption(f"modelhealth_{name}") for name in _RUN_OPTIONS}
    return {name: value for name, value in given.items() if value is not None}


def ini_defaults(config: pytest.Config) -> dict[str, Any]:
    return {name: value for name in _RUN_OPTIONS if (value := ini(config, name)) != ""}


def missing_device(config: pytest.Config) -> Any:
    policy = config.getoption("modelhealth_missing_device") or ini(config, "missing_device")
    if policy and policy not in _POLICIES:
        raise pytest.UsageError(
            f"The ini key modelhealth_missing_device must be cpu, skip or fail, not {policy!r}."
        )
    return policy or "cpu"


def against(config: pytest.Config) -> str:
    """The git ref, if the gate compares with one. An empty flag switches off the ini key's."""
    if not config.getoption("modelhealth") or config.getoption("modelhealth_update"):
        return ""
    ref = config.getoption("modelhealth_against")
    return str(ini(config, "against") if ref is None else ref)


def of_project(config: pytest.Config) -> set[str]:
    """The options that conftest.py files add: those that pytest did not know before it read any."""
    return vars(config.option).keys() - vars(config.known_args_namespace).keys()


def folder(config: pytest.Config, name: str) -> Path | None:
    given = config.getoption(f"modelhealth_{name}")
    return config.invocation_params.dir / Path(given).expanduser() if given else None


def reports(config: pytest.Config) -> list[Path]:
    given = config.getoption("modelhealth_report")
    return [config.invocation_params.dir / Path(path).expanduser() for path in given]


def wants_debugger(config: pytest.Config) -> bool:
    at = config.getoption("modelhealth_break_at")
    return bool(config.getoption("modelhealth_break")) or at is not None


def on_github() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true" or bool(os.environ.get("GITHUB_STEP_SUMMARY"))


def runs_tests(config: pytest.Config) -> bool:
    return not any(config.getoption(name, False) for name in _LISTING_ONLY)


def ini(config: pytest.Config, name: str) -> Any:
    try:
        return config.getini(f"modelhealth_{name}")
    except TypeError as error:
        raise pytest.UsageError(str(error)) from None


def _number_type() -> Any:
    """From pytest 9 on, a number in a TOML file is refused unless its key is declared as one."""
    version = pytest.version_tuple[:2]
    return int | str if version >= (9, 2) else "int" if version >= (9, 0) else None


def _check_option(where: str, name: str, value: Any) -> None:
    from pytest_modelhealth.errors import ModelHealthError
    from pytest_modelhealth.spec.options import validated

    try:
        validated({name: value})
    except ModelHealthError as error:
        raise pytest.UsageError(f"{where}: {error}") from None
