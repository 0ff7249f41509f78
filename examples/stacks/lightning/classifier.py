import lightning
import torch
import torch.nn.functional as F
from torch import nn


class Classifier(lightning.LightningModule):
    def __init__(self, features: int, width: int, classes: int):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(features, width), nn.GELU())
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        return self.head(self.encoder(x))

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(self(x), y)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


class ForgetfulClassifier(Classifier):
    def configure_optimizers(self):
        # The planted bug: the head is left out.
        return torch.optim.AdamW(self.encoder.parameters(), lr=1e-3)
