"""Whether a device is on this machine, and making it the current one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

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
