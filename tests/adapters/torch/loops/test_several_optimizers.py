import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam

from pytest_modelhealth import record
from tests.support.loops import batch, gradient_norm, loss_of, mlp, named, train, values


def train_gan(generator, critic, rounds=3, critic_steps=1, *, toggles=False):
    """Returns each half's gradient norms as its own optimizer saw them."""
    for_generator, for_critic = Adam(generator.parameters()), Adam(critic.parameters())
    norms = {"generator": [], "critic": []}
    for _ in range(rounds):
        for _ in range(critic_steps):
            generator.requires_grad_(not toggles), critic.requires_grad_(True)
            fake = generator(torch.randn(32, 8))
            for_critic.zero_grad()
            (F.softplus(-critic(batch()[0])) + F.softplus(critic(fake.detach()))).mean().backward()
            norms["critic"].append(gradient_norm(critic))
            for_critic.step()
        if toggles:
            generator.requires_grad_(True), critic.requires_grad_(False)
            fake = generator(torch.randn(32, 8))
        for_generator.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        norms["generator"].append(gradient_norm(generator))
        for_generator.step()
    return norms


@pytest.mark.parametrize("toggles", [False, True])
@pytest.mark.parametrize("given", ["list", "mapping", "parent", "nothing"])
def test_each_half_of_a_gan_gets_its_own_gradients(given, toggles):
    generator, critic = mlp(outputs=8), mlp(outputs=1, seed=1)
    halves = {"generator": generator, "critic": critic}
    model = {"list": [generator, critic], "mapping": halves, "nothing": None}.get(given)
    with record(nn.ModuleDict(halves) if given == "parent" else model) as run:
        norms = train_gan(generator, critic, toggles=toggles)
    for name, expected in norms.items():
        assert values(run.health.grad_norm(name)) == pytest.approx(expected)
    assert run.health.stat("norm", of="output_grad", layers="generator.0") > 0
    assert run.health.loss.to_numpy().shape == (2, 3)
    run.health.assert_healthy()


def test_steps_are_counted_for_each_optimizer():
    generator, critic = mlp(outputs=8), mlp(outputs=1, seed=1)
    with record([generator, critic], steps=2) as run:
        norms = train_gan(generator, critic, critic_steps=5)
    for name, expected in norms.items():
        assert values(run.health.grad_norm(name)) == pytest.approx(expected[:2])
    run.health.assert_healthy()


def test_one_half_can_be_recorded_alone():
    generator, critic = mlp(outputs=8), mlp(outputs=1, seed=1)
    with record(generator) as run:
        norms = train_gan(generator, critic, critic_steps=2)
    assert values(run.health.grad_norm("")) == pytest.approx(norms["generator"])
    run.health.assert_healthy()


def test_a_fault_in_one_half_is_reported_once():
    generator = mlp(outputs=8)
    critic = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
    nn.init.constant_(critic[0].bias, -50)
    with record([generator, critic]) as run:
        train_gan(generator, critic)
    assert named(run.health)[0] == ("dead-units", "critic.1")
    assert [kind for kind, _ in named(run.health)].count("dead-units") == 1


def test_two_optimizers_after_one_backward_both_see_unclipped_gradients():
    with record(model := mlp(), keep="2") as run:
        optimizers = SGD(model[0].parameters(), 0.1), Adam(model[2].parameters())
        loss_of(model).backward()
        expected = [gradient_norm(model[0]), gradient_norm(model[2])]
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        for optimizer in optimizers:
            optimizer.step()
    assert values(run.health.grad_norm()) == pytest.approx(expected)
    run.health.assert_healthy()


def test_one_optimizer_over_two_models():
    encoder, decoder = mlp(outputs=8), mlp(seed=1)
    with record() as run:
        train(
            lambda x: decoder(encoder(x)), 3, Adam([*encoder.parameters(), *decoder.parameters()])
        )
    assert run.health.update_ratio(["encoder", "decoder"]) > 0
    assert len(values(run.health.loss)) == 3
    run.health.assert_healthy()


def test_a_wrapper_and_its_inner_optimizer_count_once():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.inner = Adam(self.param_groups)

        def step(self):
            self.inner.step()

    with record(model := mlp()) as run:
        train(model, 3, Wrapper(model.parameters()))
    assert len(values(run.health.loss)) == 3
    run.health.assert_healthy()


def test_an_optimizer_that_never_steps_is_named():
    with record(model := mlp()) as run:
        forgotten = Adam(model[0].parameters())
        train(model, 3, Adam(model[2].parameters()))
    assert named(run.health) == [("not-updated", "0")]
    assert "never steps" in run.health.findings[0].message
    assert not forgotten.state


def test_an_optimizer_whose_turn_has_not_come_is_no_finding():
    generator, critic = mlp(outputs=8), mlp(seed=1)
    with record([generator, critic]) as run:
        waiting = Adam(generator.parameters())
        train(critic)
    run.health.assert_healthy()
    assert "generator" in run.health.skipped["not-updated"]
    assert not waiting.state


def test_an_optimizer_built_on_another_copy_is_named():
    with record(model := mlp()) as run:
        train(model, 3, Adam(mlp().parameters()))
    (finding,) = run.health.findings
    assert "no optimizer holds it" in finding.message


def test_a_group_added_later_is_followed():
    with record(model := mlp()) as run:
        model[0].requires_grad_(False)
        train(model, 2, optimizer := Adam(model[2].parameters()))
        optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
        train(model, 2, optimizer)
    assert run.health.update_ratio("0", step=[2, 3]) > 0
    run.health.assert_healthy()
