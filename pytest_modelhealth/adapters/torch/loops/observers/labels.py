"""Compares the labels with the inputs.

The labels are read off the gradient at the model's output, which is lowest at the right class. So
it does not matter how the loss is written, nor where it slices, shifts or flattens them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_modelhealth.adapters.tensors.modes import unobserved
from pytest_modelhealth.adapters.torch.capture.recorder import ModelCall
from pytest_modelhealth.adapters.torch.inference.calling import LABELS, Forward
from pytest_modelhealth.adapters.torch.loops.fingerprints import (
    Batches,
    batches_in,
    fed_to,
    is_readable,
    line_of,
)
from pytest_modelhealth.adapters.torch.loops.hooks import probing
from pytest_modelhealth.adapters.torch.loops.observer import Loop, Observer, OuterCall
from pytest_modelhealth.adapters.torch.loops.ranks import collectives_refused
from pytest_modelhealth.adapters.torch.probes.subject import blaming
from pytest_modelhealth.adapters.torch.trees import map_tensors, tensors_in
from pytest_modelhealth.checks.kinds import data_leak, wrong_labels
from pytest_modelhealth.dump.facts import LossCall, read_facts

_FEWEST_LABELS = 16
_MOST_OUTPUTS = 64  # of one batch, beyond which it is a loop over time
_MOST_FEATURES = 4096
_MOST_SCORES = 1 << 22
_SHIFTS = range(-1, 5)  # from a position to that of its label


def _is_scored(output: Tensor) -> bool:
    return output.grad_fn is not None and is_readable(output)


class _Scores:
    """A sequence's. Only the labels are kept, as the scores may fill the device."""

    def __init__(self, call: OuterCall, slot: int, scores: Tensor) -> None:
        self.call, self.slot = call, slot
        self._lowest: dict[int, tuple[Tensor, Tensor]] = {}  # for each axis that may hold classes
        scores.register_hook(self._arrived)

    def _arrived(self, gradient: Tensor | None) -> None:
        if gradient is not None and is_readable(gradient):
            with unobserved():
                axes = range(gradient.ndim - 1, 0, -1)
                self._lowest = {axis: gradient.detach().min(axis) for axis in axes}

    def matches(self, tokens: Tensor, call: OuterCall) -> Iterator[_Match]:
        for class_axis, (values, places) in self._lowest.items():
            if places.shape in (tokens.shape, (tokens.numel(),)):
                labels = places.where(values < 0, -1).view(tokens.shape).to(tokens.device)
                shifts = [s for s in _SHIFTS if any(_agree(labels, tokens, s, t) for t in (0, 1))]
                if len(shifts) == 1:  # else the tokens are too alike to tell
                    yield _Match(self, call, tokens, labels, shifts[0], class_axis)


@dataclass
class _Match:
    """The labels are these tokens, shifted."""

    scores: _Scores
    call: OuterCall  # that took the tokens
    tokens: Tensor
    labels: Tensor  # -1 where the loss scores none
    shift: int
    class_axis: int


def _agree(labels: Tensor, tokens: Tensor, shift: int, axis: int) -> bool:
    """A few labels may differ, as where packed documents meet."""
    if (span := tokens.shape[axis] - abs(shift)) < 1:
        return False
    ours = labels.narrow(axis, max(-shift, 0), span)
    equal = (ours == tokens.narrow(axis, max(shift, 0), span))[ours >= 0]
    return len(equal) >= _FEWEST_LABELS and bool(equal.float().mean() >= 0.97)


