"""Two models and two optimizers. Each model goes by its variable's name."""

from functools import partial
from itertools import count

import torch
from torch import nn
from torch.nn import functional as F

from pytest_modelhealth import examine, model_health


def train(reuse_detached=False):
    generator = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 16))
    critic = nn.Sequential(nn.Linear(16, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
    generator_optimizer = torch.optim.Adam(generator.parameters(), 2e-4, betas=(0.5, 0.999))
    critic_optimizer = torch.optim.Adam(critic.parameters(), 2e-4, betas=(0.5, 0.999))
    for _ in count():
        real, fake = torch.randn(32, 16), generator(torch.randn(32, 8))
        detached = fake.detach()

        critic_optimizer.zero_grad()
        F.softplus(-critic(real)).mean().backward()
        F.softplus(critic(detached)).mean().backward()
        critic_optimizer.step()

        generator_optimizer.zero_grad()
        F.softplus(-critic(detached if reuse_detached else fake)).mean().backward()
        generator_optimizer.step()


@model_health(train=train)
def test_both_halves_learn(health):
    assert health.update_ratio(["generator", "critic"]) > 0


def test_a_generator_cut_off_from_its_loss_is_named():
    (finding,) = examine(train=partial(train, reuse_detached=True)).findings
    assert finding.kind == "no-gradient"
    assert finding.layer.startswith("generator")
    assert finding.source == "detached = fake.detach()"
