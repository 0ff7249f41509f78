"""A LightningCLI config, trained by the module's own training_step and configure_optimizers."""

from pathlib import Path

import pytest

from pytest_modelhealth import examine, model_health, synthetic

pytest.importorskip("lightning.pytorch")

HERE = Path(__file__).parent
SMALL = {"model.init_args.width": 32}
RUN = {
    "model": HERE / "config.yaml",
    "user_dir": HERE,
    "inputs": synthetic.normal(8, 16),
    "targets": synthetic.labels(8, classes=10),
}


@model_health(**RUN, overrides=SMALL)
def test_the_module_is_healthy(health):
    assert health.update_ratio() > 0


def test_a_layer_left_out_of_the_optimizer_is_named():
    health = examine(
        **RUN, overrides={**SMALL, "model.class_path": "classifier.ForgetfulClassifier"}
    )
    assert [finding.layer for finding in health.findings] == ["head"]
