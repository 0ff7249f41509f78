"""Devices, and the global random generators of Python, numpy and torch on each of them."""

from __future__ import annotations

import random
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch

from pytest_modelhealth.adapters import private
from pytest_modelhealth.errors import ModelHealthError

_open_seeds: list[tuple[int, ExitStack]] = []  # of the `seeded` blocks, the outermost first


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


def current_stream(device: torch.device) -> Any:
    """None for a device that has no streams."""
    if device.type not in ("cuda", "xpu"):
        return None
    refuse_graph_capture()
    return getattr(torch, device.type).current_stream(device)


def on_stream(stream: Any) -> AbstractContextManager[Any]:
    return nullcontext() if stream is None else getattr(torch, stream.device.type).stream(stream)


def refuse_graph_capture() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise ModelHealthError(
            "A CUDA graph is being captured in a recorded step. Its kernels do not run until it "
            "is replayed, and a replay calls no layer, so there is nothing to measure. Turn CUDA "
            "graphs off for the test, or record only the warm-up steps before the capture."
        )


def tf32_epsilon(name: str, weight: torch.Tensor) -> float:
    """The rounding of a weight whose products are taken in TF32, or else 0."""
    if not weight.is_cuda or weight.dtype != torch.float32:
        return 0.0
    is_cudnns = weight.ndim > 2 or re.search(r"weight_[ih][hr]_l\d", name)  # convolutions and RNNs
    try:
        allows = torch.backends.cuda.matmul.allow_tf32 or (
            is_cudnns and torch.backends.cudnn.allow_tf32
        )
    except RuntimeError:  # it was set through `fp32_precision`, which these flags cannot tell
        allows = True
    return 2.0**-10 if allows else 0.0


@contextmanager
def repeatable(device: str) -> Iterator[None]:
    """On a GPU, `index_add` and its like add atomically, in another order on each call."""
    if torch.device(device).type == "cpu" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    settings: Any = torch.utils.deterministic
    fills, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        settings.fill_uninitialized_memory = fills


class RandomState:
    """The state of every global generator at one moment."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state()
        self._generators = _accelerators_generators()
        self._torch = [torch.get_rng_state(), *(one.get_state() for one in self._generators)]

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch[0])
        for generator, state in zip(self._generators, self._torch[1:], strict=True):
            generator.set_state(state)

    def torch_differs(self, other: RandomState) -> bool:
        return not all(map(torch.equal, self._torch, other._torch))

    def host_differs(self, other: RandomState) -> bool:
        """Whether Python's or numpy's generator moved."""
        pairs = zip(self._numpy, other._numpy, strict=True)
        return self._python != other._python or not all(np.array_equal(a, b) for a, b in pairs)


def _accelerators_generators() -> list[torch.Generator]:
    """That of each device, of the accelerators in use. Asking an idle one would start it."""
    refuse_graph_capture()
    started = [module for module in (torch.cuda, torch.xpu) if module.is_initialized()]
    generators = [one for module in started for one in module.default_generators]
    if torch.backends.mps.is_available():
        generators.append(private.mps_generator())
    return generators


def reseed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # torch.manual_seed would also queue a seed for accelerators that start after the run.
    torch.set_rng_state(torch.Generator().manual_seed(seed).get_state())
    for generator in _accelerators_generators():
        generator.manual_seed(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Run under a seed, then leave the generators as they were found."""
    with ExitStack() as stack:
        stack.callback(RandomState().restore)
        reseed(seed)
        if torch.backends.cuda.is_built() and not torch.cuda.is_initialized():
            _seed_cuda_as_it_starts()
        _open_seeds.append((seed, stack))
        stack.callback(_open_seeds.remove, (seed, stack))
        yield


@cache
def _seed_cuda_as_it_starts() -> None:
    """Training code may be the first to use it, whatever `device` says."""

    def started() -> None:
        for seed, stack in _open_seeds:
            for generator in torch.cuda.default_generators:
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)

    private.once_cuda_starts(started)
