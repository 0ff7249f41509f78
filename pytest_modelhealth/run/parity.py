"""`parity.training`: two trainings, run with all values kept and compared step by step."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pytest_modelhealth.adapters.torch.parity.copies import COARSE, Rerun
from pytest_modelhealth.checks.kinds.mismatch.declared import Compared, described
from pytest_modelhealth.compare.adapter import CannotProbe
from pytest_modelhealth.compare.difference import Difference, compare, measure_rounding
from pytest_modelhealth.compare.distances import apart
from pytest_modelhealth.compare.traces import Array, Event, Trace
from pytest_modelhealth.dump.names import join, lineage
from pytest_modelhealth.dump.records import Node, Record
from pytest_modelhealth.dump.statistics import ABS_SUM
from pytest_modelhealth.errors import add_note
from pytest_modelhealth.run.context import RunContext
from pytest_modelhealth.spec.options import Options

Train = Callable[[Options, RunContext], Record]
_MOST_INPUTS = 8
_HALF_ROUNDING = {"bf16": 2.0**-7, "fp16": 2.0**-10}


def compare_trainings(options: Options, context: RunContext, train: Train) -> Iterator[Compared]:
    """These runs come before the judged one, and leave no file that it could resume from."""
    __tracebackhide__ = True
    kept = replace(options, checks=(), watch=(), compare=(), keep="**")
    runs: dict[int, Record] = {}

    def again(changed: Options, rerun: Rerun) -> Record:
        __tracebackhide__ = True
        return train(changed, replace(context.repeated().followed_by(rerun), rerun=rerun))

    def own(nudge: int) -> Record:
        __tracebackhide__ = True
        if nudge not in runs:
            runs[nudge] = again(kept, Rerun(nudge))
        return runs[nudge]

    for comparison in options.comparisons(of_training=True):
        own(0)
        try:
            other = again(replace(kept, train=comparison.arguments["other"], model=None), Rerun())
        except Exception as error:
            add_note(error, f"Raised in {comparison}.")
            raise
        try:
            fields = _first_difference(own, other, options.steps)
        except CannotProbe as reason:
            fields = {"obstacle": str(reason)}
        yield Compared(kind=comparison.kind, comparison=str(comparison), **fields)


@dataclass(frozen=True)
class _Step:
    """One step of one model. Its traces leave out the model's name, which is a variable's."""

    record: Record
    root: str
    index: int

    @property
    def layers(self) -> list[Node]:
        nodes = self.record.header.nodes.values()
        return [one for one in nodes if one.model == self.root and one.left is not None]

    @property
    def outermost(self) -> list[Node]:
        """In running order."""
        names = {one.name for one in self.layers}
        found = (one for one in self.layers if len(names.intersection(lineage(one.name))) == 1)
        return sorted(found, key=lambda one: one.left or 0)

    @property
    def calls(self) -> int:
        return sum(one.calls for one in self.outermost)

    @property
    def rates(self) -> list[float]:
        return sorted({r for rates in self.record.step(self.index).rates.values() for r in rates})

    def trace(self, stage: str) -> Trace:
        first, last = self.outermost[:1], self.outermost[-1:]
        names = [
            name for name in self.record.header.parameters if _owns(self.record, self.root, name)
        ]
        if stage == "batch":
            wanted = [(stage, n.name, "input", slot) for n in first for slot in range(_MOST_INPUTS)]
        elif stage == "prediction":
            times = [(one.entered, "input", one.name) for one in self.layers]
            times += [(one.left, "output", one.name) for one in self.layers]
            wanted = [(role, name, role, 0) for _, role, name in sorted(times)]
            wanted += [(stage, one.name, "output", 0) for one in last]
        elif stage == "loss":
            wanted = [(stage, one.name, "output_grad", 0) for one in last]
        elif stage == "gradient":
            wanted = [(stage, name, "grad", 0) for name in reversed(names)]
        else:
            wanted = [(stage, name, stage, 0) for name in names]
        events = [
            Event.of(role, name[len(self.root) :].lstrip("."), self._value(name, kept, slot), slot)
            for role, name, kept, slot in wanted
        ]
        return Trace([], events)

    def _value(self, name: str, role: str, slot: int) -> Array | None:
        tensor = self.record.tensor_id(name, role, slot)
        value = None if tensor is None else self.record.store.value(tensor, self.index)
        if value is None and role == "update":  # it is frozen, and perhaps only in this run
            weight = self._value(name, "weight", 0)
            return None if weight is None else np.zeros_like(weight)
        return value


def _histories(record: Record, steps: int) -> list[list[_Step]]:
    """Each model's steps. One of the class of a model that stopped early has resumed it."""
    found: list[list[_Step]] = []
    classes, tensors = record.header.run.models, list(enumerate(record.header.tensors))
    for root, name in classes.items():
        ids = [
            at
            for at, t in tensors
            if t.role in ("output", "update") and _owns(record, root, t.owner)
        ]
        active = (
            index for index in record.store.steps() if record.step(index).rows[ids, ABS_SUM].any()
        )
        own = [_Step(record, root, index) for index in active]
        stopped = [one for one in found if len(one) < steps and classes[one[0].root] == name]
        if stopped:
            stopped[0] += own
        elif own:
            found.append(own)
    return [history[:steps] for history in found]


