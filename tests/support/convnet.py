"""A small residual conv net and its training loop."""

import torch
from torch import nn
from torch.nn import functional as F


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(1, 4, 3, padding=1)
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Tanh())
        self.head = nn.Linear(4, 3)

    def forward(self, images):
        x = F.relu(self.conv1(images))
        x = x + self.block(x)
        return self.head(x.mean((2, 3)))


def train(model, steps=3):
    """Returns the parameters as they were before each step."""
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), []
    images, labels = torch.randn(6, 1, 5, 5), torch.arange(6) % 3
    for _ in range(steps):
        before.append({name: p.detach().clone() for name, p in model.named_parameters()})
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return before
