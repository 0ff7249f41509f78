"""The Triton kernels, with no GPU. The meter's other tests also run them, as the route "triton"."""

import os
import subprocess
import sys
from math import nan

import numpy as np
import pytest
import torch

from pytest_modelhealth.adapters.tensors.fused import checked_reducer
from pytest_modelhealth.dump.statistics import MAX, NAN, SUM
from tests.support.metering import assert_describes, measured, meter_for, needs_interpreter

kernels = pytest.importorskip("pytest_modelhealth.adapters.tensors.triton_kernels")
CPU = torch.device("cpu")
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture
def launches(monkeypatch):
    """The kernels that are launched from now on."""
    seen = []
    for kernel in (kernels.scan, kernels.pool):

        def run(*args, run=kernel.run, name=kernel.fn.__name__, **kwargs):
            seen.append(name)
            return run(*args, **kwargs)

        monkeypatch.setattr(kernel, "run", run)
    return seen


@needs_interpreter
@pytest.mark.parametrize("mode", ["measure", "copy", "subtract"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_each_kernel_passes_its_own_check(dtype, mode):
    assert checked_reducer(CPU, dtype, mode) is kernels.FusedReducer


@needs_interpreter
def test_one_launch_an_activation_and_one_for_many_weights(launches):
    weights = [torch.rand(size, 3).T for size in (1, 7, 6000, 40)]
    checked_reducer(CPU, torch.float32, "measure")
    launches.clear()
    meter = meter_for("triton")
    meter.add(weights[0])
    with meter.together():
        for weight in weights:
            meter.add(weight)
    assert len(meter.read()) == 5
    assert launches == ["scan", "scan", "pool"]


@needs_interpreter
def test_the_totals_of_many_chunks_are_pooled(monkeypatch):
    checked_reducer(CPU, torch.float32, "measure")
    monkeypatch.setattr(kernels, "BLOCK", 4)
    monkeypatch.setattr(kernels, "CHUNK", 4)
    tensor = torch.arange(270.0) + 1e5
    assert_describes(measured("triton", tensor), tensor)


@needs_interpreter
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere untouched memory may not be free")
def test_offsets_past_two_to_the_31_reach_the_last_values():
    """Only the last chunk is run, by a table in which the tensor began that many programs ago."""
    values = torch.empty(2**31 + 3, dtype=torch.float16)
    values[0], values[-3:] = 1, torch.tensor([2, nan, 5])
    table = torch.tensor([-(2**31) // kernels.CHUNK, values.data_ptr(), 0, len(values)])
    row = torch.empty(12, dtype=torch.float64)
    constants = kernels.tl.float16, "measure", kernels.BLOCK, kernels.CHUNK
    kernels.scan[1,](row.data_ptr(), table.data_ptr(), 1, 0, 0, 0, *constants)
    assert row[[0, NAN, MAX, SUM]].tolist() == [3, 1, 5, 7]


def no_compiler(*_):
    raise RuntimeError("Failed to find C compiler")


def a_little_off(reducer, read=kernels.FusedReducer.read):
    owners, rows = read(reducer)
    rows[:, SUM] *= 1.001
    return owners, rows


@needs_interpreter
@pytest.mark.parametrize(
    ("method", "fault"), [("add_together", no_compiler), ("read", a_little_off)]
)
def test_a_kernel_that_fails_or_differs_steps_aside(monkeypatch, request, caplog, method, fault):
    monkeypatch.setattr(kernels.FusedReducer, method, fault)
    checked_reducer.cache_clear()
    request.addfinalizer(checked_reducer.cache_clear)
    assert_describes(measured("triton", torch.arange(9.0)), np.arange(9.0))
    assert "torch stands in" in caplog.text


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from pytest_modelhealth.adapters.tensors import triton_kernels as kernels

def build(kernel, architecture, **constants):
    signature = {name: "constexpr" if name in constants else "i64" for name in kernel.arg_names}
    target, options = GPUTarget("cuda", architecture, 32), kernels.OPTIONS
    built = triton.compile(ASTSource(kernel, signature, constants), target, options)
    assert built.asm["cubin"] and "atom." not in built.asm["ptx"]

for architecture in (80, 90):
    build(kernels.pool, architecture)
    for dtype in kernels.TYPES.values():
        for mode in ("measure", "copy", "subtract"):
            sizes = {"BLOCK": kernels.BLOCK, "CHUNK": kernels.CHUNK}
            build(kernels.scan, architecture, TYPE=dtype, MODE=mode, **sizes)
"""


def test_each_kernel_compiles_with_no_atomics_for_sm_80_and_sm_90():
    environment = {**os.environ, "TRITON_INTERPRET": "0"}  # it is read when Triton is imported
    subprocess.run([sys.executable, "-c", COMPILE], env=environment, check=True)
