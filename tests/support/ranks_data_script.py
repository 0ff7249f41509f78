"""`FOLDER` records two forked ranks that share their data, or their seeds, in several ways."""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # imported once, before the ranks are forked
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from pytest_modelhealth import record


def one_rank(rank, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120)
    )

    def run(name, seed_of_batch, seed_of_noise, wrap=DistributedDataParallel):
        torch.manual_seed(0)
        model = wrap(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        with record(model, to=folder / name):
            torch.manual_seed(seed_of_noise)
            for step in range(3):
                x = torch.randn(16, 8, generator=torch.Generator().manual_seed(seed_of_batch(step)))
                noisy = x if seed_of_noise < 0 else x + 0.1 * torch.randn_like(x)
                optimizer.zero_grad()
                F.mse_loss(model(noisy), x).backward()
                optimizer.step()

    def sharded(model):
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))

    run("same-batches", lambda step: step, 0)
    run("same-batches-sharded", lambda step: step, 0, sharded)
    run("same-noise", lambda step: 2 * step + rank, 0)
    run("own-noise", lambda step: 2 * step + rank, rank)
    run("one-fixed-batch", lambda step: 0, -1)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(one_rank, (Path(sys.argv[1]),), 2, start_method="fork")
