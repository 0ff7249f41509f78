"""The loss of a run: inferred from the output, or the user's with targets made to suit it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pytest_modelhealth.adapters.torch.inference.outputs import (
    as_float32,
    is_own_loss,
    leaves_of,
    predictions,
    selected,
)
from pytest_modelhealth.adapters.torch.inference.placing import RandomTargets
from pytest_modelhealth.adapters.torch.trees import field, tensors_in
from pytest_modelhealth.errors import ArgumentError, ModelHealthError
from pytest_modelhealth.spec.config.targets import function_from
from pytest_modelhealth.spec.fields import IGNORED
from pytest_modelhealth.spec.options import Options

_Scores = Literal["logits", "log-probabilities", "probabilities", "sigmoid outputs"]
_TINY = 1e-12  # keeps the logarithm of a probability finite
_RESHAPES = ("View", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Permute", "Select", "Slice")


class Criterion(NamedTuple):
    """Squared error when there are no `scores`. With no class `axis`, one score a binary label."""

    scores: _Scores | None = None
    axis: int | None = None

    def __str__(self) -> str:
        if self.scores is None:
            return "squared error"
        where = "one for each label" if self.axis is None else f"classes on axis {self.axis}"
        return f"cross-entropy of {self.scores} ({where})"

    def __call__(self, output: Tensor, targets: Tensor) -> Tensor:
        output = as_float32(output)
        if self.scores is None:
            return F.mse_loss(output, as_float32(targets).reshape(output.shape))
        if self.axis is None:
            output = _two_classes(output.flatten(), self.scores)
        else:
            output = output.movedim(self.axis, -1).reshape(-1, output.shape[self.axis])
        labels = targets.flatten().long()
        if self.scores == "probabilities":
            return F.nll_loss(output.clamp_min(_TINY).log(), labels)
        if self.scores == "log-probabilities":
            return F.nll_loss(output, labels)
        if self.scores == "sigmoid outputs":
            output = output.logit(eps=1e-7)
        return F.cross_entropy(output, labels)


def criterion_for(output: Tensor, targets: Tensor) -> Criterion | None:
    """None when the shapes do not go together."""
    same_shape = _squeezed(output.shape) == _squeezed(targets.shape)
    if targets.is_floating_point() or targets.is_complex():
        return Criterion() if same_shape else None
    labels = targets.long()[targets.long() != IGNORED]
    if same_shape:
        if not bool(((labels == 0) | (labels == 1)).all()):
            return Criterion()
        return Criterion("probabilities" if _from_sigmoid(output) else "logits")
    axis = _class_axis(output.shape, targets.shape)
    if axis is None:
        return None
    _check_labels(labels, output.shape[axis])
    return Criterion(_scores(output, axis), axis)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _class_axis(output: tuple[int, ...], targets: tuple[int, ...]) -> int | None:
    # When both fit, images have their classes on axis 1, and sequences last.
    for axis in (1, -1) if len(output) > 3 else (-1, 1)[: len(output)]:
        rest = list(output)
        del rest[axis]
        if _squeezed(tuple(rest)) == _squeezed(targets):
            return axis
    is_flattened = len(output) == 2 or (len(output) > 2 and len(targets) == 1)
    return -1 if is_flattened and math.prod(output[:-1]) == math.prod(targets) else None


def _check_labels(labels: Tensor, classes: int) -> None:
    if not labels.numel():
        raise ModelHealthError(f"Every target is {IGNORED}, so there is no loss. Pass targets=.")
    if bool(((labels < 0) | (labels >= classes)).any()):
        raise ModelHealthError(
            f"The targets run from {int(labels.min())} to {int(labels.max())}, but the output "
            f"scores {classes} classes. Pass targets= below {classes}, or a loss=."
        )


def _scores(output: Tensor, axis: int) -> _Scores:
    values = output.detach().float()
    tolerance = max(1e-4, 4 * torch.finfo(output.dtype).eps)
    if bool((values >= 0).all()) and bool(((values.sum(axis) - 1).abs() < tolerance).all()):
        return "probabilities"
    if bool((values.logsumexp(axis).abs() < tolerance).all()):
        return "log-probabilities"
    return "sigmoid outputs" if _from_sigmoid(output) else "logits"


def _from_sigmoid(output: Tensor) -> bool:
    node: Any = output.grad_fn
    if node is None:
        return bool(((output > 0) & (output < 1)).all())
    while node is not None and node.name().startswith(_RESHAPES):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith("Sigmoid")


def _two_classes(score: Tensor, scores: _Scores) -> Tensor:
    other = 1 - score if scores == "probabilities" else torch.zeros_like(score)
    return torch.stack([other, score], -1)


def scalar_loss(value: Any, origin: str) -> Tensor:
    """`value` as a tensor with no axes, or an error that says what `origin` gave instead."""
    if not isinstance(value, Tensor):
        raise ModelHealthError(
            f"{origin} must be a scalar tensor, but is a {type(value).__name__}. "
            "Return the tensor itself, without .item()."
        )
    if value.numel() != 1:
        raise ModelHealthError(
            f"{origin} must be a scalar tensor, but has shape {list(value.shape)}. "
            "Reduce it, for example with .mean(), in loss= or compute_loss=."
        )
    return value.reshape(()) if value.ndim else value


class _Term(NamedTuple):
    """One output's share of the loss. With no `target`, it is a scalar or has random ones."""

    output: int
    target: int | None = None
    criterion: Criterion = Criterion()


