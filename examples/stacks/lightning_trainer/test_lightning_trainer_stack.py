"""Lightning's own Trainer, with its sanity validation, accumulation and clipping."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pytest_modelhealth import examine, model_health

lightning = pytest.importorskip("lightning.pytorch")


class AutoEncoder(lightning.LightningModule):
    def __init__(self, forgets_decoder):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 8))
        self.decoder = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 16))
        self.forgets_decoder = forgets_decoder

    def training_step(self, batch):
        (x,) = batch
        return nn.functional.mse_loss(self.decoder(self.encoder(x)), x)

    def validation_step(self, batch):
        self.log("validation loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam((self.encoder if self.forgets_decoder else self).parameters())


def fit(forgets_decoder=False):
    batches = DataLoader(TensorDataset(torch.randn(256, 16)), batch_size=16)
    trainer = lightning.Trainer(
        max_epochs=1000,
        accelerator="cpu",
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(AutoEncoder(forgets_decoder), batches, batches)


@model_health(train=fit)
def test_the_trainer_trains_every_layer(health):
    assert health.update_ratio(["encoder", "decoder"]) > 0


def test_a_part_left_out_of_the_optimizer_is_named():
    health = examine(train=partial(fit, forgets_decoder=True))
    assert [(one.kind, one.layer) for one in health.findings] == [("not-updated", "decoder")]
