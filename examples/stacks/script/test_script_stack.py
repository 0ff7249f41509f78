"""A training script, run unchanged as a child process and stopped after three steps."""

from pathlib import Path

from pytest_modelhealth import examine, model_health

COMMAND = ["python", Path(__file__).with_name("train.py")]


@model_health(train=COMMAND)
def test_the_script_is_healthy(health):
    assert 1e-3 < health.grad_norm() < 10


def test_a_softmax_before_the_cross_entropy_is_named():
    (finding,) = examine(train=[*COMMAND, "--softmax-twice"]).findings
    assert finding.kind == "loss-misuse"
    assert "train.py:" in finding.location