class InferredLoss:
    """The model's own loss, else one that compares its outputs with given or random targets."""

    origin = "The model's own loss"

    def __init__(self, model: nn.Module, options: Options, inferred: dict[str, str]) -> None:
        self._model, self._key, self._inferred = model, options.output, inferred
        self._random = RandomTargets(options.seed)
        # Chosen once, so that all steps share one loss. Eval mode may return fewer outputs.
        self._plans: dict[int, list[_Term]] = {}
        self._is_own: dict[int, bool] = {}

    def __call__(self, output: Any, targets: Any, sees_targets: bool) -> Any:
        """`sees_targets` says whether the model was called with targets."""
        if (loss := self._own(output, targets, sees_targets)) is not None:
            return loss
        part = selected(output, self._key, self._model)
        outputs = [one for one in predictions(part) if one.numel()]
        if not outputs:
            raise ModelHealthError(
                f"No loss can be inferred, as the model's output (a {type(part).__name__}) holds "
                "no floating-point tensor. Pass loss= or compute_loss=."
            )
        if all(one.ndim == 0 for one in outputs):
            self._inferred.setdefault("loss", "the sum of the model's scalar outputs")
            return reduce(torch.add, map(as_float32, outputs))
        plan = self._plans.get(len(outputs)) or self._plan(part, outputs, targets)
        if torch.is_grad_enabled():  # without a graph, the plan is a guess
            self._plans[len(outputs)] = plan
        given = tensors_in(targets)
        return reduce(torch.add, [self._value(term, outputs, given) for term in plan])

    def _own(self, output: Any, targets: Any, sees_targets: bool) -> Any:
        """The `loss` field or the scalar outputs, unless they are auxiliary."""
        named, found = field(output, "loss"), predictions(output)
        outputs = [one for one in found if one.ndim and one is not named]
        scalars = [one for one in found if not one.ndim] if named is None else [named]
        if not scalars or (named is None and not outputs and len(scalars) > 1):
            return None
        is_own = self._is_own.get(len(found))
        if is_own is None:
            pulling = [one for one in scalars if getattr(one, "requires_grad", False)]
            if named is not None and (sees_targets or not pulling):
                is_own = True
            elif pulling:
                unseen = named is None and targets is not None and not sees_targets
                is_own = is_own_loss(pulling, outputs, unseen)
            else:  # a metric, unless the model was given the means to compute a loss
                is_own = sees_targets or not outputs
            if torch.is_grad_enabled():
                self._is_own[len(found)] = is_own
        if not is_own:
            return None
        if torch.is_grad_enabled():
            self._inferred.setdefault("loss", "the model's own loss")
        pulling = [one for one in scalars if getattr(one, "requires_grad", False)]
        return reduce(torch.add, pulling or scalars)

    def _value(self, term: _Term, outputs: list[Tensor], given: list[Tensor]) -> Tensor:
        output = outputs[term.output]
        if not output.ndim and term.target is None:
            return as_float32(output)
        if term.target is not None:
            return term.criterion(output, given[term.target])
        lowest = torch.finfo(output.dtype).min
        output = as_float32(output)
        targets = self._random.normal(output, term.output)
        # A masked logit is far from every target, and no fault of the model.
        return F.mse_loss(torch.where(output <= lowest / 2, targets, output), targets)

    def _plan(self, part: Any, outputs: list[Tensor], targets: Any) -> list[_Term]:
        trainable = [index for index, one in enumerate(outputs) if one.requires_grad]
        heads = [index for index in trainable if outputs[index].ndim]
        if targets is None:
            terms = [_Term(i) for i in heads or range(len(outputs)) if outputs[i].ndim]
        else:
            terms = _paired(part, outputs, targets)
            terms += _other_heads(outputs, heads, terms)
        paired = {term.output for term in terms}
        auxiliary = [_Term(index) for index in trainable if index not in {*heads, *paired}]
        if torch.is_grad_enabled():
            self._describe(terms, len(auxiliary))
        return terms + auxiliary

    def _describe(self, terms: list[_Term], auxiliary: int) -> None:
        phrases = [str(term.criterion) for term in terms if term.target is not None]
        if random := len(terms) - len(phrases):
            self._inferred.setdefault("targets", "seeded random values")
            count = f" for {random} outputs" if random > 1 else ""
            phrases.append(f"squared error against random targets{count}")
        if auxiliary:
            phrases.append(f"the model's auxiliary loss{'es' * (auxiliary > 1)}")
        self._inferred.setdefault("loss", " plus ".join(phrases))


