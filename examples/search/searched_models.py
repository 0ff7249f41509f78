"""Two models that pass at the size their authors tried, each with one bug."""

import torch
from torch import nn


class DeepMLP(nn.Module):
    """Its weights start slightly too large, which compounds with each layer."""

    def __init__(self, layers=2, width=32):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 4)
        for block in self.blocks:
            nn.init.normal_(block.weight, std=0.5)  # should shrink as the width grows

    def forward(self, x):
        for block in self.blocks:
            x = x + nn.functional.gelu(block(x))
        return self.head(self.norm(x))


class MeanPooler(nn.Module):
    """Averages the real tokens of each row, and divides by zero when a row has none."""

    def __init__(self, vocab=50, width=16):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.head = nn.Linear(width, 3)

    def forward(self, ids, mask):
        total = torch.sum(self.embed(ids) * mask[..., None], dim=1)
        return self.head(total / mask.sum(dim=1, keepdim=True))
