"""The user's loss, with targets made to suit it when the user gave none."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pytest_modelhealth.backends.torch.inference.outputs import predictions
from pytest_modelhealth.backends.torch.inference.placing import RandomTargets
from pytest_modelhealth.backends.torch.trees import field
from pytest_modelhealth.errors import ArgumentError, ModelHealthError
from pytest_modelhealth.spec.config.targets import function_from
from pytest_modelhealth.spec.options import Options


class _Kind(NamedTuple):
    description: str
    make: Callable[[RandomTargets, Tensor], Tensor | None]


def _class_indices(axis: int) -> _Kind:
    def make(random: RandomTargets, output: Tensor) -> Tensor:
        shape = list(output.shape)
        classes = shape.pop(axis)
        return random.classes(output, shape, classes)

    return _Kind("random class indices", make)


_FLOATS = _Kind("seeded random values", RandomTargets.normal)
_BINARY = _Kind("random zeros and ones", lambda r, out: r.classes(out, out.shape, 2).to(out.dtype))
_SIGNS = _Kind("random signs", lambda r, out: r.normal(out).sign())
_DISTRIBUTIONS = _Kind("random distributions", lambda r, out: r.normal(out).softmax(-1))
_NOTHING = _Kind("None", lambda r, out: None)

_CLASSIFYING = (F.cross_entropy, F.nll_loss, F.multi_margin_loss)
_NEEDS: dict[Any, _Kind] = {
    F.binary_cross_entropy: _BINARY,
    F.binary_cross_entropy_with_logits: _BINARY,
    F.multilabel_soft_margin_loss: _BINARY,
    F.poisson_nll_loss: _BINARY,
    F.hinge_embedding_loss: _SIGNS,
    F.soft_margin_loss: _SIGNS,
    F.kl_div: _DISTRIBUTIONS,
}


class _NeedsOtherTargets(Exception):
    def __init__(self, kind: _Kind) -> None:
        self.kind = kind


class _Listener(TorchFunctionMode):
    """Stops the loss at the first standard criterion that normal noise would not suit."""

    def __init__(self, output: Tensor) -> None:
        super().__init__()
        self._shape = output.shape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CLASSIFYING and args[1].is_floating_point():
            classes = args[0].shape[min(1, args[0].ndim - 1)]
            raise _NeedsOtherTargets(_class_indices(-1 if self._shape[-1] == classes else 1))
        if func in _CLASSIFYING:  # the loss has cast the noise to integers, or has its own labels
            raise _NeedsOtherTargets(_class_indices(-1))
        if func in _NEEDS:
            raise _NeedsOtherTargets(_NEEDS[func])
        return func(*args, **(kwargs or {}))


class UserLoss:
    origin = "The value of loss(output, targets)"

    def __init__(self, options: Options, device: torch.device, inferred: dict[str, str]) -> None:
        self._function = _on_device(function_from(options.loss, "loss"), device)
        self._key, self._inferred = options.output, inferred
        self._random = RandomTargets(options.seed)
        self._kind: _Kind | None = None

    def __call__(self, output: Any, targets: Any, sees_targets: bool) -> Any:
        if targets is not None:
            return self._function(output, targets)
        part = None if self._key is None else field(output, self._key)
        found = predictions(output if part is None else part)
        prediction = next((one for one in found if one.ndim and one.numel()), None)
        if prediction is None:
            return self._function(output, None)
        if self._kind is None:
            return self._first_call(output, prediction)
        return self._function(output, self._kind.make(self._random, prediction))

    def _first_call(self, output: Any, prediction: Tensor) -> Any:
        kinds = [_class_indices(-1), _NOTHING]
        failure: Exception | None = None
        try:
            noise = _FLOATS.make(self._random, prediction)
            with _Listener(prediction):
                return self._settle(_FLOATS, self._function(output, noise))
        except _NeedsOtherTargets as heard:
            kinds.insert(0, heard.kind)
        except Exception as error:  # whatever it is, other targets may cure it
            failure = error
        for kind in kinds:
            try:
                return self._settle(
                    kind, self._function(output, kind.make(self._random, prediction))
                )
            except Exception as error:
                failure = failure or error
        raise ModelHealthError(
            f"The loss fails with every kind of synthetic target for an output of shape "
            f"{list(prediction.shape)} ({type(failure).__name__}: {failure}). Pass targets=."
        ) from failure

    def _settle(self, kind: _Kind, value: Any) -> Any:
        self._kind = kind
        self._inferred["targets"] = kind.description
        return value


def _on_device(function: Any, device: torch.device) -> Any:
    if isinstance(function, type):
        raise ArgumentError(f"loss is the class {function.__name__}. Pass {function.__name__}().")
    if not callable(function):
        raise ArgumentError("loss must be a function loss(output, targets), or have a _target_.")
    if isinstance(function, nn.Module) and any(
        buffer.device.type != device.type for buffer in function.buffers()
    ):
        return copy.deepcopy(function).to(device)  # its class weights, say
    return function
