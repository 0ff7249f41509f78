"""Released names can never change. This pins them, and the reference must list each."""

import dataclasses
import inspect
import re

import pytest

import pytest_modelhealth as package
from pytest_modelhealth import hookspecs
from pytest_modelhealth.checks import CHECK_KINDS, KINDS
from pytest_modelhealth.cli import main
from pytest_modelhealth.plugin.marker import MarkOptions
from pytest_modelhealth.spec.options import NAMES
from scripts.list_checks import with_table
from tests.support.paths import ROOT

DOCS = ROOT / "docs"
REFERENCE = (DOCS / "reference.md").read_text(encoding="utf-8")

SIGNATURES = {
    "Allow": "kind layers reason",
    "DumpAnalyzer": "summary_dir mem_limit",
    "Finding": "kind layer step message hint location evidence symptoms source level",
    "OperatorOverflowWatchpoint": "tensors",
    "TensorAllZeroWatchpoint": "tensors zero_percentage_ge",
    "TensorChangeAboveThresholdWatchpoint": "tensors abs_mean_update_ratio_gt epsilon",
    "TensorChangeBelowThresholdWatchpoint": "tensors abs_mean_update_ratio_lt epsilon",
    "TensorOverflowWatchpoint": "tensors",
    "TensorRangeWatchpoint": "tensors range_start_inclusive range_end_inclusive "
    "range_percentage_lt range_percentage_gt max_min_lt max_min_gt",
    "TensorTooLargeWatchpoint": "tensors abs_mean_gt max_gt min_gt mean_gt",
    "TensorTooSmallWatchpoint": "tensors abs_mean_lt max_lt min_lt mean_lt",
    "TensorUnchangedWatchpoint": "tensors rtol atol",
    "Watchpoint": "tensors thresholds",
    "examine": "model options",
    "model_health": "options",
    "record": "model to steps options",
    "set_dump": "target enabled",
}
MEMBERS = {
    "DumpAnalyzer": "check_watchpoints export_graphs get_input_nodes get_iterations "
    "get_output_nodes get_ranks list_affected_nodes select_nodes select_tensor_statistics "
    "select_tensors summary_statistics",
    "Health": "activation_rms assert_healthy dump findings grad_norm loss notes prediction "
    "skipped stat update_ratio weight_norm",
    "Series": "layers max min spread steps to_numpy",
    "Watchpoint": "accepts_nonfinite measure name values",
    "parity": "accumulated cached compiled differs route training variant",
    "strategies": "batches configs settings",
    "synthetic": "docs graphs images labels normal series tokens uniform",
}
OPTIONS = (
    "model overrides user_dir component inputs targets loss compute_loss output optimizer "
    "scheduler clip_norm accumulate precision dropout train steps seed device checks allow watch "
    "compare causal padding_mask batch_dim keep tolerance"
).split()
FLAGS = (
    "against update report seed steps device missing-device dump tensorboard break break-at".split()
)
INI_KEYS = "against seed steps device missing_device config".split()
HOOKS = (
    "load_config model_options backend check run_start step_start step_end evaluation_start "
    "evaluation_end run_end"
).split()
COMMANDS = {
    "debug": "all layers dimensions parameters gradients attributes print-step0 print-step1 "
    "print-step2 print-step3 use-gpu gpu-id break break-at",
    "run": "all dump",
    "check": "all",
    "diff": "all",
    "init": "",
}


def assert_pinned_and_listed(found, pinned):
    assert sorted(found) == sorted(pinned)
    assert [name for name in pinned if not re.search(rf"`{name}[`(= ]", REFERENCE)] == []


def test_names():
    assert_pinned_and_listed(package.__all__, {*SIGNATURES, *MEMBERS, "ModelHealthError"})


@pytest.mark.parametrize("name", SIGNATURES)
def test_arguments(name):
    assert list(inspect.signature(getattr(package, name)).parameters) == SIGNATURES[name].split()


@pytest.mark.parametrize("name", MEMBERS)
def test_members(name):
    members = [one for one in dir(getattr(package, name)) if one[0].isalpha()]
    assert_pinned_and_listed(members, MEMBERS[name].split())


def test_the_fields_of_a_finding():
    fields = [field.name for field in dataclasses.fields(package.Finding)]
    assert_pinned_and_listed(fields, SIGNATURES["Finding"].split())


def test_options():
    assert_pinned_and_listed(NAMES, OPTIONS)
    assert sorted(MarkOptions.__annotations__) == sorted(OPTIONS)


def test_kinds():
    page = (DOCS / "checks.md").read_text(encoding="utf-8")
    assert with_table(page) == page, "Run python scripts/list_checks.py"
    assert set(re.findall(r"^### `(.*)`", page, re.MULTILINE)) == set(CHECK_KINDS)
    assert [kind for kind in KINDS if f"`{kind}`" not in page + REFERENCE] == []


def test_flags_and_ini_keys(pytester):
    text = pytester.runpytest("--help").stdout.str()
    flags = set(re.findall(r"^  (--modelhealth[\w-]*)", text, re.MULTILINE))
    assert_pinned_and_listed(flags, ["--modelhealth", *(f"--modelhealth-{one}" for one in FLAGS)])
    keys = re.findall(r"^  (modelhealth_\w+)", text, re.MULTILINE)
    assert_pinned_and_listed(keys, [f"modelhealth_{key}" for key in INI_KEYS])


def test_fixtures(pytester):
    text = pytester.runpytest("--fixtures").stdout.str()
    found = re.findall(r"^(\w+) -- .*modelhealth/plugin", text, re.MULTILINE)
    pinned = ["health", "modelhealth_model", "modelhealth_inputs", "modelhealth_targets"]
    assert_pinned_and_listed(found, pinned)


def test_hooks():
    found = [name for name in dir(hookspecs) if name.startswith("pytest_")]
    assert_pinned_and_listed(found, [f"pytest_modelhealth_{hook}" for hook in HOOKS])


@pytest.mark.parametrize("command", COMMANDS)
def test_commands(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    starts = "\n".join(re.findall(r"^  (-\S.*?)(?:  |$)", text, re.MULTILINE))
    shared = {"help", *(option.replace("_", "-") for option in OPTIONS)}
    own = [f"--{flag}" for flag in set(re.findall(r"--([\w-]+)", starts)) - shared]
    assert_pinned_and_listed(own, [f"--{flag}" for flag in COMMANDS[command].split()])
    assert f"| `{command} " in REFERENCE