class TokenLabels(Observer):
    """A label for each position, in the first batch."""

    kinds = (wrong_labels.KIND, data_leak.KIND)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._is_done = False
        self._inputs: list[tuple[Tensor, OuterCall]] = []  # tokens and masks
        self._outputs: list[_Scores] = []
        self._location: str | None = None
        self._match: _Match | None = None
        self._padded = 0

    def call_done(self, call: OuterCall, output: Any) -> None:
        if self._is_done or not call.has_gradients or len(self._outputs) > _MOST_OUTPUTS:
            return
        names = chain(Forward(call.layer.module).positional, repeat(""))
        named = [*zip(names, call.args, strict=False), *call.kwargs.items()]
        for one in tensors_in([value for name, value in named if not LABELS.search(name)]):
            if not one.is_floating_point() and is_readable(one) and one.ndim == 2:
                self._inputs.append((one, call))
                self._location = self._location or line_of(self.loop)
        for slot, one in enumerate(tensors_in(output) if self._inputs else ()):
            if _is_scored(one) and one.ndim in (2, 3):
                self._outputs.append(_Scores(call, slot, one))

    def backward_done(self, roots: list[Tensor]) -> None:
        found = [m for one in self._outputs for given in self._inputs for m in one.matches(*given)]
        # A model may predict further tokens beside the next one, so all outputs count together.
        shifts = {one.shift for one in found}
        if shifts in ({1}, {2}, {0}, {-1}):
            self._padded = self._padding_scored(found[0]) if shifts == {1} else 0
            self._match = found[0] if shifts != {1} or self._padded >= 4 else None
        self._is_done, self._inputs, self._outputs = True, [], []

    def _padding_scored(self, match: _Match) -> int:
        """A mask marks padding with either value. The first padded token may be the text's end."""
        for mask, _ in self._inputs:
            if mask is not match.tokens and mask.shape == match.tokens.shape:
                for marked in (mask == 0, mask == 1) if mask.max() == 1 else ():
                    if len(pad := match.tokens[marked].unique()) == 1:
                        return int((match.labels[marked] == pad).sum())
        return 0

    def finish(self) -> None:
        if (match := self._match) is None:
            return
        # Labels meet scores at the call of the loss, so its line serves, if it is the user's own.
        lines = (call.location or "" for call in read_facts(self.loop.log.header, LossCall))
        own = (line for line in lines if line and not line.startswith("site-packages"))
        location, labels = next(own, self._location), int((match.labels >= 0).sum())
        if match.shift == 1:
            self.report("padding scored", location, "data", wrong=self._padded, labels=labels)
        elif what := "shifted twice" if match.shift == 2 else _leak(match):
            self.report(what, location, "data", labels=labels)


def _leak(match: _Match) -> str | None:
    """A model that sees the whole sequence and must give it back may have a bottleneck."""
    reads_own, reads_later = _reads(match) if match.call is match.scores.call else (True, True)
    if not reads_own or (match.shift and reads_later):
        return None
    if not reads_later:
        return "shifted back" if match.shift else "not shifted"
    scored = (match.labels >= 0).int()
    is_scattered = all(scored.diff(dim=axis).abs().sum(axis).max() > 2 for axis in (0, 1))
    return "not masked" if is_scattered else "may be an autoencoder"


def _reads(match: _Match) -> tuple[bool, bool]:
    """Whether a position's scores depend on its own token, and on later ones."""
    call, tokens, changed = match.call, match.tokens, match.tokens.clone()
    places = (match.labels >= 0).nonzero().tolist()
    row, column = next((one for one in places if min(one) > 0), places[1])
    changed[row, column] = tokens.min() if tokens[row, column] == tokens.max() else tokens.max()
    before = call.args, call.kwargs
    after = map_tensors(lambda one: changed if one is tokens else one, before)
    subject = call.model.subject
    with probing(subject.layout), collectives_refused(), subject.trial("eval") as trial:
        with blaming(subject.layout):
            outputs = [trial.forward(ModelCall(call.layer, *one)) for one in (before, after)]
        first, second = (tensors_in(one)[match.scores.slot].detach() for one in outputs)
    moves = (first - second).abs().amax(match.class_axis).view(tokens.shape)
    own = float(moves[row, column])
    moves[row, column] = 0
    return own > 0, bool(moves[: row + 1, : column + 1].max() > 1e-5 * own)


class _Batch:
    """One call, with a row of scores for each sample."""

    def __init__(self, call: OuterCall, scores: Tensor, *, keeps_scores: bool) -> None:
        self.call = call
        self.scores = scores.detach().clone() if keeps_scores else None
        self.gradient: Tensor | None = None
        scores.register_hook(self._arrived)

    def _arrived(self, gradient: Tensor | None) -> None:
        if gradient is not None and is_readable(gradient):
            with unobserved():
                self.gradient = gradient.detach().reshape(len(gradient), -1).clone()


