"""Off the CPU, nothing waits for the device until `read`, which makes one transfer."""

from math import inf, nan

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pytest_modelhealth.adapters.tensors.meter import Meter
from tests.support.metering import as_array, assert_describes, meter_for

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Operations(TorchDispatchMode):
    """Notes the dtypes made, and the operations whose result the host has to wait for."""

    def __init__(self):
        super().__init__()
        self.waits, self.dtypes, self.largest = [], set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if WAITING_TAGS.intersection(func.tags):
            self.waits.append(func)
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self.dtypes.add(tensor.dtype)
            if not func.is_view:
                self.largest = max(self.largest, tensor.numel())
        return result


class Transfers(TorchFunctionMode):
    """On a CPU tensor these calls never reach the dispatcher."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("cpu", "tolist", "numpy", "item", "__bool__", "__array__"):
            self.calls.append(func.__name__)
        return func(*args, **(kwargs or {}))


def samples(device="cpu"):
    values = torch.randn(600_000, generator=torch.Generator().manual_seed(0)).to(device)
    broken = values[:99].clone()
    broken[:3] = torch.tensor([nan, inf, -inf])
    scaled = [values[:999] * scale for scale in (0, 1e-35, 1e34)]
    return [values, values[::2], broken, *scaled, values.half(), values.bfloat16(), values > 0]


def add_all(meter, tensors):
    for tensor in tensors:
        before = torch.empty_like(tensor)
        meter.add(tensor)
        meter.add_copy(tensor, before)
        meter.add_difference(tensor, before)


def test_the_device_route_transfers_once_and_needs_no_float64():
    meter, tensors = meter_for("device"), samples()
    with Operations() as operations, Transfers() as transfers:
        add_all(meter, tensors)
        assert transfers.calls == []
        rows = meter.read()
    assert len(rows) == 3 * len(tensors)
    assert transfers.calls == ["cpu"]
    assert operations.waits == []
    assert torch.float64 not in operations.dtypes


def test_the_counters_do_see_the_waits_of_the_host_route():
    meter, tensors = meter_for("torch"), samples()
    with Operations() as operations, Transfers() as transfers:
        add_all(meter, tensors)
    assert operations.waits
    assert transfers.calls


def test_a_difference_makes_no_temporary_of_full_size():
    meter, now, before = meter_for("torch"), torch.ones(2**21).half(), torch.ones(2**21).half()
    with Operations() as operations:
        meter.add_difference(now, before)
    assert 0 < operations.largest <= now.numel() // 8


@needs_cuda
def test_cuda_rows_match_numpy_and_keep_their_order():
    meter = Meter()
    tensors = [*samples("cuda"), *samples(), torch.full((2**24 + 3,), 0.1, device="cuda")]
    tensors += [tensors[0].to(dtype) for dtype in (torch.float64, torch.int64, torch.float8_e5m2)]
    with torch.autocast("cuda"):
        for tensor in tensors:
            meter.add(tensor)
        rows = meter.read()
    for row, tensor in zip(rows, tensors, strict=True):
        assert_describes(row, tensor)


@needs_cuda
def test_cuda_differences_match_numpy():
    meter, weight = Meter(), samples("cuda")[0].bfloat16()
    before = torch.empty_like(weight)
    meter.add_copy(weight, before)
    index = meter.add_difference(weight.mul_(1.01), before)
    assert_describes(meter.read()[index], as_array(weight) - as_array(before))


@needs_cuda
def test_cuda_is_synchronised_once_by_read():
    meter, tensors = Meter(), samples("cuda")
    try:
        torch.cuda.set_sync_debug_mode("error")
        add_all(meter, tensors)
        torch.cuda.set_sync_debug_mode("warn")
        with pytest.warns(UserWarning, match="synchronizing") as caught:
            meter.read()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(caught) == 1
