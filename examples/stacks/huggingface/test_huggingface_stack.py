"""The config.json of a 70B model, shrunk to a few thousand random weights."""

from pathlib import Path

import pytest

from pytest_modelhealth import examine, model_health

pytest.importorskip("transformers")

FOLDER = Path(__file__).parent / "llama"
SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "vocab_size": 128,
}


@model_health(model=FOLDER, overrides=SMALL, causal=True)
def test_the_model_is_healthy(health):
    assert 1e-4 < health.grad_norm("model.layers.*") < 100


def test_a_wrong_sign_is_traced_to_the_first_layer_it_breaks():
    health = examine(FOLDER, overrides={**SMALL, "rms_norm_eps": -1e-2})
    cause = health.findings[0]
    assert (cause.kind, cause.layer) == ("nonfinite", "model.layers.0.input_layernorm")
