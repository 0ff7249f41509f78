"""Devices, and the global random generators of Python, numpy and torch on each of them."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from pytest_modelhealth.errors import ModelHealthError


def is_available(name: str) -> bool:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ModelHealthError(
            f"device={name!r} is unknown to torch. Use 'cpu', 'cuda', 'cuda:1' or 'mps'."
        ) from None
    if device.type == "cpu":
        return True
    module = getattr(torch, device.type, None)
    if module is None or not hasattr(module, "is_available") or not module.is_available():
        return False
    return bool((device.index or 0) < module.device_count())


@contextmanager
def current_device(name: str) -> Iterator[None]:
    """Start the accelerator first, so that its generator is seeded and restored with the rest."""
    device = torch.device(name)
    if device.type not in ("cuda", "xpu"):
        yield
        return
    module = getattr(torch, device.type)
    module.init()
    with module.device(device):
        yield


class RandomState:
    """The state of every global generator at one moment."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._torch = [torch.get_rng_state()]
        if module := _accelerator():
            self._torch.append(module.get_rng_state())

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch[0])
        if (module := _accelerator()) and len(self._torch) > 1:
            module.set_rng_state(self._torch[1])

    def torch_differs(self, other: RandomState) -> bool:
        return not all(map(torch.equal, self._torch, other._torch))

    def host_differs(self, other: RandomState) -> bool:
        """Whether Python's or numpy's generator moved."""
        pairs = zip(self._numpy, other._numpy, strict=True)
        return self._python != other._python or not all(np.array_equal(a, b) for a, b in pairs)


def _accelerator() -> Any:
    """The module of the accelerator in use. Asking an idle one would start it."""
    if torch.cuda.is_initialized():
        return torch.cuda
    if torch.xpu.is_initialized():
        return torch.xpu
    return torch.mps if torch.backends.mps.is_available() else None


def reseed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # torch.manual_seed would also queue a seed for accelerators that start after the run.
    torch.set_rng_state(torch.Generator().manual_seed(seed).get_state())
    if module := _accelerator():
        module.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Run under a seed, then leave the generators as they were found."""
    found = RandomState()
    reseed(seed)
    try:
        yield
    finally:
        found.restore()
