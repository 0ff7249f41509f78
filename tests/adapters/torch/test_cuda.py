"""What a GPU adds. Most of this needs one, and the rest stands in for torch's side of it."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from pytest_modelhealth import ModelHealthError, examine, record
from pytest_modelhealth.adapters import devices
from pytest_modelhealth.adapters.tensors.fused import checked_reducer
from pytest_modelhealth.adapters.tensors.meter import Meter
from pytest_modelhealth.dump.statistics import COUNT, MAX, SUM
from tests.support.metering import (
    add_all,
    assert_describes,
    assert_measured_together,
    needs_cuda,
    samples,
)

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 4))


def train(model, device):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(16, 8, device=device)).square().mean().backward()
        optimizer.step()


@pytest.fixture
def generators(monkeypatch):
    """Those of two GPUs."""
    pair = torch.Generator().manual_seed(1), torch.Generator().manual_seed(2)
    monkeypatch.setattr(torch.cuda, "default_generators", pair)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    return pair


def seeds(generators):
    return [one.initial_seed() for one in generators]


def test_every_devices_generator_is_seeded_and_put_back(monkeypatch, generators):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with devices.seeded(7):
        assert seeds(generators) == [7, 7]
        before = devices.RandomState()
        torch.rand(1, generator=generators[1])
        assert devices.RandomState().torch_differs(before)
    assert seeds(generators) == [1, 2]


def test_cuda_is_seeded_if_it_starts_inside_a_run_and_not_after(monkeypatch, request, generators):
    queued = []
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "_lazy_call", queued.append)
    devices._seed_cuda_as_it_starts.cache_clear()
    request.addfinalizer(devices._seed_cuda_as_it_starts.cache_clear)
    with devices.seeded(7), devices.seeded(8):
        (start,) = queued
        start()
        assert seeds(generators) == [8, 8]
    start()
    assert seeds(generators) == [1, 2]


@pytest.mark.parametrize(
    ("name", "axes", "matmul", "expected"),
    [
        ("conv.weight", 4, False, 2**-10),
        ("lstm.weight_hh_l0", 2, False, 2**-10),
        ("linear.weight", 2, False, 0),
        ("linear.weight", 2, True, 2**-10),
    ],
)
def test_only_weights_that_meet_tf32_round_so_coarsely(monkeypatch, name, axes, matmul, expected):
    flags = SimpleNamespace(allow_tf32=matmul)
    monkeypatch.setattr(torch.backends.cuda, "matmul", flags)
    weight = SimpleNamespace(is_cuda=True, dtype=torch.float32, ndim=axes)
    assert devices.tf32_epsilon(name, weight) == expected


def test_probes_on_a_gpu_ask_for_deterministic_kernels_for_their_time_only():
    with devices.repeatable("cuda"):
        assert torch.is_deterministic_algorithms_warn_only_enabled()
        assert not torch.utils.deterministic.fill_uninitialized_memory
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.utils.deterministic.fill_uninitialized_memory


def test_a_replica_that_trains_in_its_thread_is_refused_with_advice():
    model = nn.Linear(8, 4)
    replica = model._replicate_for_data_parallel()
    replica._former_parameters = {"weight": model.weight * 1}
    refused = pytest.raises(ModelHealthError, match="CUDA_VISIBLE_DEVICES")
    with refused, record(model), ThreadPoolExecutor() as pool:
        pool.submit(replica, torch.ones(8)).result()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_data_parallel_over_several_gpus_is_refused():
    with pytest.raises(ModelHealthError, match="CUDA_VISIBLE_DEVICES"), record():
        train(nn.DataParallel(mlp().cuda()), "cuda")


@needs_cuda
def test_data_parallel_on_one_gpu_is_recorded():
    health = examine(train=lambda: train(nn.DataParallel(mlp().cuda(), [0]), "cuda"))
    assert health.activation_rms() > 0


@needs_cuda
@pytest.mark.parametrize("mode", ["measure", "copy", "subtract"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_the_triton_kernels_are_in_use(dtype, mode):
    pytest.importorskip("triton")
    assert checked_reducer(torch.device("cuda", 0), dtype, mode)


@needs_cuda
@pytest.mark.parametrize("kernel", ["on", "off"])
def test_rows_match_numpy_keep_their_order_and_repeat(monkeypatch, kernel):
    monkeypatch.setenv("MODELHEALTH_KERNEL", kernel)
    meter, tables = Meter(), []
    tensors = [*samples("cuda"), *samples(), torch.full((2**24 + 3,), 0.1, device="cuda")]
    tensors += [tensors[0].to(dtype) for dtype in (torch.float64, torch.int64, torch.float8_e5m2)]
    for _ in range(2):
        with torch.autocast("cuda"):
            for tensor in tensors:
                meter.add(tensor)
            tables.append(meter.read())
    np.testing.assert_array_equal(*tables)
    for row, tensor in zip(tables[0], tensors, strict=True):
        assert_describes(row, tensor)
    assert_measured_together(meter, samples("cuda"))


@needs_cuda
def test_a_tensor_of_more_than_two_to_the_31_values():
    meter, tensor = Meter(), torch.ones(2**31 + 5, dtype=torch.float16, device="cuda")
    tensor[-1] = 3
    meter.add(tensor)
    assert meter.read()[0, [COUNT, MAX, SUM]].tolist() == [2**31 + 5, 3, 2**31 + 7]


@needs_cuda
def test_only_the_read_waits_for_the_device():
    meter, tensors = Meter(), samples("cuda")
    add_all(Meter(), tensors)  # each kernel waits once, as it checks itself
    try:
        torch.cuda.set_sync_debug_mode("error")
        add_all(meter, tensors)
        with meter.together():
            add_all(meter, tensors[:1] * 3)
        torch.cuda.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning, match="synchronizing") as caught:
            meter.read()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(caught) == 1


@needs_cuda
def test_a_tensor_of_a_side_stream_is_read_after_it_is_written():
    meter = Meter()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        meter.add(torch.full((1000,), 2.0, device="cuda"))
    assert_describes(meter.read()[0], np.full(1000, 2.0))


@needs_cuda
def test_graph_capture_is_refused_with_advice():
    model, inputs = mlp().cuda(), torch.randn(16, 8, device="cuda")
    capture = torch.cuda.graph(torch.cuda.CUDAGraph())
    with pytest.raises(ModelHealthError, match="CUDA graph"), record(model), capture:
        model(inputs)


@needs_cuda
def test_training_code_repeats_under_its_seed():
    runs = [examine(train=lambda: train(mlp().cuda(), "cuda")) for _ in range(2)]
    assert runs[0].findings == ()
    assert runs[0].loss[-1] == runs[1].loss[-1]


class Scattering(nn.Module):
    """Many values are added into few places, and a convolution rounds what comes of that."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv1d(64, 64, 1), nn.Conv1d(64, 4, 1)

    def forward(self, x):
        places = torch.arange(x.shape[2], device=x.device) % 8
        return self.last(x.new_zeros(len(x), 64, 8).index_add(2, places, self.first(x)) / 22)


@needs_cuda
@pytest.mark.parametrize("precision", [None, "bf16"])
def test_atomic_additions_and_tf32_look_like_no_leak(precision):
    health = examine(
        Scattering, inputs=torch.randn(8, 64, 4096), device="cuda", precision=precision
    )
    assert health.findings == ()
    assert {"batch-mixing", "eval-nondeterminism"}.isdisjoint(health.skipped)
