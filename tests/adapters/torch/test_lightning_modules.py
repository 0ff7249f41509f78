import pytest

pytest.importorskip("lightning")

import lightning
import torch
import torch.nn.functional as F
from lightning.pytorch.cli import OptimizerCallable
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pytest_modelhealth import ModelHealthError, examine
from tests.support.configs import build, options_of, write

X, Y = torch.randn(2, 8, 3, generator=torch.Generator().manual_seed(0))
LOADER = DataLoader(TensorDataset(X, Y), batch_size=8)


class Regressor(lightning.LightningModule):
    def __init__(
        self,
        interval: str = "step",
        activation: type[nn.Module] = nn.Tanh,
        optimizer: OptimizerCallable = lambda weights: torch.optim.SGD(weights, lr=0.1),
    ):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 8), activation(), nn.Linear(8, 3))
        self.interval, self.make_optimizer, self.losses = interval, optimizer, []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = 3 * F.l1_loss(self(x), y)
        self.log("loss", loss, prog_bar=True)
        self.log_dict({"rate": self.optimizers().param_groups[0]["lr"]})
        self.losses.append(loss.item())
        return {"loss": loss}

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches > 0
        optimizer = self.make_optimizer(self.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": self.interval}]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_the_losses_are_those_of_the_real_trainer(interval):
    model = Regressor(interval)
    health = examine(model, inputs=(X, Y), steps=4)
    model.losses.clear()
    trainer = lightning.Trainer(max_steps=4, accelerator="cpu", barebones=True)
    trainer.fit(model, DataLoader([(X, Y)] * 8, batch_size=None))
    assert health.loss.to_numpy().ravel().tolist() == pytest.approx(model.losses)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "data", [{"inputs": (X, Y)}, {"inputs": X, "targets": Y}, {"inputs": LOADER}]
)
def test_each_form_of_batch_works_and_logging_is_silent(data):
    model = Regressor()
    health = examine(model, **data)
    assert health.findings == ()
    assert health.prediction.shape == (8, 3)
    assert model._trainer is None
    assert "log" not in vars(model)


class Hooked(Regressor):
    def setup(self, stage):
        self.net[0].bias.requires_grad_(False)

    def on_train_start(self):
        if not isinstance(self.trainer, lightning.Trainer):
            self.logger.experiment.add_text("start", "")

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 2 * batch[0], batch[1]

    def on_after_backward(self):
        self.net[2].bias.grad.neg_()

    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        self.clip_gradients(optimizer, 0.1, "value")

    def lr_scheduler_step(self, scheduler, metric):
        scheduler.optimizer.param_groups[0]["lr"] *= 2

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.net[2].weight.data.mul_(0.9)


def losses_of_the_trainer(model, **settings):
    model.losses.clear()
    trainer = lightning.Trainer(max_steps=3, accelerator="cpu", barebones=True, **settings)
    trainer.fit(model, DataLoader([(X, Y)] * 8, batch_size=None))
    return model.losses


@pytest.mark.filterwarnings("ignore")
def test_the_module_s_hooks_act_as_under_the_trainer():
    model = Hooked()
    losses = list(examine(model, inputs=(X, Y)).loss)
    assert losses == pytest.approx(losses_of_the_trainer(model))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_clip_val": 0.05, "accumulate_grad_batches": 2},
        {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"},
        {"precision": "bf16-mixed"},
    ],
)
@pytest.mark.parametrize("key", ["class_path", "_target_"])
def test_the_trainer_s_settings_are_followed(settings, key):
    trainer = {"_target_": "lightning.Trainer"} if key == "_target_" else {}
    config = {"model": {key: f"{__name__}.Regressor"}, "trainer": trainer | settings}
    losses = list(examine(config, inputs=(X, Y), checks=()).loss)
    torch.manual_seed(0)
    every = settings.get("accumulate_grad_batches", 1)
    assert losses == pytest.approx(losses_of_the_trainer(Regressor(), **settings)[::every])


def test_a_precision_that_needs_the_trainer_is_refused():
    config = {"model": f"{__name__}.Regressor", "trainer": {"precision": "bf16-true"}}
    with pytest.raises(ModelHealthError, match=r"overrides=\{'trainer.precision': '32-true'"):
        examine(config, inputs=(X, Y))


def test_the_user_s_options_win():
    model = Regressor()
    frozen = {"_target_": "torch.optim.SGD", "lr": 0.0}
    health = examine(model, inputs=X, targets=Y, loss=F.mse_loss, optimizer=frozen)
    assert health.loss.max() == health.loss.min() == pytest.approx(F.mse_loss(model(X), Y).item())


class TwoOptimizers(Regressor):
    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[index].parameters()) for index in (0, 2)]


class Manual(Regressor):
    automatic_optimization = False


class NeedsData(Regressor):
    def configure_optimizers(self):
        return self.trainer.datamodule


class OwnStep(Regressor):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure=None):
        optimizer_closure()


@pytest.mark.parametrize("module", [TwoOptimizers, Manual, NeedsData, OwnStep])
def test_what_needs_a_trainer_points_to_train(module):
    with pytest.raises(ModelHealthError, match="Pass train="):
        examine(module, inputs=(X, Y))


def test_a_batch_that_cannot_be_inferred_is_asked_for():
    with pytest.raises(ModelHealthError, match=r"inputs=\(x, y\)"):
        examine(Regressor)


CLI = f"""
seed_everything: true
trainer: {{max_epochs: 100, devices: "0,1"}}
model:
  class_path: {__name__}.Regressor
  init_args:
    activation: torch.nn.GELU
    optimizer: {{class_path: torch.optim.RMSprop, init_args: {{lr: 1e-2}}}}
optimizer:
  class_path: AdamW
  init_args: {{lr: 3e-4}}
lr_scheduler:
  class_path: torch.optim.lr_scheduler.LinearLR
  init_args: {{start_factor: 0.5}}
"""


def test_a_lightning_cli_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = write("cli.yaml", CLI)
    model = build(config)
    assert isinstance(model.net[1], nn.GELU)
    assert isinstance(model.make_optimizer(model.parameters()), torch.optim.RMSprop)
    options = options_of(config, {"optimizer.init_args.lr": 0.5})
    optimizer = options["optimizer"](model)
    options["scheduler"](optimizer).step()
    assert (type(optimizer), optimizer.param_groups[0]["lr"]) == (torch.optim.AdamW, 0.25)
    with pytest.raises(ModelHealthError, match=r"cli.yaml: model.init_args.intervall is not an"):
        build(config, ["+model.init_args.intervall=step"])


@pytest.mark.parametrize(
    ("text", "component"),
    [
        ("model: model.yaml\ntrainer: trainer.yaml", None),
        ("fit: {model: model.yaml, trainer: {precision: 16}}", None),
        (
            f"model: {__name__}.Regressor\nmodel.init_args.interval: epoch\ntrainer.precision: 16",
            None,
        ),
        ("model: {interval: epoch}\ntrainer: {precision: 16-mixed}", f"{__name__}.Regressor"),
    ],
)
def test_each_form_of_a_lightning_cli_config(tmp_path, monkeypatch, text, component):
    monkeypatch.chdir(tmp_path)
    write("conf/model.yaml", f"class_path: {__name__}.Regressor\ninit_args: {{interval: epoch}}")
    write("conf/trainer.yaml", "precision: 16")
    options = options_of(write("conf/cli.yaml", text), component=component)
    assert (options["model"]().interval, options["precision"]) == ("epoch", "fp16")
