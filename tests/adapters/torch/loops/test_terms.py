"""Every term of the loss must pull, in a loop as under `model=`."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pytest_modelhealth import examine
from tests.support.loops import batch, mlp, named


def in_a_loop(build, loss):
    def loop():
        model = build()
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(9):
            x, y = batch(seed=step)
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()

    return examine(train=loop)


def as_a_model(build, loss):
    x, y = batch()
    return examine(build, inputs=x, targets=y, loss=loss)


both_ways = pytest.mark.parametrize("run", [in_a_loop, as_a_model])


def size(scores):
    return scores.square().mean()


def with_no_grad(scores, y):
    with torch.no_grad():
        penalty = scores.abs().mean()
    total = F.cross_entropy(scores, y)
    total += 0.1 * penalty
    return total / 2


DEAD = {
    "detach": lambda s, y: F.cross_entropy(s, y) + 0.1 * size(s).detach(),
    "data": lambda s, y: F.cross_entropy(s, y) - size(s.data),
    "item": lambda s, y: 0.25 * size(s).item() + F.cross_entropy(s, y),
    "float": lambda s, y: F.cross_entropy(s, y) + sum(float(size(row)) for row in s) / 100,
    "item()": lambda s, y: F.cross_entropy(s, y) + torch.tensor(size(s).item()),
    "argmax": lambda s, y: F.cross_entropy(s, y) + (s.argmax(1) != y).float().mean(),
    "stack": lambda s, y: torch.stack([F.cross_entropy(s, y), size(s.detach())]).sum(),
    "abs": with_no_grad,
}


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@both_ways
@pytest.mark.parametrize("line", DEAD)
def test_a_term_with_no_gradient(run, line):
    health = run(mlp, DEAD[line])
    assert named(health) == [("detached-loss", "loss")]
    assert line in health.findings[0].source


def divergence(scores, y):
    target = (2 * scores).detach().softmax(1)
    entropy = -(target * target.log()).sum(1).mean()
    return F.cross_entropy(scores, y) + F.cross_entropy(scores, target) - entropy


def straight_through(scores, y):
    soft = F.cross_entropy(scores, y)
    return soft + ((scores.argmax(1) != y).float().mean() - soft).detach()


def swapped_value(scores, y):
    soft = F.cross_entropy(scores, y)
    return size(scores).detach() + soft - soft.detach()


def logged(scores, y):
    terms = F.cross_entropy(scores, y), size(scores)
    assert sum(one.item() for one in terms) > 0
    return torch.zeros(()) + terms[0] + 0.0 * terms[1] + 0.5 * math.log(2 * math.pi)


def balanced(scores, y):
    first, second = F.cross_entropy(scores, y), size(scores)
    return first + second * (first / second).detach() + (second - first.detach()).square()


@both_ways
@pytest.mark.parametrize("loss", [divergence, straight_through, swapped_value, logged, balanced])
def test_detached_values_that_are_meant(run, loss):
    health = run(mlp, loss)
    assert not [one for one in (*health.findings, *health.notes) if one.kind == "detached-loss"]


def test_a_constant_term_is_a_note():
    health = in_a_loop(mlp, lambda s, y: F.cross_entropy(s, y) + F.mse_loss(y * 1.0, y * 2.0))
    assert not health.findings
    assert any("no trainable weight" in one.message for one in health.notes)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.main, self.side = mlp(8, 16), nn.Linear(16, 4), nn.Linear(16, 4)

    def forward(self, x):
        hidden = self.body(x)
        return self.main(hidden), self.side(hidden)


@both_ways
def test_a_head_whose_loss_is_left_out(run):
    def loss(output, y):
        F.cross_entropy(output[1], y)
        return F.cross_entropy(output[0], y)

    health = run(TwoHeads, loss)
    assert named(health) == [("detached-loss", "side")]
    assert "output[1]" in health.findings[0].source
    assert not run(TwoHeads, lambda output, y: F.cross_entropy(output[0], y)).findings


@both_ways
def test_a_detached_term_that_starves_a_head_is_one_finding(run):
    health = run(TwoHeads, lambda o, y: F.cross_entropy(o[0], y) + F.cross_entropy(o[1], y).item())
    assert len(health.findings) == 1
