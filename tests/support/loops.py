"""Small models and training loops, written as a user would write them."""

import torch
from torch import nn
from torch.nn import functional as F


def mlp(inputs=8, outputs=4, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(inputs, 32), nn.GELU(), nn.Linear(32, outputs))


def batch(size=32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(size, 8, generator=generator), torch.randint(4, (size,), generator=generator)


def loss_of(model, seed=0):
    x, y = batch(seed=seed)
    return F.cross_entropy(model(x), y)


def train(model, steps=3, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()


def gradient_norm(module):
    return torch.cat([p.grad.flatten() for p in module.parameters()]).norm().item()


def named(health):
    return [(finding.kind, finding.layer) for finding in health.findings]


def values(series):
    return series.to_numpy().ravel().tolist()


def patched_places():
    """All of torch that a recording touches."""
    from torch.optim import optimizer

    return (
        nn.Module.__call__,
        torch.autograd.backward,
        torch.Tensor.backward,
        vars(torch.autograd.function._SingleLevelFunction).get("apply"),
        vars(torch.amp.GradScaler).get("__init_subclass__"),
        torch._dynamo.eval_frame._maybe_set_eval_frame,
        nn.Linear.forward,
        torch.optim.Optimizer.__init__,
        torch.amp.GradScaler.scale,
        torch.amp.GradScaler.step,
        len(optimizer._global_optimizer_pre_hooks),
        len(optimizer._global_optimizer_post_hooks),
        torch._C._len_torch_function_stack(),
        torch._dynamo.eval_frame._stance.stance,
    )
