"""`parity.training`: two trainings, run with all values kept and compared step by step."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np

from pytest_modelhealth.adapters.torch.parity.copies import COARSE
from pytest_modelhealth.checks.kinds.mismatch.declared import Compared, described
from pytest_modelhealth.compare.adapter import CannotProbe
from pytest_modelhealth.compare.difference import Difference, compare, measure_rounding
from pytest_modelhealth.compare.traces import Array, Event, Trace
from pytest_modelhealth.dump.names import is_under, join
from pytest_modelhealth.dump.records import Record
from pytest_modelhealth.errors import add_note
from pytest_modelhealth.run.context import Rerun, RunContext
from pytest_modelhealth.spec.comparisons import Comparison
from pytest_modelhealth.spec.options import Options

Train = Callable[[Options, RunContext], Record]


def compare_trainings(options: Options, context: RunContext, train: Train) -> Iterator[Compared]:
    """These runs come before the judged one, and leave no file that it could resume from."""
    __tracebackhide__ = True
    kept = replace(options, checks=(), watch=(), compare=(), keep="**")
    runs: dict[int, Record] = {}

    def own(nudge: int = 0) -> Record:
        __tracebackhide__ = True
        if nudge not in runs:
            rerun = Rerun(nudge, runs[0].header.run.precision if nudge else "fp32")
            runs[nudge] = train(kept, replace(context.repeated().followed_by(rerun), rerun=rerun))
        return runs[nudge]

    def other(comparison: Comparison) -> Record:
        __tracebackhide__ = True
        changed = replace(kept, train=comparison.arguments["other"], model=None)
        try:
            return train(changed, replace(context.repeated(), rerun=Rerun()))
        except Exception as error:
            add_note(error, f"Raised in {comparison}.")
            raise

    for comparison in options.comparisons(of_training=True):
        own()
        try:
            fields = _first_difference(own, other(comparison), options.steps)
        except CannotProbe as reason:
            fields = {"obstacle": str(reason)}
        yield Compared(kind=comparison.kind, comparison=str(comparison), **fields)


@dataclass(frozen=True)
class _Step:
    """One step of one model. Names leave out the model's, which is that of a variable."""

    record: Record
    root: str
    index: int

    def trace(self, stage: str) -> Trace:
        header = self.record.header
        nodes = [n for n in header.nodes.values() if n.model == self.root and n.left is not None]
        nodes.sort(key=lambda node: node.left or 0)
        outermost = [
            n for n in nodes if not any(o is not n and is_under(n.name, o.name) for o in nodes)
        ]
        if stage == "batch":
            values = [("batch", n.name, "input", slot) for n in outermost[:1] for slot in range(4)]
        elif stage == "loss":
            values = [("loss", n.name, "output_grad", 0) for n in outermost[-1:]]
        elif stage == "layers":
            times = [(n.entered or 0, "input", n.name) for n in nodes]
            times += [(n.left or 0, "output", n.name) for n in nodes]
            values = [(role, name, role, 0) for _, role, name in sorted(times)]
            values += [("prediction", n.name, "output", 0) for n in outermost[-1:]]
        else:
            names = [name for name in header.parameters if is_under(name, self.root)]
            is_backward = stage == "gradient"
            role = "grad" if is_backward else stage
            values = [(stage, name, role, 0) for name in (names[::-1] if is_backward else names)]
        events = []
        for role, name, stored, slot in values:
            inside = name.removeprefix(self.root).lstrip(".")
            events.append(Event.of(role, inside, self._value(name, stored, slot), slot))
        return Trace([], events)

    def _value(self, name: str, role: str, slot: int) -> Array | None:
        tensor = self.record.tensor_id(name, role, slot)
        value = None if tensor is None else self.record.store.value(tensor, self.index)
        if value is None and role == "update":  # one that only the other run trains
            weight = self._value(name, "weight", 0)
            return None if weight is None else np.zeros_like(weight)
        return value

    @property
    def calls(self) -> int:
        nodes = self.record.header.nodes.values()
        return min((n.calls for n in nodes if n.model == self.root and n.calls), default=0)


