"""Probes repeat the loop's real loss, so a bug gets one verdict however the model is run."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pytest_modelhealth import examine, record
from tests.support.loops import batch, mlp, named, patched_places, values

X, Y = batch()


def loop(model, loss_of, steps=3):
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()


def recorded(model, loss_of, steps=3):
    with record(model) as run:
        loop(model, loss_of, steps)
    return run.health


def test_heavy_dropout_is_no_high_initial_loss():
    def build():
        model = mlp()
        model[2].weight.data *= 10
        return model.insert(2, nn.Dropout(0.98))

    own = examine(build, inputs=X, targets=Y, loss=F.cross_entropy)
    health = recorded(build(), lambda model, _: F.cross_entropy(model(X), Y))
    assert values(health.loss)[0] > 4
    assert named(health) == named(own) == []


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


double = Double.apply


def in_place(model):
    table = torch.zeros(32, 4)
    table[:16] = model(X[:16])
    table[16:].add_(model(X[16:]))
    return table


def with_input_gradient(model):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0] + model[2].bias.sum()


def by_an_attribute(model):
    model[2].register_forward_hook(lambda layer, _, out: setattr(layer, "last", out + 1))
    model(X)
    return model[2].last


WAYS = {
    "plain": lambda model: model(X),
    "parts one by one": lambda model: model[2](torch.tanh(model[0](X))),
    "a custom function": lambda model: double(model(X)),
    "another module": lambda model: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))(model(X)),
    "in place": in_place,
    "a gradient penalty": with_input_gradient,
    "an attribute": by_an_attribute,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("when", [0, 12])
def test_a_nan_born_in_the_loss_has_its_line(way, when):
    def loss_of(model, step):
        shifted = WAYS[way](model) + (-50 if step == when else 50)
        logarithm = shifted.log()
        return logarithm.mean()

    first = recorded(mlp(), loss_of, when + 1).findings[0]
    assert (first.kind, first.layer, first.step) == ("nonfinite", "loss", when)
    assert first.source == "logarithm = shifted.log()"


def test_a_nan_born_in_the_backward_pass_of_the_loss_has_its_line():
    def loss_of(model, step):
        output = model(X)
        distance = (output - output.detach()).square().sum().sqrt()
        return distance + F.cross_entropy(output, Y)

    assert recorded(mlp(), loss_of).findings[0].source.startswith("distance =")


def test_a_replay_changes_nothing_that_the_loss_uses():
    def outcome(run):
        model = mlp()
        model.register_parameter("idle", nn.Parameter(torch.ones(1)))  # so the step is repeated
        critic = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        generator, total = torch.Generator().manual_seed(0), torch.zeros(())

        def loss_of(model, step):
            output = critic(model(X))
            kept = torch.bernoulli(output.detach().sigmoid(), generator=generator)
            total.add_(output.sum().detach())
            return F.cross_entropy(output * kept + total * 0, Y)

        run(model, loss_of)
        gradients = [one.grad for one in critic.parameters()]
        state = *critic.state_dict().values(), *gradients, generator.get_state(), total
        return [one.tolist() for one in state]

    assert outcome(recorded) == outcome(loop)


def test_a_frozen_teacher_keeps_its_fused_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    seen = []

    def loss_of(model, step):
        output = model(X)
        with torch.no_grad():
            seen.append(layer(X[None]))
        return F.cross_entropy(output, Y)

    with torch.no_grad():
        wanted = layer(X[None])
    recorded(mlp(), loss_of)
    assert all(torch.equal(one, wanted) for one in seen)


def test_a_loss_that_cannot_be_repeated_is_not_judged_on_another():
    traced = torch.jit.trace(lambda output: output.square().mean(), torch.zeros(32, 4))
    model = mlp()
    model.register_parameter("idle", nn.Parameter(torch.ones(1)))
    health = recorded(model, lambda model, _: traced(model(X)))
    assert "the loss cannot be repeated" in health.skipped["no-gradient"]


def test_a_nan_of_the_model_keeps_its_line_where_the_loss_cannot_be_repeated():
    class Root(nn.Module):
        def forward(self, x):
            return x.sqrt()

    traced = torch.jit.trace(lambda output: output.square().mean(), torch.zeros(32, 4))
    health = recorded(mlp().append(Root()), lambda model, _: traced(model(X)))
    assert health.findings[0].source == "return x.sqrt()"


def test_no_graph_outlives_its_step():
    class Saved:
        pass

    alive = weakref.WeakSet()

    def loss_of(model, step):
        output = model(X)
        alive.add(mark := Saved())
        output.grad_fn.metadata["mark"] = mark
        assert len(alive) <= 2  # the first step's waits for the collector
        return F.cross_entropy(double(output), Y)

    before = patched_places()
    gc.disable()
    try:
        recorded(mlp(), loss_of, 6).assert_healthy()
    finally:
        gc.enable()
    assert patched_places() == before


def test_a_scaler_class_made_during_the_recording_is_unscaled():
    model = mlp()
    wanted = F.cross_entropy(copy.deepcopy(model)(X), Y).item()
    with record(model) as run:

        class Scaler(torch.amp.GradScaler):
            def scale(self, loss):
                if self._scale is None:
                    self._lazy_init_scale_growth_tracker(loss.device)
                return loss * self._scale

        optimizer, scaler = torch.optim.Adam(model.parameters()), Scaler("cpu")
        scaler.scale(F.cross_entropy(model(X), Y)).backward()
        scaler.step(optimizer)
    assert values(run.health.loss) == pytest.approx([wanted])
    assert not hasattr(Scaler.scale, "__wrapped__")
