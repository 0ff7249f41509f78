"""CPU time of a gated test over that of the same test with no gate: python -m benchmarks.gate_cost

Both make all default checks. The build of the model counts on both sides, as it does in a test.
"""

import argparse
import gc
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn

from benchmarks.gate_changes import FAMILIES
from benchmarks.timing import print_table, setting
from benchmarks.workloads import WORKLOADS
from pytest_modelhealth.dump.finding import Verdict
from pytest_modelhealth.dump.ranks import whole
from pytest_modelhealth.report.text import Style
from pytest_modelhealth.run.context import RunContext
from pytest_modelhealth.run.examine import resolve, run
from pytest_modelhealth.run.gating import Baseline, Gate, sketching
from pytest_modelhealth.run.hooks import current_hooks

SMALL = ("llama", "24 layers", "lstm", "vit", "unet")


def options_of(name):
    if name in WORKLOADS:
        work = WORKLOADS[name]()
        return {"model": work.build, **{k: getattr(work, k) for k in ("inputs", "targets", "loss")}}
    model, given = FAMILIES[name]
    return given | {"model": lambda: model(set())}


def changed(build):
    """The last layer that has a weight gives a tenth more."""
    model = build()
    last = [one for one in model.modules() if isinstance(one, nn.Linear | nn.Conv2d)][-1]
    last.register_forward_hook(lambda module, inputs, output: 1.1 * output)
    return model


def ungated(given):
    context = RunContext(current_hooks())
    return run(resolve([given], context), context).findings


def gated(given, path, outcome):
    context = RunContext(current_hooks())
    options = sketching(resolve([given], context))
    health = run(options, context)
    gate = Gate(
        Baseline(path, "test", path.name, []), whole(health.dump), options, context, Style()
    )
    if outcome:
        gate.check(Verdict(health.findings), lambda seed: None)
        assert gate.result["outcome"] == outcome, gate.result
    else:
        path.unlink(missing_ok=True)
        gate.measure(lambda seed: None)
        gate.update(Verdict(health.findings))


def seconds(function):
    gc.collect()
    start = time.process_time()
    function()
    return time.process_time() - start


def row(name, path, rounds):
    given = options_of(name)
    tests = [
        partial(ungated, given),
        partial(gated, given, path, ""),
        partial(gated, given, path, "unchanged"),
        partial(gated, given | {"model": lambda: changed(given["model"])}, path, "changed"),
    ]
    times = [[seconds(test) for test in tests] for _ in range(rounds + 1)]
    plain, *others = map(min, zip(*times[1:], strict=True))
    return [name, f"{plain * 1e3:,.0f} ms", *(f"{one / plain:.2f}" for one in others)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", default=[*WORKLOADS, *SMALL])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print(setting())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "baseline.json")
        rows = [row(name, path, arguments.rounds) for name in arguments.models]
    print_table(["model", "no gate", "writing a baseline", "unchanged", "changed"], rows)


if __name__ == "__main__":
    main()