class SampleLabels(Observer):
    """A class or a number for each sample, where a batch is one call of the model."""

    kinds = (wrong_labels.KIND, data_leak.KIND)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._is_done = False
        self._calls = 0
        self._batch: _Batch | None = None
        self._location: str | None = None
        self._columns: list[tuple[int, bool] | None] = []  # of the first two batches
        self._samples, self._labels = Batches(), Batches()

    def call_done(self, call: OuterCall, output: Any) -> None:
        if self._is_done or not call.has_gradients:
            return
        self._calls += 1
        scores = next((one for one in tensors_in(output) if one.ndim), None)
        if scores is None or not _is_scored(scores) or scores.ndim > 2 or self._calls > 1:
            return
        fed = fed_to(call)
        if fed and len(fed[0]) == len(scores) and scores.numel() <= _MOST_SCORES:
            self._location = self._location or line_of(self.loop)
            self._batch = _Batch(call, scores, keeps_scores=len(self._columns) < 2)

    def backward_done(self, roots: list[Tensor]) -> None:
        batch, calls, self._batch, self._calls = self._batch, self._calls, None, 0
        if batch is None or batch.gradient is None or calls > 1:
            self._is_done = True
            return
        has_classes = True
        if batch.scores is not None:
            features = batches_in(batch.call)[0]
            if not features.is_floating_point():  # equal tokens may well have different labels
                self._is_done = True
                return
            gradient = batch.gradient.cpu().double()
            scores = batch.scores.cpu().double().reshape(gradient.shape)
            labels = _classes(scores, gradient)
            self._columns.append(_column(features, scores, gradient, labels))
            has_classes = labels is not None
        if has_classes:
            first, *others = fed_to(batch.call)
            self._samples.append(sum((one for one in others if len(one) == len(first)), first))
            self._labels.append(batch.gradient.argmin(1))
        self._is_done = self._samples.is_full or len(self._columns) == 2 > len(self._samples.sizes)

    def finish(self) -> None:
        if len(self._columns) == 2 and (found := self._columns[0]) and found == self._columns[1]:
            what = "label is a feature" if found[1] else "may be a toy task"
            self.report(what, self._location, "data", column=found[0])
        if counts := _relabelled(self._samples.read(), self._labels.read()):
            self.report("shuffled apart", self._location, "data", wrong=counts[0], labels=counts[1])


def _classes(scores: Tensor, gradient: Tensor) -> Tensor | None:
    """The labels, if this is the gradient of a cross-entropy on logits or log-probabilities."""
    labels = gradient.argmin(1)
    if scores.shape[1] < 2 or labels.equal(torch.arange(len(labels))):  # a contrastive loss's
        return None
    hot = F.one_hot(labels, scores.shape[1])
    for wanted in (scores.softmax(1) - hot, -hot.double()):
        fitted = wanted * (wanted * gradient).sum() / wanted.square().sum()
        if (gradient - fitted).norm() < 0.25 * gradient.norm():
            return labels
    return None


def _column(
    inputs: Tensor, scores: Tensor, gradient: Tensor, labels: Tensor | None
) -> tuple[int, bool] | None:
    """The one feature that is the label on some scale, and whether no toy task would be so."""
    features = inputs[0].numel()
    if len(inputs) < _FEWEST_LABELS or not 3 <= features <= _MOST_FEATURES:
        return None
    if labels is not None:
        parts = [labels[:, None].double()]
    elif scores.shape[1] == 1:  # the gradient is the prediction less the label
        parts = [scores, scores.sigmoid(), gradient / gradient.norm()]
    else:
        return None
    basis, values = torch.cat(parts, 1), inputs.flatten(1).cpu().double()
    basis, values = basis - basis.mean(0), values - values.mean(0)
    if not (basis.isfinite().all() and values.isfinite().all()):
        return None

    def is_explained(by: Tensor) -> Tensor:
        rest = values - by @ (by.pinverse() @ values)
        return torch.lt(rest.norm(dim=0), 1e-4 * values.norm(dim=0))

    found = (is_explained(basis) & ~is_explained(basis[:, :-1])).nonzero().flatten().tolist()
    if len(found) != 1:
        return None
    counts = values[:, found[0]].unique(return_counts=True)[1]
    is_class = labels is not None or len(counts) == 2
    if counts.max() > 0.75 * len(values):  # a rare feature meets a rare label by chance
        return None
    return found[0], is_class or found[0] == features - 1


def _relabelled(batches: list[list[int]], classes: list[list[int]]) -> tuple[int, int] | None:
    """How many samples came round in a shuffled epoch with another label, and of how many."""
    known: dict[int, int] = {}
    pairs: list[tuple[int | None, int]] = []
    for samples, labels in zip(batches, classes, strict=True):
        if pairs or not known.keys().isdisjoint(samples):
            pairs += zip(map(known.get, samples), labels, strict=True)
        if len(set(samples)) < len(samples):
            return None  # the same values may well be different samples
        known.update(zip(samples, labels, strict=True))
    again = [(old, new) for old, new in pairs if old is not None]
    is_shuffled = len(set(map(tuple, batches))) == len(batches)
    if not is_shuffled or len(again) < max(2 * _FEWEST_LABELS, 0.9 * len(pairs)):
        return None
    chance = sum((count / len(known)) ** 2 for count in Counter(known.values()).values())
    wrong = sum(old != new for old, new in again)
    return (wrong, len(again)) if chance < 0.8 and wrong > 0.6 * (1 - chance) * len(again) else None
