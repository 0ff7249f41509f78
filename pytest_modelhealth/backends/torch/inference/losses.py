"""The loss of a run in which the user gave none."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pytest_modelhealth.backends.torch.inference.criteria import Criterion, criterion_for
from pytest_modelhealth.backends.torch.inference.outputs import (
    as_float32,
    is_own_loss,
    leaves_of,
    predictions,
    selected,
)
from pytest_modelhealth.backends.torch.inference.targets import RandomTargets
from pytest_modelhealth.backends.torch.trees import field, tensors_in
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.spec.options import Options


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
