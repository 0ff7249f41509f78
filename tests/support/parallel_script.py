"""`FOLDER` records one small model on four forked ranks, spread over them in many ways."""

import sys
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch._dynamo  # imported once, before the ranks are forked
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_

from pytest_modelhealth import record

WORLD = 4
KEPT = ("FULL_SHARD-False", "HYBRID_SHARD-True", "hsdp", "tensor", "2d")


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.positions, self.norm = nn.Embedding(4, 7), nn.LayerNorm(7)
        self.up, self.act, self.down = nn.Linear(7, 16), nn.GELU(), nn.Linear(16, 7)
        self.head = nn.Linear(7, 3)
        nn.init.zeros_(self.up.bias)

    def forward(self, x):
        return self.head(self.mlp(self.norm(x + self.positions(torch.arange(4)))))

    def mlp(self, x):
        return self.down(self.act(self.up(x)))


class SplitByHand(Net):
    """Megatron's layout: one matrix by its rows, the next by its columns."""

    def __init__(self, group):
        super().__init__()
        self.group, place, size = group, group.rank(), group.size()
        for layer, name, axis in (
            (self.up, "weight", 0),
            (self.up, "bias", 0),
            (self.down, "weight", 1),
        ):
            setattr(
                layer, name, nn.Parameter(getattr(layer, name).chunk(size, axis)[place].clone())
            )
        self.down.bias.data /= size

    def mlp(self, x):
        x = x.clone()
        x.register_hook(self.summed)
        part = super().mlp(x)
        return part + (self.summed(part.detach()) - part.detach())

    def summed(self, tensor):
        dist.all_reduce(tensor := tensor.clone(), group=self.group)
        return tensor


def train(model, part=0, parts=1, *, optimizer=None, after_backward=None, scaler=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05, foreach=False)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in range(3):
        generator = torch.Generator().manual_seed(step)
        x, y = (torch.randn(24, 4, n, generator=generator).chunk(parts)[part] for n in (7, 3))
        optimizer.zero_grad()
        scaler.scale(F.mse_loss(model(x), y)).backward()
        if after_backward:
            after_backward(model, step)
        scaler.step(optimizer)
        scaler.update()


def clip(model, step):
    clip_grad_norm_(model.parameters(), 0.01)


def average(model, step, group=None):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad.data, group=group)
        parameter.grad.data /= dist.get_world_size(group)


def flattened(strategy, use_orig_params, groups):
    wrap = partial(
        FullyShardedDataParallel,
        device_id=torch.device("cpu"),
        sharding_strategy=strategy,
        use_orig_params=use_orig_params,
        process_group=groups if "HYBRID" in strategy.name else None,
    )
    model = Net()
    model.up = wrap(model.up)
    return wrap(model)


def by_tensor(mesh, *, sequence=False):
    plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    model = Net()
    if sequence:
        parallel.parallelize_module(
            model.norm,
            mesh,
            parallel.PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1)),
        )
        plan["norm"] = parallel.SequenceParallel()
        plan["up"] = parallel.ColwiseParallel(input_layouts=Shard(1))
    return parallel.parallelize_module(model, mesh, plan)


def scenarios(folder, rank):
    def run(name, model, part=rank, parts=WORLD, **how):
        with record(model, to=folder / name, keep="**" if name in KEPT else None):
            train(model, part, parts, **how)

    line = init_device_mesh("cpu", (WORLD,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    data, within = grid.get_group("data"), grid.get_group("model")
    for strategy in ShardingStrategy:
        for use_orig_params in (False, True):
            model = flattened(strategy, use_orig_params, (within, data))
            run(f"{strategy.name}-{use_orig_params}", model)
    (model := Net()).spare = nn.Linear(7, 40)
    run("unused", FullyShardedDataParallel(model, device_id=torch.device("cpu")))
    run("fsdp2", fully_shard(Net(), mesh=line))
    run("hsdp", fully_shard(Net(), mesh=grid))
    run("tensor", by_tensor(line), 0, 1)
    run("sequence", by_tensor(line, sequence=True), 0, 1)
    run("2d", fully_shard(by_tensor(grid["model"], sequence=True), mesh=grid["data"]), rank // 2, 2)
    run("one-batch", DistributedDataParallel(Net()), 0, 1)
    model = DistributedDataParallel(Net())
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.05)
    run("zero", model, optimizer=zero)

    run("averaged", Net(), after_backward=average)
    run("clipped", Net(), after_backward=lambda *given: (average(*given), clip(*given)))
    for name, fused in ("scaled", False), ("fused", True):
        optimizer = torch.optim.SGD((model := Net()).parameters(), lr=0.05, fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
        run(name, model, optimizer=optimizer, after_backward=average, scaler=scaler)
    run("by-hand", SplitByHand(line.get_group()), 0, 1)
    run(
        "by-hand-2d", SplitByHand(within), rank // 2, 2, after_backward=partial(average, group=data)
    )

    def meddle(model, step):
        model.module.norm.bias.data += (step == 0) * rank
        model.module.head.bias.data += (step == 2) * rank

    run("two-faults", DistributedDataParallel(Net()), after_backward=meddle)
    run("unrelated", Net(seed=rank))
    run("never-broadcast", Net(seed=rank), after_backward=average)
    run("hsdp-never-broadcast", fully_shard(Net(seed=rank), mesh=grid))
    model = DistributedDataParallel(Net())
    model.module.act = nn.PReLU(init=0.1 * rank)
    run("added-late", model)


def one_rank(rank, folder):
    warnings.simplefilter("ignore")
    store = dist.FileStore(str(folder / "store"), WORLD)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=WORLD, timeout=timedelta(seconds=120)
    )
    scenarios(folder, rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(
        one_rank, (Path(sys.argv[1]),), WORLD, start_method="fork"
    )
