"""Other routes to the prediction that every model owes: reloaded, unpadded and out of place."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.devices import reseed
from pytest_modelhealth.adapters.tensors.modes import unobserved
from pytest_modelhealth.adapters.tensors.state import tensors_of
from pytest_modelhealth.adapters.tensors.unpacking import is_strided
from pytest_modelhealth.adapters.torch.capture.recorder import ModelCall
from pytest_modelhealth.adapters.torch.layout import Layer, Layout
from pytest_modelhealth.adapters.torch.probes import sequences, variants
from pytest_modelhealth.adapters.torch.probes.adapter import TorchAdapter
from pytest_modelhealth.adapters.torch.probes.calls import Op, seeing_calls
from pytest_modelhealth.adapters.torch.probes.subject import Subject, blaming
from pytest_modelhealth.checks.check import Evaluation
from pytest_modelhealth.checks.kinds.batch_mixing import SampleLeak
from pytest_modelhealth.checks.kinds.mismatch.prediction import OtherPrediction
from pytest_modelhealth.checks.kinds.mismatch.unscaled_drop import UnscaledDrop
from pytest_modelhealth.checks.kinds.padding_leak import PaddingLeak
from pytest_modelhealth.compare.adapter import CannotProbe, ModelRaised
from pytest_modelhealth.compare.culprits import CHANGED, UNCHANGED, Pairing, limit, rounding
from pytest_modelhealth.compare.distances import Distance, Region, change
from pytest_modelhealth.compare.traces import Array, Chance, Event, Trace, ancestry
from pytest_modelhealth.dump.facts import read_facts
from pytest_modelhealth.dump.records import Header
from pytest_modelhealth.redaction import redact

LARGEST_REBUILT = 512 << 20  # bytes
DRAWS = frozenset("rand rand_like uniform bernoulli".split())
_INITIALISERS = ("normal", "uniform", "kaiming_uniform")
_LEAST_LEFT_UNDRAWN = 1 << 18  # values of a weight
_WEIGHING = ("linear", "conv", "addmm", "matmul")


def _doubt(trained: Evaluation, other: Trace, measure: Distance = change) -> bool:
    size = measure(trained.prediction, other.prediction) or 0.0
    return size > UNCHANGED and not trained.repeat_change


def _located(
    route: str, trained: Evaluation, first: Trace, second: Trace, measure: Distance = change
) -> Iterator[OtherPrediction]:
    if size := measure(first.prediction, second.prediction):
        noise = rounding(first, trained.model.forward(weights="nudged"))
        least = min(max(UNCHANGED, noise), size / 2)
        source = Pairing(first, second).culprit(first.results[0], measure, least)
        yield OtherPrediction(**source.site(), route=route, change=size, rounding=noise)


class Reloading:
    """Make it before training."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._fresh: nn.Module | None = None
        self._skipped_draws = False
        with unobserved():
            tensors = () if subject.build else _unsaved(subject.layout)
            self._first = {place: tensor.clone() for place, tensor in dict(tensors).items()}

    def load(self) -> Iterator[OtherPrediction]:
        """Call while the model is as training left it."""
        subject, layout = self._subject, self._subject.layout
        if all(layer.node.definition is None for layer in layout.layers.values()):
            return  # torch's own layers save all that they need
        try:
            with blaming(layout):
                fresh = self._built(subject.build) if subject.build else self._untrained_copy()
        except ModelRaised:
            if not (self._skipped_draws and subject.build):
                raise
            with blaming(layout):
                fresh = self._built(subject.build)
        if fresh is None:
            return
        try:
            with blaming(layout):
                saved = layout.model.state_dict()
                missing, unexpected = fresh.load_state_dict(saved, strict=False)
        except ModelRaised as raised:
            error = redact(" ".join(str(raised.__cause__).split()))
        else:
            trainable = {weight.name for weight in layout.trainable()}
            if missing and not unexpected and trainable.isdisjoint(missing):
                raise CannotProbe("the state_dict leaves frozen weights out")
            keys = [f"{key} has no place" for key in unexpected]
            keys += [f"{key} is missing" for key in missing]
            error = ", ".join(keys[:3])
        if error:
            names = (name for name in layout.header.nodes if name and f"{name}." in error)
            layer = max(names, key=len, default=layout.root)
            yield OtherPrediction(layer=layer, route="reloaded", error=error[:240])
        else:
            self._fresh = fresh

    def compare(self, trained: Evaluation, call: ModelCall) -> Iterator[OtherPrediction]:
        ours, model, self._fresh = self._subject, self._fresh, None
        if model is None:
            return
        layout = Layout(model, Header(copy.deepcopy(ours.header.run)), ours.layout.locator)
        layer = next(one for one in layout.layers.values() if one.name == call.layer.name)
        subject, _ = Subject(layout, ours.input_spec, ours.autocast), trained.prediction
        call = replace(call, layer=layer)

        def forward(*, trace: bool = False) -> Trace:
            with TorchAdapter(subject, call, ours.input_spec, dormant=[], targets=()) as fresh:
                return fresh.forward(trace=trace)

        if not _doubt(trained, forward()):
            return
        if self._skipped_draws and ours.build:  # unsaved state may depend on those draws
            with blaming(layout):
                self._fresh = self._built(ours.build)
                if self._fresh is not None:
                    self._fresh.load_state_dict(model.state_dict())
            yield from self.compare(trained, call)
        else:
            first = trained.model.forward(trace=True)
            yield from _located("reloaded", trained, first, forward(trace=True))

    def _built(self, build: Callable[[], nn.Module]) -> nn.Module | None:
        """A first build leaves large weights undrawn. One that follows it draws them all."""
        subject, model = self._subject, self._subject.layout.model
        tensors = tensors_of(model)
        if sum(tensor.nbytes for tensor in tensors if is_strided(tensor)) > LARGEST_REBUILT:
            raise CannotProbe("the model is too large to build twice and reload")
        drawing = nullcontext() if self._skipped_draws else seeing_calls(self._without_large_draws)
        self._skipped_draws = False
        with subject.trial("train"), drawing:  # they may share parts
            reseed(subject.seed + 1)
            fresh = build()
        if fresh is model:
            return None
        if _parts(fresh) != _parts(model):
            raise CannotProbe("a fresh model has other layers, so it cannot be reloaded")
        return fresh.to(subject.header.run.device)

    def _without_large_draws(self, op: Op, func: Callable[..., Any]) -> Any:
        """Drawing weights is most of a build's cost, and loading overwrites them."""
        target = op.arg(0, "tensor")
        if (
            op.name in _INITIALISERS
            and func.__name__.endswith("_")  # in place
            and type(target) is nn.Parameter
            and target.numel() >= _LEAST_LEFT_UNDRAWN
        ):
            self._skipped_draws = True
            target.data.zero_()
            return target
        return func(*op.args, **op.kwargs)

    def _untrained_copy(self) -> nn.Module | None:
        """With no factory: a copy in which all that is not saved is as it was at the start."""
        first = {
            id(now): before
            for place, now in _unsaved(self._subject.layout)
            if (before := self._first.get(place)) is not None
            and (now.shape, now.dtype, now.device) == (before.shape, before.dtype, before.device)
            and not torch.equal(now, before)
        }
        return copy.deepcopy(self._subject.layout.model, first) if first else None