def _first_difference(own: Callable[[int], Record], other: Record, steps: int) -> dict[str, Any]:
    __tracebackhide__ = True
    ours, theirs = _histories(own(0), steps), _histories(other, steps)
    counts, other_counts = list(map(len, ours)), list(map(len, theirs))
    shared = map(min, counts, other_counts) if len(ours) == len(theirs) else ()
    for step, model in sorted((s, m) for m, count in enumerate(shared) for s in range(count)):
        pair = _Pair(ours[model][step], theirs[model][step], [])
        if pair.agrees_in("weight", "update"):
            continue
        precisions = [record.header.run.precision for record in (own(0), other)]
        half = max(_HALF_ROUNDING.get(name, 0.0) for name in precisions)
        # Adam makes much of half precision's rounding, so there the gradients have to decide.
        last = "gradient" if half and not pair.agrees_in("gradient") else "update"
        if not half or last == "gradient":
            pair = replace(pair, nudged=[_histories(own(s), steps)[model][step] for s in (1, -1)])
        pair = replace(pair, least=half)
        if not pair.agrees_in("weight", last):
            return pair.cause() | {"step": step}
        if half:
            return {"remark": f"half precision parts the runs in step {step}, the last compared"}
    if counts != other_counts or not counts:
        raise CannotProbe(
            f"the models of train= make {counts} steps, and those of the other {other_counts}. "
            f"Let both train the same models for steps={steps}"
        )
    return {}


@dataclass(frozen=True)
class _Pair:
    """One step of both trainings, and the same of `train=` with its first weights nudged."""

    own: _Step
    other: _Step
    nudged: list[_Step]
    least: float = 0.0  # rounding

    def agrees_in(self, *stages: str) -> bool:
        names = [{e.layer for e in one.trace("weight").events} for one in (self.own, self.other)]
        if names[0].isdisjoint(names[1]):
            raise CannotProbe("no weight has one name in both. Let both train the same model")
        for stage in stages if self.nudged else ():
            noise = apart(_flat(self.own.trace(stage)), _flat(self.nudged[0].trace(stage)))
            if noise is None or noise > COARSE:
                raise CannotProbe(
                    f"train= does not repeat itself, as a second run has other {stage}s. Let it "
                    "build its model, seed its own generators, and train in float32"
                )
        return not any(self._difference(stage).first for stage in stages)

    def cause(self) -> dict[str, Any]:
        """The first stage of the step that differs."""
        is_cut_alike = self.own.calls == self.other.calls
        if (found := self._difference("weight")).first:
            return self._fields(found, cause="weight")
        if (found := self._difference("batch")).first:
            if is_cut_alike or not _may_be_reordered(found):
                return self._fields(found, layer="data", what="the batch", cause="batch")
        elif (found := self._difference("prediction")).first:
            return self._fields(found)
        elif (found := self._difference("loss")).first:
            return self._fields(found, layer="loss", what="its gradient", cause="loss")
        if (found := self._difference("gradient")).first is None:
            rates = self.own.rates, self.other.rates
            case = (
                ""
                if math.isclose(sum(rates[0]), sum(rates[1]), rel_tol=1e-5)
                else "at the rates {} and {}"
            )
            case = case.format(*(", ".join(f"{rate:.3g}" for rate in one) for one in rates))
            found = self._difference("update")
            return self._fields(found, layer="optimizer", cause="update", case=case)
        latest = next(e for e in self.own.trace("gradient").events if e.value is not None)
        if found.first.key != latest.key:
            return self._fields(found)
        if is_cut_alike:
            return self._fields(found, layer="optimizer", cause="stale")
        return self._fields(found, layer="loss", cause="loss")

    def _difference(self, stage: str) -> Difference:
        own, other = self.own.trace(stage), self.other.trace(stage)
        twins = {event.key: event for event in other.events}
        for event in (one for one in own.events if one.key in twins):
            twin = twins[event.key]
            # A loss for each part of a batch is no counterpart of one for all of it.
            is_unlike = stage in ("prediction", "loss") and event.shape != twin.shape
            if is_unlike or event.value is None or twin.value is None:
                event.value = twin.value = None
        rounding = measure_rounding(
            self.own.trace(stage), *(one.trace(stage) for one in self.nudged)
        )
        return compare(other, own, {key: max(one, self.least) for key, one in rounding.items()})

    def _fields(self, difference: Difference, **further: str) -> dict[str, Any]:
        return described(difference) | {"layer": join(self.own.root, difference.layer)} | further


def _owns(record: Record, root: str, path: str) -> bool:
    """The first model has no name, so all paths lie under its root."""
    return root == next(one for one in lineage(path) if one in record.header.run.models or not one)


def _flat(trace: Trace) -> Array:
    return np.concatenate([e.value.ravel() for e in trace.events if e.value is not None])


def _may_be_reordered(batch: Difference) -> bool:
    """Parts of a batch may come in another order, or be padded to other lengths."""
    first, second = (np.sort(_flat(Trace([], [e])), None) for e in (batch.first, batch.twin) if e)
    return first.size != second.size or np.allclose(first, second)