def _paired(part: Any, outputs: list[Tensor], targets: Any) -> list[_Term]:
    """Each target with the output of the same key, else with the first whose shape fits."""
    given = tensors_in(targets)
    if not given:
        raise ModelHealthError(
            f"No loss can be inferred for targets that hold no tensor (a "
            f"{type(targets).__name__}). Pass loss=, or tensors as targets=."
        )
    keys = [key for key in targets if isinstance(key, str)] if isinstance(targets, Mapping) else []
    namesakes = {id(targets[key]): field(part, key) for key in keys}
    terms: list[_Term] = []
    for position, target in enumerate(given):
        free = [i for i in range(len(outputs)) if all(term.output != i for term in terms)]
        free.sort(key=lambda i: outputs[i] is not namesakes.get(id(target)))
        for index in free:
            if (criterion := criterion_for(outputs[index], target)) is not None:
                terms.append(_Term(index, position, criterion))
                break
        else:
            shapes = ", ".join(str(list(one.shape)) for one in outputs)
            raise ModelHealthError(
                f"No loss can be inferred: {target.dtype} targets of shape {list(target.shape)} "
                f"fit no output ({shapes}). Class indices need the output's shape without its "
                "class axis, and floats its whole shape. Pass other targets=, or a loss=."
            )
    return terms


def _other_heads(outputs: list[Tensor], trainable: list[int], terms: list[_Term]) -> list[_Term]:
    """Outputs with no targets are trained only where some parameter would else be left out."""
    used = [term.output for term in terms]
    others = [index for index in trainable if index not in used]
    if not others:
        return []
    reached = set().union(*(leaves_of(outputs[index]) for index in used))
    return [_Term(index) for index in others if leaves_of(outputs[index]) - reached]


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
            self._kind = self._kind or _NOTHING  # also in eval mode, where a detector returns boxes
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
