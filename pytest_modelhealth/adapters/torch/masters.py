"""Half-precision weights whose updates are added up elsewhere, in float32 or as a remainder."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from pytest_modelhealth.adapters.tensors.unpacking import PLAIN, is_strided

HALF = (torch.float16, torch.bfloat16)
MOST_COMPARED = 4


class MasterCopies:
    """Tensors that an optimizer holds in place of a model's. A flat one stands for several."""

    def __init__(self) -> None:
        self.weights: dict[int, list[Tensor]] = {}  # by the id of their master

    def match(self, masters: list[Tensor], weights: Iterable[Tensor]) -> None:
        """They are known by their values. Equal ones, such as biases, pair off in order."""
        left = {id(one): one for one in weights if _is_half(one)}
        self.weights = {key: ws for key, ws in self.weights.items() if id(ws[0]) not in left}
        for master in masters if left else ():
            may_be = master.dtype == torch.float32 and id(master) not in self.weights
            if may_be and _is_plain(master) and (parts := _parts_of(master, left.values())):
                self.weights[id(master)] = [left.pop(id(one)) for one in parts]

    @contextmanager
    def copied_back(self, masters: list[Tensor]) -> Iterator[None]:
        """Lend the model the weights that the loop is about to give it."""
        swaps = []
        for master in masters if self.weights else ():
            if weights := self.weights.get(id(master)):
                parts = master.detach().flatten().split([one.numel() for one in weights])
                swaps += [
                    (w, w.data, p.view(w.shape).to(w)) for w, p in zip(weights, parts, strict=True)
                ]
        try:
            for weight, _, new in swaps:
                weight.data = new
            yield
        finally:
            for weight, old, _ in swaps:
                weight.data = old


def _is_plain(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and type(tensor) in PLAIN and is_strided(tensor)


def _is_half(weight: Tensor) -> bool:
    return weight.dtype in HALF and weight.requires_grad and _is_plain(weight)


def _parts_of(master: Tensor, weights: Iterable[Tensor]) -> list[Tensor]:
    rest, parts = master.detach().flatten(), []
    fitting = [one for one in weights if one.shape == master.shape]
    for one in fitting or (weights if master.ndim == 1 else ()):
        if rest[: one.numel()].to(one).equal(one.detach().flatten()):
            rest = rest[one.numel() :]
            parts.append(one)
            if not len(rest):
                return parts
    return []


def keeps_remainder(optimizer: Optimizer) -> bool:
    """Whether its state has a float32 copy of each weight, or what rounding took off it."""
    halves = [one for one in optimizer.state if isinstance(one, Tensor) and _is_half(one)]
    largest = sorted(halves, key=Tensor.numel)[-MOST_COMPARED:]
    states = [(one.detach(), optimizer.state[one]) for one in largest]
    return any(
        all(_is_remainder(state.get(key), weight) for weight, state in states)
        and any(bool((state[key] < 0).any()) for _, state in states)  # no mean of squares
        for key in (states[-1][1] if states else ())
    )


def _is_remainder(value: object, weight: Tensor) -> bool:
    """A moment is larger than the spacing of those weights that are near 0."""
    if not (isinstance(value, Tensor) and _is_plain(value) and value.shape == weight.shape):
        return False
    kind, wide = torch.finfo(weight.dtype), value.to(weight.device, torch.float32)
    spacing = kind.eps * weight.float().abs().clamp(min=kind.tiny)
    is_within = (bool((one.abs() <= spacing).all()) for one in (wide, wide - weight))
    return value.dtype == torch.int16 or any(is_within)  # or the low bits of a float32
