"""What the observers of a loop's data share. A sample is known by one number, its fingerprint."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from hashlib import blake2b
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from pytest_modelhealth.adapters.tensors.unpacking import has_values, is_strided, local
from pytest_modelhealth.adapters.torch.loops.discovery import program_frames
from pytest_modelhealth.adapters.torch.loops.observer import Loop, OuterCall
from pytest_modelhealth.adapters.torch.trees import tensors_in

FEWEST_SAMPLES = 4  # of a batch, to say that all are alike or that all but one are lost
_MOST_BATCHES = 512
_MOST_SAMPLES = 1 << 16
_MOST_VALUES = 512  # that are read of each sample
_fed: WeakKeyDictionary[OuterCall, list[Tensor]] = WeakKeyDictionary()


def is_readable(tensor: Tensor) -> bool:
    """Whether it holds real numbers, and all of them here."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and is_strided(tensor)
    return is_plain and has_values(tensor) and not (tensor.is_complex() or tensor.is_quantized)


def readable(value: Any) -> list[Tensor]:
    return [one.detach() for one in map(local, tensors_in(value)) if is_readable(one)]


def batches_in(call: OuterCall) -> list[Tensor]:
    """The call's inputs with the samples along the first axis, those with several values first."""
    axis = call.model.subject.input_spec.batch_dim or 0
    found = [one.movedim(axis, 0) for one in readable((call.args, call.kwargs)) if one.ndim > axis]
    return sorted(found, key=lambda one: one.ndim == 1)


def fed_to(call: OuterCall) -> list[Tensor]:
    """The fingerprints of those inputs, made once for all observers."""
    if call not in _fed:
        _fed[call] = list(map(fingerprints, batches_in(call)))
    return _fed[call]


def fingerprints(batch: Tensor) -> Tensor:
    """One for each row. Integer sums are exact, so the rest of the batch does not matter."""
    rows = batch.reshape(len(batch), -1)
    values = rows[:, :: (rows.shape[1] // _MOST_VALUES * 2 + 1)].float().view(torch.int32)
    return (values * _factors(values.device)[: values.shape[1]]).sum(1)


@cache
def _factors(device: torch.device) -> Tensor:
    odd = np.random.default_rng(0).integers(2**63, size=_MOST_VALUES) | 1
    return torch.from_numpy(odd).to(device)


class Batches:
    """Whole numbers for each sample, in one tensor that stays on its device until it is read."""

    def __init__(self) -> None:
        self._values = torch.empty(0, dtype=torch.int64, device="cpu")
        self.sizes: list[int] = []

    @property
    def is_full(self) -> bool:
        return len(self.sizes) >= _MOST_BATCHES or len(self._values) >= _MOST_SAMPLES

    def append(self, values: Tensor) -> None:
        self._values = torch.cat([self._values.to(values.device), values])
        self.sizes.append(len(values))

    def read(self) -> list[list[int]]:
        return [one.tolist() for one in self._values.cpu().split(self.sizes)] if self.sizes else []


def digest(prints: Iterable[Tensor]) -> str:
    return digest_of(b"".join(one.cpu().numpy().tobytes() for one in prints))


def digest_of(content: bytes) -> str:
    return blake2b(content, digest_size=8).hexdigest()


def line_of(loop: Loop) -> str | None:
    """A library's trainer or `set_seed` is not at fault, but the user's line that calls it."""
    places = ((frame.f_code.co_filename, frame.f_lineno) for frame in program_frames())
    own = next((place for place in places if "-packages" not in place[0]), None)
    return loop.log.layout.locator.of_line(*own) if own and loop.models else loop.here()


def stage_of(loop: Loop) -> object:
    """A new optimizer begins a new training, which may rightly repeat an earlier one's data."""
    return next((one.optimizer for one in reversed(loop.optimizers.alive())), None)


def step_of(loop: Loop) -> int:
    """The step in progress."""
    return max((one.steps for model in loop.models for one in model.holders), default=0)


def is_shuffled(loader: Any) -> bool:
    """Whether a loader or a sampler is meant to give another order in each epoch."""
    for inner in (getattr(loader, name, None) for name in ("batch_sampler", "sampler")):
        if inner is not None and is_shuffled(inner):
            return True
    if isinstance(loader, torch.utils.data.DataLoader):
        return False
    is_random = any(hasattr(loader, name) for name in ("generator", "rng", "seed"))
    return bool(getattr(loader, "shuffle", is_random))
