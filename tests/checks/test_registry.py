"""A check that cannot run is listed as skipped, and the kinds come from the files."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_modelhealth import examine, record
from pytest_modelhealth.checks import CHECK_KINDS
from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.checks.registry import all_checks, run_checks
from pytest_modelhealth.dump.ranks import whole
from tests.support.parts import classifier


def test_each_file_holds_the_checks_of_the_kind_that_it_is_named_for():
    for check in all_checks():
        assert type(check).__module__.split(".")[3] == check.kind.replace("-", "_")
    assert {check.kind for check in all_checks()} == set(CHECK_KINDS)


@pytest.mark.parametrize("check", [one for one in all_checks() if one.needs], ids=lambda c: c.kind)
def test_a_check_whose_facts_were_not_measured_is_skipped(check):
    saved = whole(examine(**classifier()).dump)
    saved.header.measured, saved.header.probes, saved.header.skipped = [], {}, {}
    results = [one for one in run_checks(Evidence(saved)) if one.kind == check.kind]
    assert [(one.level, "did not measure" in one.message) for one in results] == [("skipped", True)]


def test_the_registry_loads_with_no_framework_and_no_pytest():
    code = (
        "import sys, pytest_modelhealth.checks as c; assert c.KINDS and 'numpy' not in sys.modules;"
        "from pytest_modelhealth.checks.registry import all_checks; assert all_checks();"
        "assert not {'torch', 'pytest', 'pluggy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_loss_of_no_known_form_is_skipped():
    health = examine(**classifier() | {"loss": lambda y, t: y.exp().sum(-1).log().mean()})
    assert {"loss-misuse", "initial-loss"} <= set(health.skipped)


@pytest.mark.parametrize(("late_rate", "kinds"), [(0.01, []), (30, ["unstable-step"])])
def test_a_loss_that_explodes_late_in_a_recording_is_found(late_rate, kinds):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with record(model) as run:
        for step in range(24):
            optimizer.param_groups[0]["lr"] = late_rate if step > 20 else 0.01
            optimizer.zero_grad()
            F.mse_loss(model(torch.randn(16, 8)), torch.randn(16, 4)).backward()
            optimizer.step()
    assert [finding.kind for finding in run.health.findings] == kinds
