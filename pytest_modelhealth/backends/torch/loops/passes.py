"""The outermost calls of a step, kept so that probes can make them again."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch._C import DisableTorchFunction, _DisableTorchDispatch

from pytest_modelhealth.backends.seeding import RandomState
from pytest_modelhealth.backends.torch.capture.recorder import ModelCall
from pytest_modelhealth.backends.torch.layout import Layer
from pytest_modelhealth.backends.torch.probes.subject import Replay
from pytest_modelhealth.backends.torch.trees import copied, tensors_in

MOST_KEPT = 16


class Autocast:
    """The autocast state of one moment."""

    def __init__(self, device: str) -> None:
        self._device = device
        is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        self.dtype = torch.get_autocast_dtype(device) if is_on else None

    def __call__(self) -> AbstractContextManager[Any]:
        if self.dtype is None:
            return nullcontext()
        # The loop's own autocast block may still be open, and would find our casts in its cache.
        return torch.autocast(self._device, self.dtype, cache_enabled=False)


class Pass:
    def __init__(self, layer: Layer, args: Any, kwargs: Any, autocast: Autocast) -> None:
        self.call = ModelCall(layer, *copied((args, kwargs)))
        self.random_state = RandomState()
        self.gradients: dict[int, torch.Tensor] = {}  # by position in the output
        self._autocast = autocast

    def stand_in_loss(self, scale: float) -> list[torch.Tensor]:
        """Terms whose sum sends back the gradients that the real loss sent."""
        args, kwargs = copied((self.call.args, self.call.kwargs))
        with self._autocast():
            outputs = tensors_in(self.call.layer.module(*args, **kwargs))
        terms = []
        for position, output in enumerate(outputs):
            sent = self.gradients.get(position)
            if sent is not None and sent.shape == output.shape:
                # A NaN that the real loss made is not the model's, so it stays out of the replay.
                with DisableTorchFunction(), _DisableTorchDispatch():
                    weights = sent.nan_to_num(1.0, 1.0, -1.0).conj() / scale
                terms.append((output.masked_fill(weights == 0, 0) * weights).real.float().sum())
        return terms


class Passes:
    """One model's outermost calls since its last update."""

    def __init__(self) -> None:
        self.count = 0
        self.reached = False  # a backward pass has come through one of them
        self._kept: list[Pass] = []

    def begin(self, layer: Layer, args: Any, kwargs: Any, autocast: Autocast) -> Pass | None:
        if len(self._kept) >= MOST_KEPT:
            return None
        self._kept.append(Pass(layer, args, kwargs, autocast))
        return self._kept[-1]

    def end(self, one: Pass | None, output: Any) -> None:
        self.count += 1
        for position, tensor in enumerate(tensors_in(output)):
            if tensor.grad_fn is not None:
                tensor.register_hook(partial(self._arrived, one, position))

    def _arrived(self, one: Pass | None, position: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self.reached = True
            if one is not None and not gradient.is_nested:
                with DisableTorchFunction():
                    one.gradients[position] = gradient.detach()

    def drop_since(self, count: int) -> None:
        self.count = count
        del self._kept[count:]

    def has_silent_part(self) -> bool:
        """Whether a part got only zeros from the parts after it, which no replay can change."""
        sent = [one.gradients.values() for one in self._kept if one.gradients]
        return any(not any(gradient.any() for gradient in some) for some in sent)

    def replay(self, scale: float) -> Replay:
        kept = [one for one in self._kept if one.gradients] or self._kept

        def loss() -> torch.Tensor:
            # A probe that asks for other random draws has not put the first state back.
            repeats = bool(kept) and not kept[0].random_state.torch_differs(RandomState())
            terms = []
            for one in kept:
                if repeats:
                    one.random_state.restore()
                terms += one.stand_in_loss(scale)
            return sum(terms[1:], terms[0]) if terms else torch.zeros(())

        return Replay(loss, kept[0].random_state if kept else RandomState(), is_exact=False)
