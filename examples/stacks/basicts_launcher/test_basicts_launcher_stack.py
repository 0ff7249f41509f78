"""BasicTS's own launcher and runner, as a child process."""

from pathlib import Path

import pytest

from pytest_modelhealth import examine

pytest.importorskip("basicts.configs")

COMMAND = ["python", Path(__file__).with_name("train.py")]


def test_the_launcher_trains_a_healthy_model(tmp_path):
    examine(train=[*COMMAND, tmp_path]).assert_healthy()


def test_a_dropped_branch_is_named(tmp_path):
    health = examine(train=[*COMMAND, tmp_path, "--drop-trend"])
    assert [(one.kind, one.layer) for one in health.findings] == [("no-gradient", "linear_trend")]
