"""Shared by the tests of the meter: its routes, and the comparison with numpy."""

import os
from importlib.util import find_spec
from math import inf, nan
from unittest import mock

import numpy as np
import pytest
import torch

from pytest_modelhealth.adapters import kernel
from pytest_modelhealth.adapters.tensors.meter import NOTHING, Meter
from pytest_modelhealth.dump.statistics import ABS_SUM, MIN, SPREAD, SUM, measure_array, statistic

needs_kernel = pytest.mark.skipif(kernel.load() is None, reason="the C kernel is not in use")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
needs_interpreter = pytest.mark.skipif(
    not find_spec("triton")
    or os.environ.get("TRITON_INTERPRET") != "1"
    or kernel.is_switched_off(),
    reason="Triton's interpreter is not in use",
)
every_route = pytest.mark.parametrize(
    "route",
    [
        pytest.param("kernel", marks=needs_kernel),
        "torch",
        "device",
        pytest.param("triton", marks=needs_interpreter),
    ],
)


def meter_for(route):
    is_torch = route in ("torch", "device")
    with mock.patch.dict(os.environ, {"MODELHEALTH_KERNEL": "off"} if is_torch else {}):
        return Meter(as_device=route in ("device", "triton"))


def as_array(tensor):
    """A float64 or complex128 copy of a strided tensor."""
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().cpu().to(wide, copy=True).resolve_conj().resolve_neg().numpy()


def assert_describes(row, values):
    expected = measure_array(as_array(values) if torch.is_tensor(values) else values)
    np.testing.assert_array_equal(row[:MIN], expected[:MIN])
    # A sum may cancel, so its error is bounded by the size of its terms.
    assert abs(row[SUM] - expected[SUM]) <= 1e-6 * expected[ABS_SUM]
    others = [SUM, SPREAD]
    np.testing.assert_allclose(np.delete(row, others), np.delete(expected, others), rtol=1e-6)
    np.testing.assert_allclose(statistic("std", row), statistic("std", expected), rtol=1e-4)


def measured(route, tensor):
    meter = meter_for(route)
    index = meter.add(tensor)
    assert index == 0
    (row,) = meter.read()
    return row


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


def assert_measured_together(meter, tensors):
    """As the weights of a step are: copied, changed, and compared with the copies."""
    tensors = [tensor for tensor in tensors if tensor.is_floating_point()]
    tensors += [tensors[0][:600].view(20, 30).T, tensors[0][1:601], tensors[0][:0]]
    copies, changed = list(map(torch.empty_like, tensors)), [tensor * 1.5 for tensor in tensors]
    with meter.together():
        plain = list(map(meter.add, tensors))
        copied = list(map(meter.add_copy, tensors, copies))
    with meter.together():
        differences = list(map(meter.add_difference, changed, copies))
    rows = meter.read()
    assert plain.pop() == copied.pop() == differences.pop() == NOTHING
    for index, (tensor, copy) in enumerate(zip(tensors[:-1], copies, strict=False)):
        old, new = as_array(tensor), as_array(changed[index])
        np.testing.assert_array_equal(as_array(copy), old)
        assert_describes(rows[plain[index]], old)
        assert_describes(rows[copied[index]], old)
        with np.errstate(invalid="ignore"):
            assert_describes(rows[differences[index]], np.where(new == old, 0, new - old))
