"""Size, time and memory of large dumps: 1 GB of values, 10,000 steps, and 1,024 ranks.

    python benchmarks/large_dumps.py

The dumps are simulated, and written by the real writer into a temporary folder. Each measurement
runs in a fresh process, and memory is that process's peak resident size (Linux).
"""

import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import numpy as np

from pytest_modelhealth import DumpAnalyzer, TensorTooLargeWatchpoint
from pytest_modelhealth.dump.names import ACTIVATIONS
from pytest_modelhealth.dump.ranks import whole
from pytest_modelhealth.dump.records import Chunk, Header, Node, Parameter, Tensor
from pytest_modelhealth.dump.statistics import COUNT, measure_array
from pytest_modelhealth.dump.storage import FolderStore

LAYERS = 100  # with six tensors each
RANKS = 1024


def make_header():
    header = Header()
    for layer in range(LAYERS):
        name, weight = f"blocks.{layer}", f"blocks.{layer}.weight"
        header.nodes[name] = Node(name, ["torch.nn.modules.linear.Linear"], parameters=[weight])
        header.parameters[weight] = Parameter(weight, [512, 512], "float32", True, sharded=True)
        for role in (*ACTIVATIONS, "weight", "grad", "update"):
            owner = name if role in ACTIVATIONS else weight
            header.tensors.append(Tensor(owner, role, 0, (512, 512), "float32"))
    return header


def write(folder, steps, kept=0, world_size=1):
    header = make_header()
    value = np.random.default_rng(0).normal(size=(512, 512)).astype(np.float32)
    ids = np.arange(len(header.tensors))
    rows = np.tile(measure_array(value), (len(ids), 1))
    for rank in range(world_size):
        store = FolderStore(folder, rank, world_size, "benchmark")
        for step in range(steps):
            store.append(header, Chunk(step, 0, ids, rows, 1.0), dict.fromkeys(range(kept), value))
        store.finish(header)


def query(folder):
    dump = DumpAnalyzer(folder)
    weights = dump.select_tensors(r"\.weight$", use_regex=True)
    assert len(weights) == 10 * LAYERS
    assert dump.check_watchpoints([TensorTooLargeWatchpoint(weights, abs_mean_gt=1)]) == []


def merge(folder):
    record = whole(DumpAnalyzer(folder))
    for step in record.store.steps():
        assert (record.step(step).rows[:, COUNT] == RANKS * 512 * 512).all()


def report(label, function, folder, *arguments):
    start = time.perf_counter()
    function(folder, *arguments)
    seconds = time.perf_counter() - start
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    size = sum(path.stat().st_size for path in Path(folder).rglob("*.*"))
    print(f"{label:42}{size / 1e6:9,.0f} MB{seconds:8.2f} s{peak / 1e6:7.0f} MB", flush=True)


def measure(*arguments):
    process = multiprocessing.get_context("spawn").Process(target=report, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(process.exitcode)


def main():
    print(f"{'':42}{'on disk':>12}{'time':>10}{'memory':>10}")
    with tempfile.TemporaryDirectory() as folder:
        measure("write 10 steps with values", write, folder, 10, 100)
        measure("open it and check all weights", query, folder)
    for steps in 1_000, 10_000:
        with tempfile.TemporaryDirectory() as folder:
            measure(f"write {steps:,} steps", write, folder, steps)
    with tempfile.TemporaryDirectory() as folder:
        measure(f"write 3 steps of {RANKS:,} ranks in turn", write, folder, 3, 0, RANKS)
        measure("open them and merge every step", merge, folder)


if __name__ == "__main__":
    main()
