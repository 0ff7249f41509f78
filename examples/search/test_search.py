"""Hypothesis finds two bugs that the usual size and the usual batch both hide.

The searches are expected to fail. To see what they print:

    pytest examples/search --runxfail
"""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from searched_models import MeanPooler

from pytest_modelhealth import examine, model_health, strategies, synthetic

CONFIG = Path(__file__).with_name("deep_mlp.toml")
SENTENCES = synthetic.tokens(4, 16, vocab=50, padding=True)

finds_a_bug = pytest.mark.xfail(raises=AssertionError, strict=True, reason="the model has a bug")


@model_health(model=CONFIG)
def test_the_usual_depth(): ...


@finds_a_bug
@strategies.settings
@given(strategies.configs(CONFIG, {"model.layers": st.integers(1, 24)}))
def test_every_depth(config):
    examine(config).assert_healthy()


@model_health(model=MeanPooler, inputs=SENTENCES)
def test_the_usual_batch(): ...


@finds_a_bug
@strategies.settings
@given(strategies.batches(SENTENCES))
def test_every_batch(batch):
    examine(MeanPooler, inputs=batch).assert_healthy()
