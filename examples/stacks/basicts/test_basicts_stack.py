"""BasicTS configs of both shapes, on synthetic series in place of their data sets."""

from pathlib import Path

import pytest

from pytest_modelhealth import examine, model_health

pytest.importorskip("basicts.configs")

HERE = Path(__file__).parent
SMALL = {"input_len": 48, "output_len": 12, "model_config.hidden_size": 32}


@model_health(model=HERE / "itransformer_config.py", overrides=SMALL)
def test_a_config_object_is_healthy(): ...


@model_health(model=HERE / "old_style_config.py")
def test_a_cfg_is_healthy(): ...


def test_a_dropped_branch_is_named():
    health = examine(HERE / "old_style_config.py", overrides={"MODEL.PARAM.residual": False})
    assert [(one.kind, one.layer) for one in health.findings] == [("no-gradient", "across_nodes")]