def _parts(model: nn.Module) -> dict[str, Any]:
    return {
        name: (
            (vars(type(one)).get("cls_to_become") or type(one)).__name__,
            *private.parameters(one),
        )
        for name, one in model.named_modules()
    }


def _unsaved(layout: Layout) -> Iterator[tuple[tuple[str, str], Tensor]]:
    for layer in layout.layers.values():
        module = layer.module
        buffers = {
            name: private.buffers(module).get(name) for name in private.unsaved_buffers(module)
        }
        for name, value in (*vars(module).items(), *buffers.items()):
            if type(value) is Tensor and is_strided(value) and not value.requires_grad:
                yield (layer.name, name), value


def unpadded(subject: Subject, trained: Evaluation, call: ModelCall) -> Iterator[OtherPrediction]:
    """The shortest sample, with the batch cut to its length."""
    spec, model, prediction = subject.input_spec, trained.model, trained.prediction
    padded = sequences.padding(call, spec.batch_dim or 0, spec.padding_mask)
    if padded is None or spec.batch_dim is None or trained.reference.draws:
        return
    # Left padding rightly shifts absolute positions.
    if padded.real.all() or not padded.real[:, 0].all() or len(padded.real) not in prediction.shape:
        return
    leaks = [
        leak
        for cls in (SampleLeak, PaddingLeak)
        for leak in read_facts(subject.header, cls)
        if leak.change > limit(leak.rounding)
    ]
    if not all(leak.is_usual for leak in leaks):
        return
    doubts = []
    for everywhere in (True, False):  # a second sequence may be just as long
        variant = variants.without_padding(call, padded, everywhere=everywhere)
        assert variant.region is not None
        with suppress(ModelRaised):  # the model takes one length only
            if not _doubt(trained, model.forward(variant.batch), variant.region.change):
                return
            doubts.append((variant.batch, variant.region))
    for batch, region in doubts[-1:]:
        first, second = model.forward(trace=True), model.forward(batch, trace=True)
        pairing, used = Pairing(first, second), ancestry(first.results)
        masks = (
            e for e in first.events if e in used and pairing.distance(e, partial(_gain, region))
        )
        for fact in _located("unpadded", trained, first, second, region.change):
            if mask := next(masks, None):
                yield replace(fact, **mask.site())
            elif not leaks:  # else the window over the edge is noted already
                yield fact


