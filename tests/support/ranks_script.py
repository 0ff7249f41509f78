"""Run under torchrun. `scenarios FOLDER` records many runs in one launch, to share its cost."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

# FSDP2 itself fails on the CPU in torch 2.6. This is the oldest release seen to work.
CAN_SHARD = torch.__version__ >= "2.13"


class Logged(nn.Module):
    def forward(self, x):
        return torch.log(x + 20)


class Gathering(nn.Module):
    def forward(self, x):
        dist.all_reduce(torch.zeros(1))
        return x


def build():
    torch.manual_seed(0)
    layers = Logged(), nn.LayerNorm(8), nn.Linear(8, 31), nn.GELU(), nn.Linear(31, 5)
    return nn.Sequential(*layers)


def train(model, rank=0, world_size=1, steps=3, after_backward=None, nan_on=None):
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(steps):
        generator = torch.Generator().manual_seed(step)
        x = torch.randn(32, 8, generator=generator).chunk(world_size)[rank]
        y = torch.randint(5, (32,), generator=generator).chunk(world_size)[rank]
        optimizer.zero_grad()
        F.cross_entropy(model(x - 99 * (rank == nan_on and step == 1)), y).backward()
        if after_backward:
            after_backward(step)
        optimizer.step()


def sharded(model):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (model[2], model[4], model):
        fully_shard(part, mesh=mesh)
    return model


def scenarios(folder, rank):
    from pytest_modelhealth import record

    def run(name, model, called=None, **how):
        with record(model, to=folder / name if name else None) as recording:
            train(model if called is None else called, rank, 2, **how)
        return recording

    def average_by_hand(step):
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad.div_(2))

    run("ddp", DistributedDataParallel(build()))
    run("nan", DistributedDataParallel(build()), nan_on=1)
    if CAN_SHARD:
        run("fsdp", sharded(build()))
        run("fsdp-nan", sharded(build()), nan_on=1)
    run("by-hand", model := build(), after_backward=average_by_hand)
    run("talking", DistributedDataParallel(build().append(Gathering())), nan_on=0)
    run("chatty", DistributedDataParallel(build().append(Gathering())))

    model = build()
    model._ddp_params_and_buffers_to_ignore = ["4.weight"]
    run("ignored", DistributedDataParallel(model))

    wrapper = DistributedDataParallel(build())
    wrapper.module[2].bias.data += rank
    run("unsynced", wrapper)

    wrapper = DistributedDataParallel(build())
    recording = run("", wrapper, called=wrapper.module)
    said = [(one.kind, one.layer) for one in recording.health.findings]
    (folder / f"bypassed-{rank}.txt").write_text(f"{said} {recording.dump.get_ranks()}")
    dist.barrier()


def main(mode):
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    def die(step):
        if (mode, rank, step) == ("dies", 1, 2):
            os._exit(3)

    if mode == "scenarios":
        scenarios(Path(sys.argv[2]), rank)
    else:
        model = sharded(build()) if mode == "fsdp" else DistributedDataParallel(build())
        train(model, rank, 2, 10**9, die)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