def _histories(record: Record, steps: int) -> list[list[_Step]]:
    """Each model's steps. A namesake that begins where a model stopped early has resumed it."""
    found: list[list[_Step]] = []
    header = record.header
    for root, name in header.run.models.items():
        ids = [
            at
            for at, t in enumerate(header.tensors)
            if t.role == "weight" and is_under(t.owner, root)
        ]
        own = [
            _Step(record, root, index)
            for index in record.store.steps()
            if any(np.isin(ids, chunk.ids).any() for chunk in record.store.chunks(index))
        ]
        stopped = (h for h in found if len(h) < steps and header.run.models[h[0].root] == name)
        if (history := next(stopped, None)) is not None:
            history += own
        elif own:
            found.append(own)
    return [history[:steps] for history in found]


def _first_difference(own: Callable[[int], Record], other: Record, steps: int) -> dict[str, Any]:
    __tracebackhide__ = True
    ours, theirs = _histories(own(0), steps), _histories(other, steps)
    if (counts := list(map(len, ours))) != (other_counts := list(map(len, theirs))):
        raise CannotProbe(
            f"the models of train= make {counts} steps, and those of the other {other_counts}. "
            f"Let both train the same models for steps={steps}"
        )
    for step, model in sorted((s, m) for m, count in enumerate(counts) for s in range(count)):
        mine, its = ours[model][step], theirs[model][step]
        if not {e.key for e in mine.trace("weight").events} & {
            e.key for e in its.trace("weight").events
        }:
            raise CannotProbe("no weight has one name in both. Let both train the same model")
        if _Pair(mine, its, []).agree():
            continue
        nudged = [_histories(own(sign), steps)[model][step] for sign in (1, -1)]
        if not (pair := _Pair(mine, its, nudged)).agree():
            return pair.cause() | {"step": step}
    return {}


@dataclass(frozen=True)
class _Pair:
    """One step of both trainings, and the same of `train=` with its first weights nudged."""

    own: _Step
    other: _Step
    nudged: list[_Step]

    def agree(self) -> bool:
        """Only the weights decide. Adam, for one, gives the same for gradients of any scale."""
        return not (self._difference("weight").first or self._difference("update").first)

    def cause(self) -> dict[str, Any]:
        """The first stage of the step that differs."""
        if (weights := self._difference("weight")).first:
            return self._fields(weights, cause="weight")
        batch = self._difference("batch")
        if batch.first and (self.own.calls == self.other.calls or not _is_reordered(batch)):
            return self._fields(batch, layer="data", what="the batch", cause="batch")
        for stage in () if batch.first else ("layers", "loss"):
            if (found := self._difference(stage)).first:
                loss = {"layer": "loss", "what": "the gradient that it sends back", "cause": "loss"}
                return self._fields(found, **loss if stage == "loss" else {})
        gradients = self._difference("gradient")
        if gradients.first is None:
            return self._fields(self._difference("update"), layer="optimizer", cause="update")
        present = [e.key for e in self.own.trace("gradient").events if e.value is not None]
        if gradients.first.key != present[0]:
            return self._fields(gradients)
        if self.own.calls != self.other.calls:
            return self._fields(gradients, layer="loss", cause="loss")
        return self._fields(gradients, layer="optimizer", cause="")

    def _difference(self, stage: str) -> Difference:
        own, other = self.own.trace(stage), self.other.trace(stage)
        rounding = measure_rounding(own, *(one.trace(stage) for one in self.nudged))
        if stage in ("weight", "update") and (noise := median(rounding.values())) > COARSE:
            raise CannotProbe(
                f"train= does not repeat itself: a second run's {stage}s differ by {noise:.0%}. "
                "Let it build its model, seed its own generators, and train in float32"
            )
        if stage in ("layers", "loss"):  # a loss for each part is no counterpart of one for all
            sizes = {e.key: np.size(e.value) for e in other.events if e.value is not None}
            for event in (e for e in own.events if e.value is not None):
                event.value = event.value if np.size(event.value) == sizes.get(event.key) else None
        for trace, twins in (own, other), (other, own):
            missing = {e.key for e in twins.events if e.value is None}
            for event in (e for e in trace.events if e.key in missing):
                event.value = None
        return compare(other, own, rounding)

    def _fields(self, difference: Difference, **further: str) -> dict[str, Any]:
        fields = described(difference)
        layer = join(self.own.root, fields["layer"]) if fields["layer"] else self.own.root
        return fields | {"layer": layer} | further


def _is_reordered(batch: Difference) -> bool:
    """Parts of a batch may come in another order, or be padded to other lengths."""
    first, second = (
        np.sort(e.value, None) for e in (batch.first, batch.twin) if e and e.value is not None
    )
    return first.size != second.size or np.allclose(first, second)
