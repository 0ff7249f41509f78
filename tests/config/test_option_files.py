"""Files named `*.modelhealth.*`."""

import pytest
import torch

from pytest_modelhealth import ModelHealthError, examine
from tests.support.configs import build, options_of, write

MODEL = '[model]\n_target_ = "torch.nn.Linear"\nin_features = 2\nout_features = 3\n'


def test_the_file_s_options_drive_the_run():
    write(
        "net.modelhealth.toml",
        'steps = "2"\nloss = "torch.nn.functional.cross_entropy"\n'
        'optimizer = {_target_ = "torch.optim.SGD", lr = 0.0}\n'
        'inputs = {_target_ = "pytest_modelhealth.synthetic.normal", shape = [5, 2]}\n'
        'targets = {_target_ = "pytest_modelhealth.synthetic.labels", shape = [5], classes = 3}\n'
        f"{MODEL}",
    )
    health = examine("net.modelhealth.toml", checks=[])
    assert health.loss.to_numpy().size == 2
    assert health.loss.min() == health.loss.max()
    assert health.prediction.shape == (5, 3)


@pytest.mark.parametrize(
    "loss",
    [
        "{_target_: torch.nn.L1Loss, reduction: sum}",
        "{_target_: torch.nn.functional.l1_loss, reduction: sum}",
    ],
)
def test_a_loss_is_a_class_or_a_function(loss):
    write("net.modelhealth.yaml", f"model: {{_target_: torch.nn.ReLU}}\nloss: {loss}\ncausal: yes")
    options = options_of("net.modelhealth.yaml")
    assert options["loss"](torch.ones(3), torch.zeros(3)) == 3
    assert options["causal"] is True


def test_the_model_may_be_another_config_with_overrides_and_code():
    write("lib/mine.py", "def build(width, depth):\n    return width, depth")
    write("checks/prod.yaml", "steps: 9999\nmodel: {_target_: mine.build, width: 512, depth: 48}")
    config = write(
        "checks/net.modelhealth.toml",
        """
        model = "prod.yaml"
        user_dir = "lib"
        steps = 2
        [overrides]
        model.width = 8
        "model.depth" = 4
        """,
    )
    assert build(config, {"model.depth": 2}) == (8, 2)
    options = options_of(config, {"steps": 5})
    assert options["steps"] == 5
    assert "overrides" not in options


def test_code_beside_the_file_imports_and_the_model_may_be_the_top_level():
    write("checks/mine.py", "def build(dropout):\n    return dropout")
    config = write("checks/a.modelhealth.yaml", "_target_: mine.build\ndropout: 0.5\nsteps: 2")
    assert build(config) == 0.5
    assert options_of(config)["steps"] == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"step = 2\n{MODEL}", "Unknown option 'step'. Did you mean 'steps'"),
        (f"steps = 0\n{MODEL}", "steps=0 is not valid"),
        (f"{MODEL}[optimizer]\nlr = 1", "optimizer has no _target_"),
        ("steps = 2", "names no model"),
        ("model = 3", "model must be a section"),
        ('model = "net.modelhealth.toml"', "leads back to this same file"),
    ],
)
def test_a_mistake_names_the_file(text, message):
    with pytest.raises(ModelHealthError, match=f"net.modelhealth.toml.*{message}"):
        options_of(write("net.modelhealth.toml", text))
