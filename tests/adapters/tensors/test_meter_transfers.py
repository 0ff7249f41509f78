"""Off the CPU, nothing waits for the device until `read`, which makes one transfer."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.metering import (
    add_all,
    assert_measured_together,
    every_route,
    meter_for,
    samples,
)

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


@every_route
def test_tensors_that_are_measured_together_keep_their_rows(route, large_blocks):
    assert_measured_together(meter_for(route), samples())
