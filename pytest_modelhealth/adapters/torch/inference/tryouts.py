"""Tries inputs on a copy of the model, and reports what the attempt showed."""

from __future__ import annotations

import copy
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pytest_modelhealth.adapters.devices import RandomState
from pytest_modelhealth.adapters.torch.inference.calling import arguments, called_module
from pytest_modelhealth.adapters.torch.inference.outputs import predictions
from pytest_modelhealth.adapters.torch.trees import copied, tensors_in

_PRODUCTS = (torch.matmul, torch.mm, torch.einsum, Tensor.matmul, Tensor.mm, Tensor.__matmul__)
_SOFTMAXES = (torch.softmax, F.softmax, Tensor.softmax)
_ATTENTION = (F.scaled_dot_product_attention, F.multi_head_attention_forward)
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_CONVOLUTIONS = (F.conv1d, F.conv2d, F.conv3d)
_LAYERS = (F.linear, F.embedding, *_ATTENTION, *_RECURRENT, *_CONVOLUTIONS)


@dataclass
class Attempt:
    error: Exception | None = None
    output_shapes: list[torch.Size] = field(default_factory=list)
    ran_a_layer: bool = False
    unbatched: bool = False  # some layer took the batch for one sequence
    features: tuple[int, int] | None = None  # what the last flattening gave, and what was wanted
    sequence_batch: int | None = None  # the batch size as the first RNN or attention saw it


class _Observer(TorchFunctionMode):
    def __init__(self, attempt: Attempt, rows: int) -> None:
        super().__init__()
        self._attempt, self._rows = attempt, rows
        self._compared_rows = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], Tensor):
            self._before(func, args)
        result = func(*args, **(kwargs or {}))
        self._attempt.ran_a_layer |= func in _LAYERS
        self._compared_rows |= func in _PRODUCTS and result.shape == (self._rows, self._rows)
        return result

    def _before(self, func: Any, args: Any) -> None:
        attempt, tensor = self._attempt, args[0]
        if func is F.linear and len(args) > 1 and tensor.shape[-1:] != args[1].shape[-1:]:
            attempt.features = tensor.shape[-1], args[1].shape[-1]
        elif func in (Tensor.view, Tensor.reshape) and len(args) == 3 and args[1] == -1:
            attempt.features = tensor.numel() // self._rows, args[2]
        elif func is F.embedding and bool((tensor >= len(args[1])).any()):
            raise IndexError("index out of range")  # on a GPU it would end the process
        elif func in _SOFTMAXES:
            attempt.unbatched |= self._compared_rows and tensor.shape == (self._rows, self._rows)
        elif func in (*_ATTENTION, F.conv1d) and tensor.ndim == 2:
            attempt.unbatched = True
        elif func is F.multi_head_attention_forward:
            attempt.sequence_batch = attempt.sequence_batch or tensor.shape[1]
        elif func in _RECURRENT and isinstance(args[-1], bool) and tensor.ndim == 3:
            is_packed = isinstance(args[1], Tensor) and not args[1].is_floating_point()
            if not is_packed:
                attempt.sequence_batch = attempt.sequence_batch or tensor.shape[not args[-1]]


class Tryout:
    """Forward passes that leave the model and every random generator as they were."""

    def __init__(self, model: nn.Module) -> None:
        self._model = called_module(model)
        self._is_lazy = any(map(nn.parameter.is_lazy, model.parameters()))
        self._copy: nn.Module | None = None

    def __call__(self, inputs: Any, rows: int) -> Attempt:
        attempt = Attempt()
        args, kwargs = arguments(inputs)
        with self.model() as model:
            try:
                with _Observer(attempt, rows):
                    output = model(*args, **kwargs)
                attempt.output_shapes = [tensor.shape for tensor in tensors_in(output)]
            except Exception as error:  # a wrong guess can fail in any way
                traceback.clear_frames(error.__traceback__)  # keeps the lines, frees the tensors
                attempt.error = error
        if self._is_lazy or not list(model.parameters()):
            self._copy = None  # the pass has fixed its sizes
        return attempt

    @contextmanager
    def model(self) -> Iterator[nn.Module]:
        """A copy to experiment on."""
        if self._copy is None:
            self._copy = _copied(self._model).train()
        found = RandomState()
        try:
            with torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield self._copy
        finally:
            found.restore()


def _copied(model: nn.Module) -> nn.Module:
    """A deep copy, which shares only what cannot be copied, such as a lock or a computed weight."""
    try:
        return copy.deepcopy(model)
    except Exception:  # an object may refuse in any way
        whole = {id(one): one for one in (*model.modules(), *model.parameters(), *model.buffers())}
        values = [value for module in model.modules() for value in vars(module).values()]
        return copy.deepcopy(model, {id(one): one for one in values if _resists(one, whole)})


def _resists(value: Any, skipped: dict[int, Any]) -> bool:
    try:
        copy.deepcopy(value, dict(skipped))
    except Exception:
        return True
    return False


def reads_mask_reversed(model: nn.Module, inputs: dict[str, Any], name: str, real: Tensor) -> bool:
    """Whether the model treats padding as padding only once the boolean `inputs[name]` is negated.

    The first of the inputs holds the ids, and `real` is true at those that are no padding.
    """
    tryout = Tryout(model)
    key, ids = next(iter(inputs.items()))
    judged = real & ~real.all(1, keepdim=True)  # a full row, read in reverse, is all padding
    first = torch.zeros_like(real)
    first[:, 0] = True
    others = torch.where(ids == ids.max(), ids.min(), ids.max())

    def outputs(mask: Tensor, changed: Tensor, at: Tensor) -> Tensor:
        with tryout.model() as twin:
            given = inputs | {key: torch.where(changed, others, ids), name: mask}
            output = next(one for one in predictions(twin.eval()(**copied(given))) if one.ndim)
        if output.shape[:2] == real.shape:
            return output[at]
        is_turned = output.shape[:2] == real.shape[::-1]
        return output.transpose(0, 1)[at] if is_turned else output[at.any(1)]

    def merit(mask: Tensor) -> tuple[bool, ...]:
        def moves(changed: Tensor, at: Tensor) -> bool:
            before, after = outputs(mask, real & ~real, at), outputs(mask, changed, at)
            return bool(((before - after).abs() > 1e-5 * before.abs().max()).any())

        try:
            return moves(real, judged), not moves(~real, judged), moves(first, judged & ~first)
        except Exception:  # the wrong mask can fail in any way
            return ()

    return merit(~inputs[name]) > merit(inputs[name])
