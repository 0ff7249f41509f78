import pytest
import torch

from pytest_modelhealth import ModelHealthError, examine
from tests.support.configs import build, options_of, write

pytest.importorskip("basicts")

NEW = """
from basicts import BasicTSLauncher
from basicts.configs import BasicTSForecastingConfig
from basicts.models.STID import STID, STIDConfig
from basicts.runners.callback import GradientClipping

def main():
    BasicTSLauncher.launch_training(BasicTSForecastingConfig(
        model=STID,
        model_config=STIDConfig(input_len=24, output_len=6, num_features=5, if_time_in_day=True),
        dataset_name="ETTh1",
        loss="MSE",
        callbacks=[GradientClipping(2.0, norm_type=1)],
    ))

if __name__ == "__main__":
    main()
"""
ARCH = """
import torch
from torch import nn

class Late(nn.Module):
    def __init__(self, num_nodes, input_len, output_len):
        super().__init__()
        self.time = nn.Linear(input_len, output_len)

    def forward(self, history_data, future_data, batch_seen, epoch, train):
        assert train == self.training and history_data.shape[1:] == (8, 3, 2)
        if not hasattr(self, "mix"):
            self.mix = nn.Parameter(torch.randn(history_data.shape[-1], 1))
        return {"prediction": self.time((history_data @ self.mix).transpose(1, 3)).transpose(1, 3)}
"""
OLD = """
from easydict import EasyDict
from .arch import Late

def masked_mae(preds, labels, null_val=None):
    assert null_val == 0.0 and preds.shape == labels.shape
    return (preds - labels).abs().mean()

CFG = EasyDict(NULL_VAL=0.0)
CFG.MODEL = EasyDict(ARCH=Late, SETUP_GRAPH=True, FORWARD_FEATURES=[0, 1], TARGET_FEATURES=[0])
CFG.MODEL.PARAM = {"num_nodes": 207, "input_len": 8, "output_len": 4}
CFG.TRAIN = EasyDict(LOSS=masked_mae, CLIP_GRAD_PARAM={"max_norm": 5.0})
CFG.TRAIN.OPTIM = EasyDict(TYPE="RMSprop", PARAM={"lr": 0.002})
CFG.TRAIN.LR_SCHEDULER = EasyDict(TYPE="MultiStepLR", PARAM={"milestones": [1], "gamma": 0.5})
"""


def test_a_launch_script_is_read_without_launching(tmp_path):
    options = options_of(write("stid.py", NEW), {"lr": 0.5})
    assert (options["clip_norm"], options["clip_norm"].kind) == (2.0, 1)
    assert options["loss"](torch.zeros(2), torch.full((2,), 3.0)) == 9
    group = options["optimizer"](options["model"]()).param_groups[0]
    assert (group["lr"], group["weight_decay"]) == (0.5, 5e-4)
    assert not (tmp_path / "checkpoints").exists()


def test_overrides_reach_the_model_and_its_inputs():
    overrides = {"model_config.num_features": 3, "output_len": 2}
    health = examine(write("stid.py", NEW), overrides=overrides)
    assert health.findings == ()
    assert health.prediction.shape == (4, 2, 3)


def test_a_cfg_with_parameters_made_in_the_first_pass():
    write("baselines/Late/arch.py", ARCH)
    config = write("baselines/Late/METR-LA.py", OLD)
    assert options_of(config)["clip_norm"] == 5.0
    health = examine(config, overrides={"MODEL.PARAM.num_nodes": 3})
    assert health.findings == ()
    assert health.update_ratio("mix") > 0
    assert health.prediction["prediction"].shape == (4, 4, 3, 1)


def test_the_auxiliary_loss_is_what_the_callback_makes_of_it():
    from basicts.runners.callback import AddAuxiliaryLoss

    class Storing(AddAuxiliaryLoss):
        def on_compute_loss(self, runner, forward_return):
            main = runner._metric_forward(runner.loss, forward_return)
            forward_return["loss"] = main + forward_return["aux_loss"]

    loss = options_of(write("stid.py", NEW), {"callbacks": [Storing()]})["loss"]
    assert loss({"prediction": torch.zeros(2), "aux_loss": 5}, torch.ones(2)) == 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\ny = (\n", "line 2: invalid Python"),
        ("x = 1\n", "defines no BasicTS config"),
        ("import basicts.archs\n", r"pytest-modelhealth\[basicts\]"),
        (NEW.replace("MSE", "mse"), "Did you mean 'MSE'"),
    ],
)
def test_mistakes(text, message):
    with pytest.raises(ModelHealthError, match=message):
        build(write("config.py", text))
