"""A Hydra project's own config, shrunk and varied by Hydra's override strings."""

from pathlib import Path

import pytest

from pytest_modelhealth import examine, model_health

pytest.importorskip("hydra.core")

HERE = Path(__file__).parent
CONFIG = HERE / "conf/config.yaml"


@model_health(model=CONFIG, user_dir=HERE, overrides=["width=32"])
def test_the_model_is_healthy(health):
    assert 1e-4 < health.grad_norm("hidden") < 10


def test_a_bad_config_group_is_named():
    health = examine(CONFIG, user_dir=HERE, overrides=["width=32", "model=clipped"])
    assert health.findings[0].layer in ("hidden", "activation")
