"""The gate by value: first what the model computes, then how it trains. Bands judge the rest."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from pytest_modelhealth.checks.verdict import Waiver, is_covered
from pytest_modelhealth.compare.culprits import UNCHANGED
from pytest_modelhealth.compare.difference import (
    APPROXIMATE,
    OF_TENSORS,
    Difference,
    Rounding,
    compare,
    local_differences,
    measure_rounding,
)
from pytest_modelhealth.compare.distances import sketches_apart
from pytest_modelhealth.compare.traces import Event, Sketch, Trace
from pytest_modelhealth.compare.values import Plan, Values, rows_of
from pytest_modelhealth.dump.names import common_ancestor, is_under, join, lineage, parent_of
from pytest_modelhealth.gate.causes import Cause, Change, Row
from pytest_modelhealth.gate.comparison import Comparison
from pytest_modelhealth.gate.judgement import Flow, Judgement, judge, judge_structure
from pytest_modelhealth.gate.profile import Profile
from pytest_modelhealth.gate.shifts import Shift, Tolerance, factor_of

Rerun = Callable[[Plan], Values]

_UNREPEATABLE = 0.25  # with this much rounding, no change could show
_IN_HALF_PRECISION = 30.0  # constants that were rounded once widen a pass in float32
_IN_TRAINING = 2.5  # each step passes its rounding on, so the least that counts is wider
_MAGNIFIED = 10.0  # an approximation moves the real steps by up to so many times its own size
_CONSEQUENCES = ("loss", "gradient", "update", "buffer")
_ALL_PHASES = ("rate", "forward", "loss", "backward", "update", "later")
_OF_STEPS = ("rate", "loss", "update")
_IN_STEPS = {
    "mode": ("", "the model is in another mode", Change.MODE),
    "batch": ("data", "the batch differs", Change.DATA),
    "prediction": ("", "the batch is as before, and the forward pass differs", Change.FORWARD),
    "loss": ("loss", "the forward pass is as before, and the loss differs", Change.LOSS),
    "gradient": ("optimizer", "the loss is as before, and the gradient differs", Change.GRADIENT),
    "update": ("optimizer", "the gradient is as before, and the update differs", Change.STEP),
    "buffer": ("optimizer", "the update of a copy of the model differs", Change.COPY),
}


def complete(values: Values, rerun: Rerun) -> Values:
    """Add what a baseline needs to the values of one run: their rounding, and the shared start."""
    if not values.traces:
        return values
    nudged = [rerun(Plan(nudge=direction)) for direction in (1, -1)]
    if not all(_is_same(values, one, "batch") for one in nudged):
        return Values(missing="the seed does not fix the batch")
    kept = replace(values, traces={"start": values.traces["start"]}, rounding={})
    for name in values.traces.keys() - {"start"}:
        trace = values.traces[name]
        rounding = measure_rounding(trace, *(one.traces.get(name, trace) for one in nudged))
        if all(x < _UNREPEATABLE for (_, role, _), x in rounding.items() if role == "prediction"):
            kept.traces[name], kept.rounding[name] = trace, rounding
        else:
            kept.missing = "two runs under one seed are too far apart"
    if len(kept.traces) == 1:
        return Values(missing=kept.missing)
    shared = rerun(Plan(shared=True)).traces
    for name, like in (("isolated", "eval"), ("shared steps", "steps")):
        if name in shared and like in kept.traces:
            kept.traces[name], kept.rounding[name] = shared[name], kept.rounding[like]
    return kept


class ByValue:
    """Both profiles are of one seed. `batch_is_seeded`: another first batch is no bad luck."""

    def __init__(
        self,
        old: Profile,
        new: Profile,
        rerun: Rerun | None,
        tolerance: Tolerance = None,
        waivers: Sequence[Waiver] = (),
        *,
        batch_is_seeded: bool = False,
        loss_is_ours: bool = True,
    ) -> None:
        self._comparison = Comparison(old, new, tolerance)
        self._old, self._new = old.values or Values(), new.values or Values()
        self._rerun, self._tolerance, self._waivers = rerun, tolerance, waivers
        self._batch_is_seeded, self._loss_is_ours = batch_is_seeded, loss_is_ours
        self._names = _renaming(self._comparison)
        self._dealing = _dealing(self._comparison, self._old)
        self._shared: Values | None = None
        self._found: list[Cause] = []
        self._approximations: list[Cause] = []
        self._unjudged: list[str] = []
        self._phases = {"init"}  # that are left to the bands
        self._changed_layer: str | None = None
        self._widen = _IN_TRAINING
        self._is_compared = False
        self._has_same_weights = not self._dealing and _is_same(self._old, self._new, "weight")
        self.has_same_start = self._has_same_weights and self._old.state == self._new.state

    def judge(self, flow: Flow = dict) -> Judgement:
        __tracebackhide__ = True
        structure = judge_structure(self._comparison, self._waivers)
        if any(cause.place is not None for cause in structure.causes):
            return replace(structure, method="values")
        if self._can_compare():
            self._compare([*structure.causes, *structure.allowed])
        banded = judge(self._comparison.only(self._is_left), self._waivers, flow)
        if any(cause.change is Change.CALLS for cause in (*banded.causes, *banded.allowed)):
            self._found = self._found[1:]  # the count of calls says it better
        allowed = list(filter(self._is_allowed, self._found))
        causes = [*banded.causes, *(cause for cause in self._found if cause not in allowed)]
        return Judgement(
            self._comparison,
            sorted(causes, key=lambda one: (one.kind != "structure", one.change is Change.RATE)),
            [*banded.allowed, *allowed],
            method="values" if self._is_compared else "bands",
            approximations=self._approximations,
            unjudged="; ".join(self._unjudged),
        )

    def _can_compare(self) -> bool:
        old, new = self._old, self._new
        if not new.traces:
            reason = new.missing or "no call of the model was seen"
        elif not _is_same(old, new, "batch"):
            reason = "the batch is not that of the baseline"
            if self._batch_is_seeded and self._has_same_weights:
                self._is_compared = True
                self._found.append(self._of_steps(self._differences("start", new, {})))
                self._phases.add("rate")
                self._unjudged.append("all that follows from the batch")
                return False
        elif self._dealing and not self._rerun:
            reason = "its layers have other names"
        elif not self._has_same_weights and _has_other_buffers(old, new):
            reason = "the weights and a buffer were drawn anew"
        else:
            return True
        self._leave(f"{reason}, so only a large change would show", _ALL_PHASES)
        return False

    def _compare(self, structural: list[Cause]) -> None:
        __tracebackhide__ = True
        wide = [cause.layer for cause in structural if cause.place is not None]
        if not wide and (cause := self._compare_function()):
            self._found.append(cause)
            self._changed_layer = cause.layer
            if not self._is_allowed(cause):
                return
        if wide or self._found:
            layer = (wide or [self._found[0].layer])[0] or "the model"
            behind = "the gradients and steps" if self._isolate(wide) else "all that follows"
            self._leave(f"{behind}, after the allowed change in {layer}", ["rate"])
        elif structural:
            self._leave("small changes of the steps, since other layers are frozen", _OF_STEPS)
        else:
            self._compare_steps()

    def _compare_function(self) -> Cause | None:
        __tracebackhide__ = True
        new, alignment = (
            self._shared_run() if self._dealing else self._new,
            self._comparison.alignment,
        )
        modes = [
            mode for mode in ("eval", "train") if mode in self._old.traces and mode in new.traces
        ]
        if len(modes) < 2:
            self._unjudged.append(self._old.missing or new.missing)
        elif alignment.added or alignment.removed:
            modes.remove("eval")  # a bias that batch norm cancels still counts there, untrained
        for olds, news in alignment.layers:  # the run may have found better partners
            if len(olds) == len(news) == 1 and olds[0].weights and olds[0].module and new.heirs:
                self._names[olds[0].name] = self._owner(olds[0].weights[0].key, new)
        is_half = self._comparison.new.precision != "fp32" or self._old.is_half
        for mode in modes:
            self._is_compared = True
            widen = _IN_HALF_PRECISION if is_half and mode == "eval" else 1.0
            found = self._differences(mode, new, self._old.rounding[mode], widen)
            if found.verdict == "same":
                continue
            cause = self._of_pass(found, mode, new)
            if (
                found.verdict == "changed"
                and (factor := factor_of(self._tolerance, cause.layer)) > 1
            ):
                found = self._differences(mode, new, self._old.rounding[mode], widen * factor)
            if found.verdict == "changed":
                return cause
            self._approximations = self._approximations or [cause]
            self._widen = max(self._widen, _MAGNIFIED * cause.evidence["distance"] / UNCHANGED)
        return None

    def _isolate(self, structural: list[str]) -> bool:
        """Behind an allowed change, look at each layer alone."""
        __tracebackhide__ = True
        is_renamed = any(old != new for old, new in self._names.items())
        if is_renamed or "isolated" not in self._old.traces or not self._rerun:
            return False
        if "isolated" not in (new := self._shared_run()).traces:
            return False
        self._is_compared = True
        replaced = {path for one in self._comparison.new.layers for path in lineage(one.name)}
        traces = self._old.traces["isolated"], new.traces["isolated"]
        for found in local_differences(*traces, self._old.rounding["isolated"], replaced):
            related = (
                is_under(one, found.layer) or is_under(found.layer, one) for one in structural
            )
            if not any(related) and all(found.layer != cause.layer for cause in self._found):
                self._found.append(self._of_pass(found, "eval", new))
        return True

    def _compare_steps(self) -> None:
        __tracebackhide__ = True
        if "steps" not in self._old.traces:
            return self._leave(f"small changes of the steps, as {self._old.missing}", _OF_STEPS)
        own = None
        if self.has_same_start:
            own = self._differences("steps", self._new, self._old.rounding["steps"], self._widen)
            if not self._may_be_chance(own):
                return self._conclude_steps(own)
        if not self._rerun or "shared steps" not in self._old.traces:
            return self._leave("small changes of the steps, which start elsewhere", _OF_STEPS)
        shared = self._shared_run()
        found = self._differences("shared steps", shared, self._old.rounding["steps"], self._widen)
        if self._may_be_chance(found, is_shared=True):
            return self._leave("small changes of the steps, which draw other numbers", _OF_STEPS)
        if own is None and _results(found):
            nudged = (self._rerun(self._plan() | Plan(nudge=one)).traces for one in (1, -1))
            trace = shared.traces["shared steps"]
            rounding = measure_rounding(trace, *(one["shared steps"] for one in nudged))
            found = self._differences("shared steps", shared, rounding, self._widen)
        return self._conclude_steps(own or found)

    def _may_be_chance(self, found: Difference, *, is_shared: bool = False) -> bool:
        """A refactor may lay dropout's masks otherwise, or draw a teacher's weights anew."""
        first = {event.operation for event, _ in found.differing if not event.key[2]}
        is_unseen = is_shared and not self._loss_is_ours and first & {"batch", "loss"}
        return bool(
            is_unseen or (self._new.draws and "prediction" in first and "mode" not in first)
        )

    def _conclude_steps(self, found: Difference) -> None:
        self._is_compared = True
        if not _results(found):
            return
        cause = self._of_steps(found)
        if found.verdict == "approximate" and cause.change in (Change.FORWARD, Change.LOSS):
            self._approximations.append(cause)
        elif cause.evidence["distance"] > 0.1 * (factor_of(self._tolerance, cause.layer) - 1):
            self._found.append(cause)
            if self._is_allowed(cause):
                self._unjudged.append(f"the steps after the allowed change in {cause.layer}")

    def _differences(
        self, name: str, new: Values, rounding: Rounding, widen: float = 1
    ) -> Difference:
        """Layers go by their new names. Parameters go by their old ones, as they were dealt."""

        def renamed(layer: str, role: str, number: int) -> tuple[str, str, int]:
            if role == "buffer" and layer:
                layer = join(self._names.get(parent_of(layer), "?"), layer.rpartition(".")[2])
            elif role not in OF_TENSORS and "steps" not in name:
                layer = self._names.get(layer, "?")
            return layer, role, number

        old = [replace(event, key=renamed(*event.key)) for event in self._old.traces[name].events]
        events = new.traces[name].events if name in new.traces else []
        if name in ("eval", "train"):
            old = _with_outputs_paired(old, events)
        elif name == "start":
            old = [event for event in old if event.operation == "batch"]
        elif self._comparison.alignment.added or self._comparison.alignment.removed:
            old = [event for event in old if event.operation != "buffer"]  # they held that bias
        rounding = {**rounding, **{renamed(*key): distance for key, distance in rounding.items()}}
        return compare(Trace([], old), Trace([], events), rounding, widen=widen)

    def _of_pass(self, found: Difference, mode: str, new: Values) -> Cause:
        first, layer, location = found.differing[0][0], found.layer, found.location
        what, change = "its input is as before, and its output differs", Change.INSIDE
        if first.operation == "input" and first.layer != layer:
            what = f"what it passes to {first.layer} differs"
        elif first.operation == "gradient":
            layer, change = self._owner(first.layer, new), Change.BACKWARD
            what = "the forward pass is as before, and its gradient differs"
        elif first.operation == "backflow":
            change = Change.BEHIND
            what = f"the forward pass is as before, and the gradient to {first.layer} differs"
        cause = self._cause(found, layer, what, change, f"in {mode} mode")
        cause.location = location
        return cause

    def _of_steps(self, found: Difference) -> Cause:
        """The first difference within the first step whose result differs."""
        result = (_results(found) or [found.differing[0][0]])[0]
        is_buffer, step = result.operation == "buffer", result.key[2]
        there = [
            (e, d)
            for e, d in found.differing
            if e.key[2] == step and (e.operation == "buffer") == is_buffer
        ]
        role = there[0][0].operation
        new = self._shared or self._new
        owners = {
            event: parent_of(event.layer) if is_buffer else self._owner(event.layer, new)
            for event, _ in there
            if event.operation == role and event.layer
        }
        standing = [
            e for e in owners if not self._is_allowed(Cause("drift", owners[e], "", Change.STEP))
        ]
        if standing:
            there = [pair for pair in there if pair[0] in standing]
        found = replace(found, differing=tuple(there))
        if is_buffer and owners:
            what = f"the change of its {there[0][0].layer.rpartition('.')[2]} in training differs"
            return self._cause(found, owners[there[0][0]], what, Change.BUFFER, "")
        layer, what, change = _IN_STEPS[role]
        layer = common_ancestor([owners[e] for e in standing or owners] or [""]) or layer
        cause = self._cause(found, layer, what, change, "")
        cause.step = None if is_buffer else step
        return cause

    def _cause(self, found: Difference, layer: str, what: str, change: Change, when: str) -> Cause:
        first, distance = found.differing[0]
        noise = found.roundings[first]
        size = (
            "" if first.operation == "mode" else f" by {_share(distance)} (rounding: {noise:.0e})"
        )
        rows = [
            Row(
                event.layer or layer,
                event.operation,
                _rms(found.twins[event]),
                _rms(event),
                _share(gap),
            )
            for event, gap in found.differing
            if event.operation != "mode"
        ]
        evidence = {"distance": float(f"{distance:.3g}"), "rounding": float(f"{noise:.3g}")}
        message = f"{what}{size} {when}".strip()
        rows = rows or [Row(layer, "mode", "", "", "differs")]
        return Cause("drift", layer, message, change, rows, evidence=evidence, by_value=True)

    def _owner(self, parameter: str, new: Values) -> str:
        key, layers = new.heirs.get(parameter, parameter), self._comparison.new.layers
        owners = (one.name for one in layers for weight in one.weights if weight.key == key)
        return next(owners, parent_of(key))

    def _is_allowed(self, cause: Cause) -> bool:
        return is_covered(cause.finding(), self._waivers)

    def _leave(self, what: str, phases: Collection[str]) -> None:
        self._unjudged.append(what)
        self._phases.update(phases)

    def _is_left(self, shift: Shift) -> bool:
        """Whether the bands judge this measure. One run cannot say which layers sit a step out."""
        if shift.key == "calls":
            layer, fewest = self._changed_layer, min(shift.before.mean, shift.after.mean)
            may_vary = self._new.draws and not self.has_same_start
            return layer is not None and (
                fewest >= 1 or (is_under(shift.subject, layer) and not may_vary)
            )
        if shift.key == "init" and self._is_rescaled(shift.subject):
            factor = factor_of(self._tolerance, shift.subject)
            shift.limit = shift.measure.floor * factor if factor > 1 else 0.01
        return shift.measure.phase in self._phases and shift.key != "reached"

    def _is_rescaled(self, name: str) -> bool:
        """Whether its initial values are the old ones times a factor, which no new draw gives."""
        if self._rescaled is None:
            old, new = (_sketches(side, "weight") for side in (self._old, self._new))
            pairs = (g for g in self._comparison.alignment.weights if len(g[0]) == len(g[1]) == 1)
            alike = {
                b: _is_parallel(old[a.key], new[b.key])
                for (a,), (b,) in pairs
                if a.key in old and b.key in new
            }
            is_one_draw = all(alike.values())  # else a single number may have been drawn anew
            self._rescaled = {
                b.name for b, yes in alike.items() if yes and (b.size > 1 or is_one_draw)
            }
        return name in self._rescaled

    _rescaled: set[str] | None = None

    def _plan(self) -> Plan:
        return Plan(shared=True) | self._dealing

    def _shared_run(self) -> Values:
        __tracebackhide__ = True
        if self._shared is None:
            self._shared = self._rerun(self._plan()) if self._rerun else Values()
        return self._shared


def _results(found: Difference) -> list[Event]:
    """Another batch, mode or prediction that changes nothing learned is no change.

    Nor is a slight one in the update of a lone parameter, as Adam magnifies a faint gradient's.
    """
    return [
        event
        for event, distance in found.differing
        if event.operation in _CONSEQUENCES
        and not (event.operation == "update" and event.layer and distance < APPROXIMATE)
    ]


def _sketches(values: Values, role: str) -> dict[str, Sketch]:
    events = values.traces["start"].events if "start" in values.traces else []
    return {e.layer: e.sketch for e in events if e.operation == role and e.sketch}


def _equals(first: Sketch | None, second: Sketch | None, within: float = UNCHANGED) -> bool:
    distance = sketches_apart(first, second) if first and second else None
    return first == second or (distance is not None and distance < within)


def _is_same(old: Values, new: Values, role: str) -> bool:
    before, after = _sketches(old, role), _sketches(new, role)
    return all(_equals(before.get(name), after.get(name)) for name in {*before, *after})


def _is_parallel(first: Sketch, second: Sketch) -> bool:
    factor = first.rms / (second.rms or math.inf)
    scaled = Sketch(second.size, first.rms, tuple(factor * x for x in second.projections))
    return _equals(first, scaled, 1e-4)


def _has_other_buffers(old: Values, new: Values) -> bool:
    before, after = (list(_sketches(side, "buffer").values()) for side in (old, new))
    lost = {one.size for one in before if not any(_equals(one, other) for other in after)}
    return any(
        one.size in lost and not any(_equals(one, other) for other in before) for one in after
    )


def _with_outputs_paired(old: list[Event], new: list[Event]) -> list[Event]:
    """A model may return its outputs in another order, or more or fewer of them."""
    before, after = ([e for e in side if e.operation == "prediction"] for side in (old, new))
    offers = sorted(
        (distance, i, j)
        for i, a in enumerate(before)
        for j, b in enumerate(after)
        if a.sketch and b.sketch and (distance := sketches_apart(a.sketch, b.sketch)) is not None
    )
    pairs: dict[int, int] = {}
    for _, i, j in offers:
        if i not in pairs and j not in pairs.values():
            pairs[i] = j
    # Each output pushes a gradient back, so with other outputs those are other gradients.
    dropped = ("prediction", *("gradient", "backflow") * (len(before) != len(after)))
    if len(before) == len(after):
        rest = [j for j in range(len(after)) if j not in pairs.values()]
        pairs |= zip([i for i in range(len(before)) if i not in pairs], rest, strict=True)
    paired = [
        replace(before[i], key=after[j].key)
        for i, j in (pairs or {0: 0}).items()
        if before and after
    ]
    return [event for event in old if event.operation not in dropped] + paired


def _renaming(comparison: Comparison) -> dict[str, str]:
    """The new name of each old layer that has one. A container is known by what it holds."""
    values = comparison.old.values or Values()
    called = {
        e.layer for trace in values.traces.values() for e in trace.events if e.operation == "input"
    }
    olds: dict[str, set[int]] = defaultdict(set)
    news: dict[str, set[int]] = defaultdict(set)
    for index, group in enumerate(comparison.alignment.layers):
        for holdings, layers in zip((olds, news), group, strict=True):
            for path in (path for layer in layers for path in lineage(layer.name)):
                holdings[path].add(index)
    holders = defaultdict(list)
    for path, held in news.items():
        holders[frozenset(held)].append(path)
    names = {"": ""}
    for path in sorted(
        {*olds, *called, *map(parent_of, _sketches(values, "buffer"))} - {""}, key=len
    ):
        parent, leaf = parent_of(path), path.rpartition(".")[2]
        if path not in olds:  # it has no parameter, so only its name can tell
            is_shifted = leaf.isdigit() and any(
                parent_of(a) == parent and a != b for a, b in names.items()
            )
            if parent in names and not is_shifted:
                names[path] = join(names[parent], leaf)
        elif alike := holders[frozenset(olds[path])]:
            names[path] = path if path in alike else max(alike, key=len)
    return names


def _dealing(comparison: Comparison, values: Values) -> Plan:
    """Empty where each parameter keeps its name and shape."""
    alignment = comparison.alignment
    groups = [
        ([(one.key, list(one.shape)) for one in olds], [one.key for one in news])
        for olds, news in alignment.weights
    ]
    moved = {
        one
        for olds, news in alignment.weights
        for one in olds
        if [(w.key, w.shape) for w in olds] != [(w.key, w.shape) for w in news]
    }
    if not (moved or alignment.added or alignment.removed):
        return Plan()
    # A frozen parameter may be a buffer now.
    groups += [([(w.key, list(w.shape))], [w.key]) for w in alignment.removed if not w.trainable]
    layers = (one.weights for one in comparison.old.layers)
    movable = [
        [w.key for w in weights] for weights in layers if weights and moved.issuperset(weights)
    ]
    plan = Plan(groups=groups, movable=movable)
    if moved and "eval" in values.traces:
        plan["reference"] = rows_of(values.traces["eval"], {})
    return plan


def _share(distance: float) -> str:
    return (
        f"{distance:.0%}"
        if distance >= 0.095
        else f"{distance:.1%}"
        if distance >= 0.001
        else f"{distance:.1e}"
    )


def _rms(event: Event) -> str:
    return f"{event.sketch.rms:.3g}" if event.sketch else ""
