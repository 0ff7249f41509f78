"""Lets the Triton kernels measure only what they have been seen to measure rightly, here."""

from __future__ import annotations

import logging
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from math import inf, nan
from typing import Any

import numpy as np
import torch

from pytest_modelhealth.adapters.devices import refuse_graph_capture
from pytest_modelhealth.adapters.tensors.reductions import Mode, Reading, device_reducer
from pytest_modelhealth.dump.statistics import MIN, Rows, pool


@cache
def checked_reducer(device: torch.device, dtype: torch.dtype, mode: Mode) -> Any:
    """`FusedReducer`, or None where its kernel is missing, fails to build or differs from torch."""
    if device.type not in ("cuda", "cpu") or not find_spec("triton"):
        return None
    refuse_graph_capture()
    try:
        fused = import_module("pytest_modelhealth.adapters.tensors.triton_kernels").FusedReducer
        rows, copies = _trial(fused(device), device, dtype, mode)
        expected_rows, expected_copies = _trial(device_reducer(), device, dtype, mode)
        np.testing.assert_array_equal(copies, expected_copies)
        np.testing.assert_array_equal(rows[:, :MIN], expected_rows[:, :MIN])
        np.testing.assert_allclose(rows, expected_rows, rtol=1e-4)
    except Exception as error:  # a compiler, a driver and a linker each fail in their own way
        logging.getLogger(__name__).warning("torch stands in for the Triton kernel: %s", error)
        return None
    return fused


def _trial(reducer: Any, device: torch.device, dtype: torch.dtype, mode: Mode) -> tuple[Rows, Any]:
    """Several chunks, an odd address, every special value and a large mean: together, and alone."""
    wave = np.sin(np.arange(17_003))
    special = np.array([nan, inf, inf, -inf, 0, 0, 0, 1e-3, -7, 6e4])
    readings = []
    for owner, values in enumerate([wave + 0.5, special, wave[:99] + 60, wave[:2] + 2, special]):
        now = torch.tensor(values, dtype=dtype, device=device)[owner % 2 :]
        readings.append(Reading(owner, (now,) if mode == "measure" else (now, now / 4)))
    reducer.add_together(mode, readings[:-1])
    reducer.add_together(mode, readings[-1:])
    owners, rows = reducer.read()
    copies = torch.cat([tensors[-1] for _, tensors in readings]).double().cpu().numpy()
    return pool(rows, np.array(owners), len(readings)), copies
