from pathlib import Path

import pytest

from pytest_modelhealth import model_health, synthetic

pytestmark = model_health(
    model=Path(__file__).parent / "configs/gpt.yaml",
    overrides={"model.layers": 6, "model.width": 64},
    inputs=synthetic.tokens(4, 32, vocab=256, labels="next"),
)


@model_health(causal=True)
def test_gpt_is_healthy():
    """No body is needed: the built-in checks run on every marked test."""


def test_gradients_reach_every_block(health):
    assert 1e-4 < health.grad_norm("blocks.*") < 10
    assert health.grad_norm("blocks.0") / health.grad_norm("blocks.5") > 0.1


@pytest.mark.parametrize(
    "precision",
    [
        pytest.param("fp32"),
        pytest.param("bf16", marks=model_health(precision="bf16")),
    ],
)
def test_it_starts_to_learn(health, precision):
    assert health.loss[-1] < health.loss[0]
    assert health.update_ratio() < 0.1
