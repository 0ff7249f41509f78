"""Wall time, waits for the device and peak memory of three Adam steps on a GPU.

python benchmarks/gpu.py
"""

import time
import warnings

import torch
import transformers
from timing import print_table
from torch.nn.functional import cross_entropy
from workloads import optimizer

from pytest_modelhealth import examine
from pytest_modelhealth.adapters.tensors.fused import checked_reducer

ROUNDS = 5


def loss(output, targets):
    return cross_entropy(output.logits.flatten(0, 1), targets.flatten())


def bare(model, tokens, steps):
    adam = optimizer(model)
    for _ in range(steps):
        adam.zero_grad()
        loss(model(tokens), tokens).backward()
        adam.step()
    adam.zero_grad()


def examining(checks, device="cuda"):
    def run(model, tokens, steps):
        options = {"inputs": tokens, "targets": tokens, "loss": loss, "optimizer": optimizer}
        examine(lambda: model, **options, steps=steps, checks=checks, device=device)

    return run


def waits(tool, model, tokens, steps):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        tool(model, tokens, steps)
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(warning.message) for warning in caught)


def timed(tool, model, tokens):
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    tool(model, tokens, 3)
    torch.cuda.synchronize()
    return time.perf_counter() - start, torch.cuda.max_memory_allocated()


def main():
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)).cuda()
    is_fused = checked_reducer(model.device, torch.float32, "measure")
    print("Statistics by", "Triton" if is_fused else "torch")
    tools = {"bare": bare, "recording": examining(()), "all checks": examining(None)}
    for shape in [(2, 64), (8, 512)]:
        tokens = torch.randint(model.config.vocab_size, shape, device="cuda")
        rounds = [[timed(tool, model, tokens) for tool in tools.values()] for _ in range(ROUNDS)]
        rows = []
        for (name, tool), results in zip(tools.items(), zip(*rounds, strict=True), strict=True):
            seconds, peak = map(min, zip(*results, strict=True))
            per_step = (waits(tool, model, tokens, 6) - waits(tool, model, tokens, 3)) / 3
            ratio = seconds / min(one[0][0] for one in rounds)
            rows.append(
                [
                    name,
                    f"{seconds * 1e3:.0f}",
                    f"{ratio:.2f}x",
                    f"{peak / 2**20:.0f}",
                    f"{per_step:g}",
                ]
            )
        print(f"\nGPT-2 (124M) on {shape[0]} x {shape[1]} tokens, best of {ROUNDS}\n")
        print_table(["tool", "ms", "time", "peak MiB", "waits a further step"], rows)


if __name__ == "__main__":
    main()
