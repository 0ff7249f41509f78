"""Shared by the tests of the meter: its three routes, and the comparison with numpy."""

import os
from unittest import mock

import numpy as np
import pytest
import torch

from pytest_modelhealth.adapters import kernel
from pytest_modelhealth.adapters.tensors.meter import Meter
from pytest_modelhealth.dump.statistics import ABS_SUM, MIN, SPREAD, SUM, measure_array, statistic

needs_kernel = pytest.mark.skipif(kernel.load() is None, reason="the C kernel is not in use")
every_route = pytest.mark.parametrize(
    "route", [pytest.param("kernel", marks=needs_kernel), "torch", "device"]
)


def meter_for(route):
    with mock.patch.dict(os.environ, {"MODELHEALTH_KERNEL": "off"} if route == "torch" else {}):
        return Meter(as_device=route == "device")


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
