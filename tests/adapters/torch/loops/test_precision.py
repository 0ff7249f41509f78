"""Half-precision weights whose updates are added up elsewhere."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pytest_modelhealth import examine, record
from tests.support.loops import batch, named, values


def half_model():
    torch.manual_seed(0)
    layers = nn.Linear(8, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 32), nn.LayerNorm(32)
    return nn.Sequential(*layers, nn.Linear(32, 4)).bfloat16()


def half_loss(model, step):
    x, y = batch(seed=step)
    return F.cross_entropy(model(x.bfloat16()).float(), y)


def with_masters(model, form, rate=1e-2, copies_back=True):
    weights = list(model.parameters())
    if form == "model":
        masters = list((twin := copy.deepcopy(model).float()).parameters())
        assert twin is not model
    else:
        masters = [one.detach().float() for one in weights]
        masters = [torch.cat([one.flatten() for one in masters])] if form == "flat" else masters
        masters = [nn.Parameter(one) for one in masters]
    optimizer = torch.optim.Adam(masters, lr=rate)
    for one in masters:
        one.grad = torch.zeros_like(one)
    for step in range(4):
        model.zero_grad()
        half_loss(model, step).backward()
        gradients = torch.cat([one.grad.flatten() for one in weights])
        for one, part in zip(masters, gradients.split([m.numel() for m in masters]), strict=True):
            one.grad.copy_(part.view_as(one))
        optimizer.step()
        new = torch.cat([one.detach().flatten() for one in masters])
        for one, part in zip(weights, new.split([w.numel() for w in weights]), strict=True):
            if copies_back:
                one.data.copy_(part.view_as(one))


@pytest.mark.parametrize("rate", [1e-2, 1e-6])
@pytest.mark.parametrize("form", ["each", "flat", "model"])
def test_master_copies_stand_for_the_models_weights(form, rate):
    health = examine(train=lambda: with_masters(half_model(), form, rate))
    assert not health.findings
    assert list(health.grad_norm().layers) == ["0", "1", "3", "4", "5"]
    assert rate < 1e-2 or min(values(health.update_ratio())) > 0


def test_masters_that_are_not_copied_back():
    health = examine(train=lambda: with_masters(half_model(), "each", copies_back=False))
    assert named(health) == [("not-updated", "optimizer")]


def test_recording_leaves_a_run_with_masters_as_it_was():
    plain, watched = half_model(), half_model()
    with_masters(plain, "flat")
    with record(watched) as run:
        with_masters(watched, "flat")
    assert not run.health.findings
    assert all(map(torch.equal, plain.parameters(), watched.parameters()))


class SignDescent(torch.optim.Optimizer):
    def __init__(self, parameters, keeps):
        super().__init__(parameters, {"lr": 1e-6})
        self.keeps = keeps

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state, update = self.state[weight], -1e-6 * weight.grad.sign()
            state["mean"] = 0.9 * state.get("mean", 0) + 0.1 * weight.grad
            state["square"] = 0.999 * state.get("square", 0) + 1e-3 * weight.grad**2
            if self.keeps == "master":
                weight.copy_(state.setdefault("kept", weight.float()).add_(update))
            elif self.keeps == "kahan":
                before, update = weight.clone(), update + state.get("kept", 0)
                state["kept"] = update - (weight.add_(update) - before)
            else:
                weight.add_(update)


@pytest.mark.parametrize("keeps", ["master", "kahan", None])
def test_an_optimizer_that_keeps_the_remainder_loses_no_update(keeps):
    def loop():
        model = half_model()
        optimizer = SignDescent(model.parameters(), keeps)
        for step in range(4):
            optimizer.zero_grad()
            half_loss(model, step).backward()
            optimizer.step()

    assert {kind for kind, _ in named(examine(train=loop))} == (set() if keeps else {"not-updated"})


def test_so_does_one_that_is_given_as_an_option():
    x, y = batch()
    health = examine(
        half_model,
        inputs=x.bfloat16(),
        targets=y,
        loss=F.cross_entropy,
        optimizer=lambda model: SignDescent(model.parameters(), "kahan"),
    )
    assert not health.findings


def test_a_sparse_embedding_trains_under_the_default_optimizer():
    def build():
        return nn.Sequential(nn.EmbeddingBag(50, 16, sparse=True), nn.Linear(16, 4))

    health = examine(
        build, inputs=torch.randint(50, (32, 6)), targets=batch()[1], loss=F.cross_entropy
    )
    assert not health.findings
    assert health.update_ratio("0") > 0
