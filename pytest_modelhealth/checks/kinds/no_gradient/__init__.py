"""Trainable parameters that get no gradient, grouped by what keeps it from them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from pytest_modelhealth.checks import relations
from pytest_modelhealth.checks.check import Check
from pytest_modelhealth.checks.evidence import Evidence, skip, unnumbered
from pytest_modelhealth.checks.relations import Pair
from pytest_modelhealth.dump.facts import EmptyStep, Fact, Site
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import is_under, lineage, parent_of
from pytest_modelhealth.dump.records import Parameter

KIND = "no-gradient"
_EXCUSES = {
    "further steps": "it has no gradient yet, but gets one once a zero-initialised factor moves",
    "another batch": "this batch gives it no gradient, but another batch or draw does",
    "another random draw": "it was dropped at random in every step",
    "unused output": "it feeds only an output that the loss does not use",
    "not routed": "the router sent it nothing that the loss depends on",
    "not read": "the loss does not read its part of a joined tensor, though its like layers learn",
    "cancelled": "the gradient reaches its layer but cancels, as for a bias before a norm",
    "moving factor": "its gradient is zero so far, and a zero-initialised factor is moving",
}
_CUT_HINT = {
    "torch": "a value is used without its gradient. To freeze layers, use requires_grad_(False).",
    "thinc": "a backprop must call inc_grad for each parameter, and that of each child.",
}

_Cause = tuple[str, str, str | None, str]  # "cut", "blocked", "zero" or "unused", and its site


@dataclass(frozen=True, kw_only=True)
class Detach(Site):
    """Where values went on without their gradient."""

    producer: str | None  # the module whose output was cut, if it was just that
    reaches_loss: bool


@dataclass(frozen=True, kw_only=True)
class MissingGradient(Fact):
    """What is known of a parameter that no step gave a gradient."""

    table = "idle"
    parameter: str
    in_output: bool = False  # an output of the model depends on it
    cut: Detach | None = None
    blocker: Site | None = None  # the call that passes back only zeros
    woken_by: str | None = None  # what does give it one: one of the first three _EXCUSES


@dataclass(frozen=True, kw_only=True)
class Choice(Fact):
    """A call that picks among options, as a router picks its experts."""

    table = "choices"
    layer: str
    options: int
    picked: list[int] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class UnrepeatableStep(Fact):
    """No further backward pass could be made, so nothing could be tried to give a gradient."""

    table = "unrepeatable"
    reason: str


class NoGradient(Check):
    kind, order = KIND, 120
    summary = "A trainable parameter gets no gradient, or only zeros."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        idle = [one for one in run.trainable if not run.ever_nonzero(one.name, "grad")]
        has_gradients = any(run.was_measured(one.name, "grad") for one in run.trainable)
        if idle and (has_gradients or any(step.losses for step in run.early)):
            yield from _by_cause(run, idle)
        elif idle:
            yield run.finding(
                KIND,
                "loss",
                "the optimizer steps, but no backward pass comes before it",
                "the loop does not call loss.backward().",
                location=next((fact.location for fact in run.facts(EmptyStep)), None),
                parameters=len(idle),
            )

    def explains(self, pair: Pair) -> bool:
        is_cut = not pair.cause.evidence.get(relations.ZERO)
        return is_cut and pair.effect_is("collapsed-output", having=relations.IGNORES_INPUT)


def _by_cause(run: Evidence, idle: list[Parameter]) -> Iterator[Finding]:
    facts = {one.name: MissingGradient(parameter=one.name) for one in idle}
    facts |= {fact.parameter: fact for fact in run.facts(MissingGradient)}
    routed = _routed_layers(run, idle, facts)
    excused: dict[str, list[str]] = defaultdict(list)
    by_cause: dict[_Cause, list[str]] = defaultdict(list)
    for one in idle:
        known, is_zero = facts[one.name], run.was_measured(one.name, "grad")
        # FSDP's flat gradient has zeros for a layer that is never called.
        is_zero &= not (one.flattened and run.nodes[parent_of(one.name)].entered is None)
        if excuse := _excuse(run, one, known, routed):
            excused[excuse].append(one.name)
        elif is_zero and run.poor_batch:
            yield skip(KIND, f"zero gradients prove nothing, as {run.poor_batch}")
        elif is_zero and KIND in run.header.skipped and _may_wake(run):
            excused["moving factor"].append(one.name)
        elif not known.cut and (failed := run.facts(UnrepeatableStep)):
            yield skip(KIND, failed[0].reason)
        else:
            cause = _cause(run, known, is_zero)
            # Zeros spread within a layer, so its first blocker stands for all.
            if cause[0] == "blocked":
                cause = next((other for other in by_cause if other[:2] == cause[:2]), cause)
            by_cause[cause].append(one.name)
    for excuse, names in excused.items():
        key = {excuse.replace(" ", "_"): 1}
        yield from (run.note(KIND, path, _EXCUSES[excuse], **key) for path in run.covering(names))
    for cause, names in by_cause.items():
        yield from _findings(run, cause, run.covering(names), len(names))


def _excuse(run: Evidence, one: Parameter, known: MissingGradient, routed: set[str]) -> str | None:
    if known.woken_by:
        return known.woken_by
    if known.in_output and not (known.cut and known.cut.reaches_loss):
        return "unused output"
    if not routed.isdisjoint(lineage(one.name)):
        return "not routed"
    blocker = known.blocker and known.blocker.operation
    like = (other.name for other in run.trainable if unnumbered(other.name) == unnumbered(one.name))
    # As with a detector's level that no box matched, or a last block's spare tokens.
    if blocker == "cat" and any(run.ever_nonzero(name, "grad") for name in like):
        return "not read"
    return "cancelled" if _is_cancelled_bias(run, one, blocker or "add") else None


def _is_cancelled_bias(run: Evidence, one: Parameter, blocker: str) -> bool:
    """A vector with a gradient of exactly zero, in a leaf whose other parameters do learn."""
    owner = run.module_of(one.name)
    adds_it = any(part in blocker for part in ("add", "linear", "conv", "norm", "view", "reshape"))
    if not owner or not owner.is_leaf or len(one.shape) != 1 or not adds_it:
        return False
    learns = any(run.ever_nonzero(name, "grad") for name in owner.parameters)
    return learns and run.was_measured(one.name, "grad")


def _may_wake(run: Evidence) -> bool:
    """With no probe to ask: whether the run still looks like a zero-initialised start."""
    return any(
        run.first("norm", one.name, "weight") == 0 and run.ever_nonzero(one.name, "grad")
        for one in run.trainable
    )


def _routed_layers(
    run: Evidence, idle: list[Parameter], facts: dict[str, MissingGradient]
) -> set[str]:
    """Idle members of a set of like layers among which the data decides."""
    idle_names = {one.name for one in idle}
    busy = {a for one in run.trainable if one.name not in idle_names for a in lineage(one.name)}
    woken = [name for name, known in facts.items() if known.woken_by == "another batch"]
    varying = {path for name in woken for path in lineage(name)} - busy
    peers: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node in run.nodes.values():
        if node.name and not node.is_call:
            peers[parent_of(node.name), node.class_name].append(node.name)
    routed: set[str] = set()
    for names in peers.values():
        if len(names) < 2 or busy.issuperset(names) or busy.isdisjoint(names):
            continue
        first = run.nodes[names[0]]
        around = parent_of(run.caller_of(first).name)
        picks = [
            choice.picked
            for choice in run.facts(Choice)
            if choice.options == len(names)
            and is_under(choice.layer, around)
            and not any(is_under(choice.layer, name) for name in names)
        ]
        for index, name in enumerate(names):
            # One that was picked and still not called has been left out by the code.
            is_forgotten = not run.nodes[name].calls and all(index in one for one in picks)
            if name not in busy and (not varying.isdisjoint(names) or (picks and not is_forgotten)):
                routed.add(name)
    return routed


def _cause(run: Evidence, known: MissingGradient, is_zero: bool) -> _Cause:
    if cut := known.cut:
        layer = cut.layer
        if layer == "" and cut.producer:  # the root's code is everywhere, so this says more
            layer = cut.producer
        elif layer == "loss" and len(run.info.models) > 1:  # between models: the starved one
            layer = next(path for path in lineage(known.parameter) if path in run.info.models)
        return "cut", layer, cut.location, cut.operation or ""
    if blocker := known.blocker:
        if (source := _source_of_zeros(run, blocker.layer)) != blocker.layer:
            return "blocked", source, None, ""
        return "blocked", blocker.layer, blocker.location, blocker.operation or ""
    return "zero" if is_zero else "unused", "", None, ""


def _source_of_zeros(run: Evidence, layer: str) -> str:
    """A layer that is fed only zeros is not to blame. The first one that gives them is."""
    seen = {layer}
    while layer in run.nodes and run.first("abs_max", layer, "input") == 0:
        feeders = [name for name in run.nodes[layer].inputs if name not in seen]
        if len(feeders) != 1 or run.first("abs_max", feeders[0], "output") != 0:
            break
        seen.add(layer := feeders[0])
    return layer


def _findings(run: Evidence, site: _Cause, paths: list[str], count: int) -> Iterator[Finding]:
    cause, layer, location, operation = site
    if cause in ("unused", "zero"):
        yield from (_unexplained(run, path, is_zero=cause == "zero") for path in paths)
        return
    starved = [run.finding(KIND, path, "it gets no gradient") for path in paths]
    lost = f"{count} parameter{'s get' if count > 1 else ' gets'} no gradient"
    if cause == "cut":
        message = f"`{operation}` cuts the graph, so {lost}"
        yield run.finding(
            KIND, layer, message, _CUT_HINT, location=location, symptoms=starved, parameters=count
        )
        return
    zero_input = run.first("abs_max", layer, "input") == 0
    why = f"`{operation}` passes back only zeros" if operation else "its output is all zeros"
    why = "its input is all zeros" if zero_input else why
    yield run.finding(
        KIND,
        layer or paths[-1],
        f"{why}, so {lost}",
        "a factor that stays at zero, or an operation whose slope is zero, such as round.",
        location=location,
        symptoms=starved,
        parameters=count,
        zero=1,
        zero_input=zero_input,
    )


def _unexplained(run: Evidence, path: str, *, is_zero: bool) -> Finding:
    if is_zero:
        hint = "a factor of zero on its path to the loss."
        return run.finding(KIND, path, "its gradient is zero in every step", hint, zero=1)
    node = run.nodes.get(path)
    if node and not math.isnan(run.first("count", path, "output")):
        hint = "its result is overwritten or dropped, or is copied out of the graph."
        return run.finding(KIND, path, "it runs, but the loss does not depend on it", hint, runs=1)
    hint = "forward leaves it out. Use it, remove it, or freeze it."
    return run.finding(KIND, path, "it is trainable but never used", hint)