def _gain(region: Region, padded: Array, alone: Array) -> float | None:
    """How many more positions a mask calls real than the sample has by itself."""
    if padded.dtype.kind not in "biu" or padded.squeeze().ndim != 2 or np.unique(padded).size != 2:
        return None
    rows, own = dict(region.readings(padded)), dict(region.readings(alone))
    keys = (key for key in rows if key in own and np.unique(own[key]).size == 1)
    gains = (np.sum(rows[key] == own[key].flat[0]) - own[key].size for key in keys)
    return max(0, min(gains, default=0)) if np.unique(alone).size == 1 else None


def out_of_place(trained: Evaluation) -> Iterator[OtherPrediction]:
    """`inplace=True` saves memory, and must change nothing else."""
    model, changed = trained.model, set[str]()

    def forward(*, trace: bool = False) -> Trace:
        with seeing_calls(handle):
            return model.forward(trace=trace)

    def handle(op: Op, func: Callable[..., Any]) -> Any:
        if not op.kwargs.get("inplace"):
            return func(*op.args, **op.kwargs)
        changed.add(op.name)
        return func(*op.args, **op.kwargs | {"inplace": False})

    _ = trained.prediction
    if _doubt(trained, forward()):
        first, second = model.forward(trace=True), forward(trace=True)
        # A call whose result is dropped is made for the sake of its overwriting.
        dropped = {one.key for one in second.events} - {one.key for one in ancestry(second.results)}
        if not any(e.key in dropped and e.operation in changed for e in ancestry(first.results)):
            yield from _located("out of place", trained, first, second)


def unscaled_drops(trained: Evaluation, drawing: Iterable[Layer]) -> Iterator[UnscaledDrop]:
    """Layers that compute just what eval mode does whenever their draws keep everything."""
    forward, _ = partial(trained.model.forward, mode="no_dropout"), trained.prediction
    plain, by_class = forward(), defaultdict(list)
    for layer in drawing:
        by_class[type(layer.module)].append(layer.module)
    for modules in by_class.values():
        for module in modules:
            module.training = True  # and not its parts, which may be dropout of their own
        high = forward(trace=True, patch=partial(_drawn_at, 1))
        if drop := _plain_drop(high):
            ends = high, forward(trace=True, patch=partial(_drawn_at, 0))
            sizes = sorted(change(plain.prediction, end.prediction) or 0.0 for end in ends)
            if sizes[0] <= UNCHANGED and sizes[1] > CHANGED:
                yield UnscaledDrop(**drop.site())
        for module in modules:
            module.training = False


def _is_draw(event: Event) -> bool:
    is_coin = event.chance is Chance.MASK and event.operation == "bernoulli"
    return is_coin or event.chance is Chance.UNIFORM


def _drawn_at(end: int, event: Event) -> Array | None:
    if event.value is None or not _is_draw(event):
        return None
    return np.full_like(event.value, abs(end - event.epsilon * (event.chance is Chance.UNIFORM)))


def _plain_drop(trace: Trace) -> Event | None:
    """A product with drawn zeros and ones, unit by unit or of a branch beside a shortcut.

    Whole tokens, conditions and raw inputs are dropped unscaled on purpose.
    """
    for event in (one for one in trace.events if one.operation == "mul" and len(one.parents) == 2):
        for mask, values in permutations(event.parents):
            if mask.value is None or not np.isin(mask.value, (0, 1)).all():
                continue
            if not any(map(_is_draw, ancestry([mask]))):
                continue
            before = ancestry([values])
            sums = (one for one in trace.events if one.operation == "add" and event in one.parents)
            is_branch = any(not before.isdisjoint(one.parents) for one in sums)
            is_learned = any(one.operation.startswith(_WEIGHING) for one in before)
            if is_learned and (is_branch or mask.shape == values.shape):
                return event
    return None
