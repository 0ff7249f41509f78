"""The batch in parts, as gradient accumulation runs it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.locations import starts_user_code
from pytest_modelhealth.adapters.tensors.unpacking import to_array
from pytest_modelhealth.adapters.torch.inference.calling import Forward
from pytest_modelhealth.adapters.torch.parity.copies import Copies
from pytest_modelhealth.adapters.torch.probes.layers import values_in
from pytest_modelhealth.adapters.torch.trees import field, map_tensors
from pytest_modelhealth.compare.adapter import CannotProbe
from pytest_modelhealth.compare.difference import Difference
from pytest_modelhealth.compare.traces import Array
from pytest_modelhealth.spec.fields import IGNORED

starts_user_code(__file__)

Cut = Callable[[Any], Any]  # takes some of the samples from each tensor in a value
Loss = Callable[[nn.Module, Cut], Tensor]
_COUNT = "num_items_in_batch"  # a model that takes it scales its loss for a plain sum


class Accumulation:
    """A loss may be a sum, or a mean over samples, tokens or class weights. The parts count
    accordingly, so their weights are fitted: all 1, or any that add up to 1.
    """

    def __init__(self, copies: Copies, loss: Loss | None, parts: int) -> None:
        self._copies, self._loss, self._parts = copies, loss, parts
        self._samples = len(copies.grid.real)
        if copies.subject.input_spec.batch_dim is None:
            raise CannotProbe("batch_dim=None says that the rows are not independent samples")
        if self._samples < parts:
            raise CannotProbe(f"the batch has too few samples. Pass inputs= with {parts} or more")
        call = copies.call
        forward = Forward(call.layer.module)
        labels = forward.named(call.args, call.kwargs).get("labels")
        self._told = {}
        if _COUNT in forward.names and isinstance(labels, Tensor) and loss is None:
            self._told[_COUNT] = (labels != IGNORED).sum()
        self._weights = np.ones(parts)

    def difference(self) -> Difference:
        __tracebackhide__ = True
        copies = self._copies
        gradients = [self._gradient(part) for part in (None, *range(self._parts))]
        if not self._told and gradients[0] is not None:
            self._weights = _fitted(*gradients)
        _excuse_batch_norm(model := copies.fresh())
        other = copies.forward(copies.layout_of(model), self._in_parts, gradients=True)
        if other.draws:
            raise CannotProbe(
                "the model or its loss draws random numbers in eval mode, and the parts would "
                "draw others. Pass the noise in inputs="
            )
        return copies.against(other, self._whole, gradients=True, prepare=_excuse_batch_norm)

    def remark(self) -> str:
        if np.allclose(self._weights[self._weights != 0], self._weights.max(), atol=1e-3):
            return ""
        shares = ", ".join(f"{weight:.2f}" for weight in self._weights)
        return (
            f"the parts give the gradients of the whole only when weighted {shares}. A loop "
            f"that divides each loss by {self._parts} must weigh it by its labels instead"
        )

    def _whole(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        __tracebackhide__ = True
        return self._result(model, None, args, kwargs)

    def _in_parts(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor:
        __tracebackhide__ = True
        results = [self._result(model, part, args, kwargs) for part in range(self._parts)]
        if results[0].ndim:
            return torch.cat(results, min(self._copies.batch_axis, results[0].ndim - 1))
        pairs = zip(self._weights.tolist(), results, strict=True)
        return torch.stack([weight * loss for weight, loss in pairs if weight]).sum()

    def _result(self, model: nn.Module, part: int | None, args: Any, kwargs: Any) -> Tensor:
        """The user's loss, or else the model's own, or else its prediction."""
        __tracebackhide__ = True

        def cut(value: Any) -> Any:
            return value if part is None else map_tensors(lambda t: self._rows(t, part), value)

        if self._loss:
            return self._loss(model, cut)
        output = model(*cut(args), **cut(kwargs) | self._told)
        found = values_in([field(output, "loss"), field(output, "logits"), output])
        if not (found := [one for one in found if one.requires_grad]):
            raise CannotProbe("the model returns nothing that has a gradient. Pass compute_loss=")
        return found[0]

    def _rows(self, tensor: Tensor, part: int) -> Tensor:
        samples, axis = self._samples, self._copies.batch_axis
        for one in (axis, 0):
            if tensor.shape[one : one + 1] == (samples,):
                return tensor.tensor_split(self._parts, one)[part]
        if not axis and tensor.shape == (self._copies.grid.real.size,):  # flattened labels
            return self._rows(tensor.view(samples, -1), part).flatten()
        return tensor

    def _gradient(self, part: int | None) -> Array | None:
        """Of the loss, if there is one, as one vector."""
        __tracebackhide__ = True
        _excuse_batch_norm(model := self._copies.fresh())
        made = self._copies.forward(
            self._copies.layout_of(model),
            lambda model, /, *args, **kwargs: self._result(model, part, args, kwargs),
            gradients=True,
            is_traced=False,
        )
        if (loss := made.results.get(("loss", 0))) is None or not loss.requires_grad:
            return None
        loss.backward()
        trained = [one for one in model.parameters() if one.requires_grad]
        found = [torch.zeros_like(one) if one.grad is None else one.grad for one in trained]
        return np.concatenate([np.nan_to_num(to_array(one).real).ravel() for one in found])


def _fitted(whole: Any, *parts: Any) -> Array:
    """A part with no label to learn from, whose mean is NaN, gets the weight 0."""
    counted = [at for at, one in enumerate(parts) if one is not None and one.any()]
    if not counted:
        return np.ones(len(parts))
    *others, last = (parts[at].astype(np.float64) for at in counted)
    gaps = np.array([one - last for one in others]).reshape(-1, last.size).T
    shares = np.linalg.lstsq(gaps, whole - last, rcond=None)[0]
    misses = [np.linalg.norm(whole - last - one) for one in (gaps @ shares, sum(others))]
    weights = np.zeros(len(parts))
    weights[counted] = [*shares, 1 - shares.sum()] if misses[0] < misses[1] else 1
    return weights


def _excuse_batch_norm(model: nn.Module) -> None:
    """One that keeps no running statistics would use the batch's even in eval mode."""
    for norm in model.modules():
        if isinstance(norm, private.BatchNorm) and norm.running_mean is None:
            norm.running_mean = next(model.parameters()).new_zeros(norm.num_features)
            norm.running_var = norm.running_mean + 1
