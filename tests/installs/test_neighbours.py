"""One user's project, run for real beside other plugins and with warnings as errors."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.project import write

NEIGHBOURS = Path(sys.prefix, "neighbours")
TESTS = """
from pytest_modelhealth import examine, record

def dropping():
    return torch.nn.Sequential(mlp(), torch.nn.GELU(), torch.nn.Dropout(), torch.nn.Linear(4, 4))

def train(model):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(4):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(torch.randn(16, 8)), torch.randn(16, 4)).backward()
        optimizer.step()

@model_health(model=dropping, inputs=synthetic.normal(16, 8))
def test_marked(health):
    assert health.grad_norm() > 0
    assert list(health.loss.to_numpy().flat) == list(
        examine(dropping, inputs=synthetic.normal(16, 8)).loss.to_numpy().flat
    )

def script():
    torch.manual_seed(0)
    train(mlp())

@model_health(train=script)
def test_own_loop(): ...

def test_recorded(tmp_path):
    torch.manual_seed(0)
    with record(model := mlp(), to=tmp_path / "dump") as run:
        train(model)
    run.health.assert_healthy()

@model_health(model=Cut, inputs=synthetic.normal(16, 8))
def test_broken(): ...
"""


@pytest.fixture
def project(pytester):
    """Baselines come from a run with no neighbour, so any number that one moves is drift."""
    write(pytester, TESTS)
    pytester.runpytest("--modelhealth-update", "-k", "not broken").assert_outcomes(passed=3)
    return pytester


@pytest.fixture
def neighbours(project, monkeypatch):
    if not NEIGHBOURS.is_dir():
        pytest.skip("needs the plugins that `scripts/setup.sh dev` installs")
    monkeypatch.setenv("PYTHONPATH", str(NEIGHBOURS), prepend=os.pathsep)


def run_gate(project, *arguments):
    reports = [f"--modelhealth-report=report.{suffix}" for suffix in ("json", "html", "md")]
    result = project.runpytest_subprocess("--modelhealth", *reports, *arguments)
    result.assert_outcomes(passed=3, failed=1, warnings=0)
    tests = json.loads((project.path / "report.json").read_text("utf-8"))["tests"]
    found = {(test["nodeid"], finding["kind"]) for test in tests for finding in test["findings"]}
    assert ("test_it.py::test_broken", "no-gradient") in found
    assert {nodeid for nodeid, _ in found} == {"test_it.py::test_broken"}
    return result


def test_with_warnings_as_errors(project, monkeypatch):
    # Development mode also reports files left open, and the variable covers imports and exit.
    monkeypatch.setenv("PYTHONDEVMODE", "1")
    # torch 2.6 itself leaves a temporary folder to be cleaned up at exit.
    monkeypatch.setenv("PYTHONWARNINGS", "error,ignore:Implicitly cleaning up")
    assert not run_gate(project, "-W", "error").errlines


def test_beside_pytest_cov_pytest_randomly_and_pytest_torch(project, neighbours):
    result = run_gate(project, "--cov=nets", "--cov-report=json", "--randomly-seed=7")
    result.stdout.fnmatch_lines(["Using --randomly-seed=7", "plugins: *torch-*"])
    coverage = json.loads((project.path / "coverage.json").read_text("utf-8"))
    lines = (project.path / "nets.py").read_text("utf-8").splitlines()
    (missed,) = coverage["files"]["nets.py"]["missing_lines"]
    assert "my model broke" in lines[missed - 1]
