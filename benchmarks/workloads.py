"""The models that the benchmarks train, each with one batch and a loss."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss


@dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    inputs: Tensor
    targets: Tensor
    loss: Callable[[Any, Tensor], Tensor]
    steps: int = 3


def optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=1e-3)


def encoder():
    """4 transformer layers of width 256, on 8 sequences of 64."""

    def build():
        layers = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4)]
        return nn.Sequential(*layers, nn.Linear(256, 256))

    return Workload(build, torch.randn(8, 64, 256), torch.randn(8, 64, 256), mse_loss)


def mlp():
    """48 linear layers of width 64, on 32 rows: the cost is all in the calls."""

    def build():
        layers = []
        for _ in range(48):
            linear = nn.Linear(64, 64)
            # With the default initialisation, gradients vanish at this depth.
            nn.init.orthogonal_(linear.weight)
            nn.init.zeros_(linear.bias)
            layers += [linear, nn.Tanh()]
        return nn.Sequential(*layers[:-1])

    return Workload(build, torch.randn(32, 64), torch.randn(32, 64), mse_loss)


def conv():
    """4 convolutions with batch norm, on 8 images of 64 x 64."""

    def build():
        layers = []
        for into, out, stride in [(3, 32, 1), (32, 32, 2), (32, 64, 2), (64, 64, 1)]:
            convolution = nn.Conv2d(into, out, 3, stride, padding=1, bias=False)
            layers += [convolution, nn.BatchNorm2d(out), nn.ReLU()]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))

    return Workload(build, torch.randn(8, 3, 64, 64), torch.randint(10, (8,)), cross_entropy)


def gpt2():
    """GPT-2 with 30M parameters, on 2 sequences of 64."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=6, n_embd=384, n_head=6, use_cache=False)
    tokens = torch.randint(config.vocab_size, (2, 65))

    def loss(output, targets):
        return cross_entropy(output.logits.flatten(0, 1), targets.flatten())

    return Workload(lambda: GPT2LMHeadModel(config), tokens[:, :-1], tokens[:, 1:], loss)


class _Residual(nn.Module):
    def __init__(self, width, scale):
        super().__init__()
        self.norm, self.linear, self.gelu = nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()
        self.scale = scale

    def forward(self, x):
        return x + self.scale * self.gelu(self.linear(self.norm(x)))


def residual(modules, steps):
    """A narrow network of about `modules` modules, which trains at any depth."""
    blocks = max(modules // 4, 1)

    def build():
        return nn.Sequential(*(_Residual(32, 1 / blocks) for _ in range(blocks)))

    return Workload(build, torch.randn(16, 32), torch.randn(16, 32), mse_loss, steps)


WORKLOADS = {workload.__name__: workload for workload in (encoder, mlp, conv, gpt2)}
