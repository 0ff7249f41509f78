"""The kernel launches and waits for the device that recording adds to GPT-2's steps, with no GPU.

CPU tensors take a GPU's route. Triton's launches are counted but not run, and the C kernel gives
their numbers. An operation of torch that computes counts as one launch. GPT-2 has its 12 layers
but is narrow, which changes no count of Triton's. With MODELHEALTH_KERNEL=off, pass --full, since
torch's operations grow with the size.
"""

import argparse
from collections import Counter
from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch
import transformers
from gpu import bare, examining
from timing import print_table

from pytest_modelhealth.adapters.tensors import meter, step_buffer, triton_kernels

WAITS = {"aten::item", "aten::is_nonzero", "aten::equal", "aten::nonzero"}
# What allocates, makes a view or only hands on to other operations.
FREE = """
empty empty_like empty_strided new_empty new_empty_strided resize_ as_strided view _unsafe_view
reshape _reshape_alias expand permute transpose t select slice narrow split unbind squeeze squeeze_
unsqueeze detach detach_ alias lift_fresh to resolve_conj resolve_neg set_ result_type contiguous
flatten movedim _has_compatible_shallow_copy_type
"""
FREE = {f"aten::{name}" for name in FREE.split()}


class CountedReducer(triton_kernels.FusedReducer):
    def __init__(self, device):
        super().__init__(device)
        self.host, self.order = meter.Meter(), []

    def add_together(self, mode, readings):
        super().add_together(mode, readings)
        add = {"measure": self.host.add, "copy": self.host.add_copy}
        for reading in readings:
            add.get(mode, self.host.add_difference)(*reading.tensors)
            self.order.append(reading.owner)

    def read(self):
        super().read()
        return self.order, self.host.read()


def tally(event, counts):
    if not event.name.startswith("aten::") or event.name in FREE:
        for child in event.cpu_children:
            tally(child, counts)
    else:
        counts["waits" if event.name in WAITS else "torch"] += 1


def counted(tool, model, tokens, steps):
    counts = Counter()

    def counting(owner, name, what, *, runs=True):
        original = getattr(owner, name)

        def call(*args, **kwargs):
            counts[what] += 1
            return original(*args, **kwargs) if runs else None

        return mock.patch.object(owner, name, call)

    with ExitStack() as stack:
        for name in ("cpu", "tolist", "numpy"):
            stack.enter_context(counting(torch.Tensor, name, "waits"))
        for kernel in (triton_kernels.scan, triton_kernels.pool):
            stack.enter_context(counting(kernel, "run", "triton", runs=False))
        stack.enter_context(counting(triton_kernels.FusedReducer, "_upload", "torch"))
        profile = stack.enter_context(torch.profiler.profile())
        tool(model, tokens, steps)
    for event in profile.events():
        if event.cpu_parent is None:
            tally(event, counts)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="all 124M parameters")
    sizes = (
        {}
        if parser.parse_args().full
        else {"n_embd": 24, "vocab_size": 40, "bos_token_id": 0, "eos_token_id": 0}
    )
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **sizes))
    tokens = torch.randint(model.config.vocab_size, (2, 8))
    step_buffer.Meter = partial(meter.Meter, as_device=True)
    meter.checked_reducer = lambda *_: CountedReducer
    tools = {"recording": examining((), "cpu"), "all checks": examining(None, "cpu")}
    own, rows = [counted(bare, model, tokens, steps) for steps in (1, 2)], []
    for name, tool in tools.items():
        one, two = (counted(tool, model, tokens, steps) - own[steps - 1] for steps in (1, 2))
        for when, counts in (("a run of one step", one), ("each further step", two - one)):
            rows.append([name, when, *(str(counts[key]) for key in ("triton", "torch", "waits"))])
    print_table(["tool", "in", "Triton launches", "torch operations", "waits"], rows)


if __name__ == "__main__":
    main()
