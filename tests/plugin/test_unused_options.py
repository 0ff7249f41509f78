import json

import pytest
import torch
from torch import nn

from pytest_modelhealth import ModelHealthError, examine, synthetic
from pytest_modelhealth.cli import main
from tests.support.project import run

BESIDE_TRAIN = {
    "model": nn.Linear,
    "overrides": {"width": 2},
    "inputs": torch.ones(4, 8),
    "targets": synthetic.normal(4, 4),
    "loss": nn.functional.mse_loss,
    "compute_loss": print,
    "optimizer": {"_target_": "torch.optim.SGD"},
    "scheduler": print,
    "clip_norm": 1,
    "accumulate": 2,
    "precision": "bf16",
    "dropout": 0,
}


@pytest.mark.parametrize("name", BESIDE_TRAIN)
def test_an_option_that_training_code_overrules_is_refused(name):
    with pytest.raises(ModelHealthError, match=f"^{name}= is unused beside train="):
        examine(train=print, **{name: BESIDE_TRAIN[name]})


def test_other_pairs_are_refused_in_a_call_and_on_the_command_line(capsys):
    with pytest.raises(ModelHealthError, match="model= is unused beside train="):
        examine(nn.Linear(8, 4), train="python train.py")
    with pytest.raises(ModelHealthError, match="component= is unused"):
        examine(nn.Linear(8, 4), component="encoder")
    assert main(["debug", "a.toml", "--loss=a.b", "--compute-loss=a.c"]) == 2
    assert "loss= is unused beside compute_loss=" in capsys.readouterr().err


def test_what_is_inherited_is_listed_and_what_one_mark_gives_is_refused(pytester):
    tests = """
        pytestmark = model_health(loss=torch.nn.functional.mse_loss)

        @pytest.fixture
        def modelhealth_model(): return mlp

        def train():
            model = mlp()
            optimizer = torch.optim.Adam(model.parameters())
            while True:
                optimizer.zero_grad()
                model(torch.randn(16, 8)).square().mean().backward()
                optimizer.step()

        @model_health(train=train, precision=None)
        def test_inherited(): ...

        @model_health(train=train, precision="bf16")
        def test_own(): ...
    """
    run(pytester, tests, "--modelhealth-report=a.json").assert_outcomes(passed=1, failed=1)
    inherited, own = json.loads((pytester.path / "a.json").read_text())["tests"]
    assert inherited["notes"][-1]["message"].startswith("model=, loss= are unused beside train=")
    assert own["error"].startswith("precision= is unused")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_examine_warns_at_the_callers_line_of_a_missing_device():
    with pytest.warns(UserWarning, match="'cuda' is not available") as caught:
        examine(lambda: nn.Linear(8, 4), device="cuda")
    assert caught[0].filename == __file__
