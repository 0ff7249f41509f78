"""The loop that a user would write, as the reference for what a run must equal."""

import torch
from torch import nn

from pytest_modelhealth import examine


def squared(output, _):
    return (output.float() - 1).square().mean()


def plain_loop(build, inputs, *, loss=squared, optimizer=None, steps=3, seed=0):
    """The losses, each step's gradient norms, the final weights and the final random state."""
    torch.manual_seed(seed)
    model = build().train()
    stepper = optimizer(model) if optimizer else torch.optim.Adam(model.parameters(), 1e-3)
    losses, norms = [], []
    for _ in range(steps):
        stepper.zero_grad()
        value = loss(model(*inputs), None)
        value.backward()
        losses.append(value.item())
        gradients = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
        norms.append({n: g.to_dense().abs().double().norm().item() for n, g in gradients.items()})
        stepper.step()
    return losses, norms, dict(model.named_parameters()), torch.get_rng_state()


def same_as_plain_loop(build, *inputs, loss=squared, **options):
    """Examine the model, and assert that recording and probing changed nothing."""
    losses, norms, weights, random_state = plain_loop(
        build, inputs, loss=loss, optimizer=options.get("optimizer")
    )
    models, states = [], []

    def factory():
        models.append(build())
        return models[0]

    def scheduler(optimizer):  # runs last in each step, and so sees the final random state
        return type("Spy", (), {"step": lambda _: states.append(torch.get_rng_state())})()

    health = examine(factory, inputs=inputs, loss=loss, targets=0, scheduler=scheduler, **options)
    assert health.loss.to_numpy().ravel().tolist() == losses
    assert torch.equal(states[-1], random_state)
    for name, parameter in nn.Module.named_parameters(models[0]):
        assert torch.equal(parameter, weights[name]), name
    for step, expected in enumerate(norms):
        for name, norm in expected.items():
            got = health.grad_norm(name.replace("_orig_mod.", ""), step).max()
            assert abs(got - norm) <= 1e-5 * norm, (name, step)
    return health
