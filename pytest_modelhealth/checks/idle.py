"""Trainable parameters that get no gradient, grouped by what keeps it from them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from pytest_modelhealth.checks.evidence import Evidence, skip
from pytest_modelhealth.checks.subtrees import Subtrees
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import is_under, lineage, parent_of
from pytest_modelhealth.dump.records import Parameter

KIND = "no-gradient"
_WOKEN = {
    "further steps": "it has no gradient yet, but gets one once a zero-initialised factor moves",
    "another batch": "this batch gives it no gradient, but another batch or draw does",
    "another random draw": "it was dropped at random in every step",
}
Site = tuple[str, str, str | None, str]  # cause, layer, location, operation


def check(evidence: Evidence) -> Iterator[Finding]:
    idle = [one for one in evidence.trainable if not evidence.ever_nonzero(one.name, "grad")]
    if not idle:
        return
    facts = {probe["parameter"]: probe for probe in evidence.probes("idle")}
    subtrees, routed = Subtrees(evidence), _routed_layers(evidence, idle, facts)
    excused: dict[str, list[str]] = defaultdict(list)
    by_site: dict[Site, list[str]] = defaultdict(list)
    for one in idle:
        known, is_zero = facts.get(one.name, {}), evidence.was_measured(one.name, "grad")
        if excuse := _excuse(evidence, one, known, routed):
            excused[excuse].append(one.name)
        elif is_zero and evidence.poor_batch:
            yield skip(KIND, f"zero gradients prove nothing, as {evidence.poor_batch}")
        elif is_zero and KIND in evidence.header.skipped and _may_wake(evidence):
            excused["its gradient is zero so far, and a zero-initialised factor is moving"] += [
                one.name
            ]
        else:
            site = _site(evidence, known, is_zero)
            # Zeros spread within a layer, so its first blocker stands for all.
            if site[0] == "blocked":
                site = next((other for other in by_site if other[:2] == site[:2]), site)
            by_site[site].append(one.name)
    for excuse, names in excused.items():
        yield from (evidence.note(KIND, path, excuse) for path in subtrees.covering(names))
    for site, names in by_site.items():
        yield from _findings(evidence, site, subtrees.covering(names), len(names))


def _excuse(evidence: Evidence, one: Parameter, known: dict[str, Any], routed: set[str]) -> str:
    if "woken_by" in known:
        return _WOKEN[known["woken_by"]]
    if known.get("in_output") and not known.get("cut", {}).get("reaches_loss"):
        return "it feeds only an output that the loss does not use"
    if not routed.isdisjoint(lineage(one.name)):
        return "the router sent it nothing that the loss depends on"
    if _is_cancelled_bias(evidence, one, known.get("blocker", {}).get("operation", "add")):
        return "the gradient reaches its layer but cancels, as for a bias before a norm"
    return ""


def _is_cancelled_bias(evidence: Evidence, one: Parameter, blocker: str) -> bool:
    """A vector with a gradient of exactly zero, in a leaf whose other parameters do learn."""
    owner = evidence.module_of(one.name)
    adds_it = any(part in blocker for part in ("add", "linear", "conv", "norm", "view", "reshape"))
    if not owner or not owner.is_leaf or len(one.shape) != 1 or not adds_it:
        return False
    learns = any(evidence.ever_nonzero(name, "grad") for name in owner.parameters)
    return learns and evidence.was_measured(one.name, "grad")


def _may_wake(evidence: Evidence) -> bool:
    """With no probe to ask: whether the run still looks like a zero-initialised start."""
    return any(
        evidence.first("norm", one.name, "weight") == 0 and evidence.ever_nonzero(one.name, "grad")
        for one in evidence.trainable
    )


def _routed_layers(
    evidence: Evidence, idle: list[Parameter], facts: dict[str, dict[str, Any]]
) -> set[str]:
    """Idle members of a set of like layers among which the data decides."""
    idle_names = {one.name for one in idle}
    busy = {
        a for one in evidence.trainable if one.name not in idle_names for a in lineage(one.name)
    }
    woken = [name for name, known in facts.items() if known.get("woken_by") == "another batch"]
    varying = {path for name in woken for path in lineage(name)} - busy
    peers: dict[tuple[str, str], list[str]] = defaultdict(list)
    for node in evidence.nodes.values():
        if node.name and not node.is_call:
            peers[parent_of(node.name), node.class_name].append(node.name)
    routed: set[str] = set()
    for names in peers.values():
        if len(names) < 2 or busy.issuperset(names) or busy.isdisjoint(names):
            continue
        first = evidence.nodes[names[0]]
        around = parent_of(evidence.caller_of(first).name)
        picks = [
            choice.get("picked", ())
            for choice in evidence.probes("choices")
            if choice["options"] == len(names)
            and is_under(choice["layer"], around)
            and not any(is_under(choice["layer"], name) for name in names)
        ]
        for index, name in enumerate(names):
            # One that was picked and still not called has been left out by the code.
            is_forgotten = not evidence.nodes[name].calls and all(index in one for one in picks)
            if name not in busy and (not varying.isdisjoint(names) or (picks and not is_forgotten)):
                routed.add(name)
    return routed


def _site(evidence: Evidence, known: dict[str, Any], is_zero: bool) -> Site:
    if cut := known.get("cut"):
        # The root's code is everywhere, so there the layer whose output is cut says more.
        layer = cut["layer"] if cut["layer"] != "" or not cut["producer"] else cut["producer"]
        return "cut", layer, cut["location"], cut["operation"]
    if blocker := known.get("blocker"):
        if (source := _source_of_zeros(evidence, blocker["layer"])) != blocker["layer"]:
            return "blocked", source, None, ""
        return "blocked", blocker["layer"], blocker["location"], blocker["operation"]
    return "zero" if is_zero else "unused", "", None, ""


def _source_of_zeros(evidence: Evidence, layer: str) -> str:
    """A layer that is fed only zeros is not to blame. The first one that gives them is."""
    seen = {layer}
    while layer in evidence.nodes and evidence.first("abs_max", layer, "input") == 0:
        feeders = [name for name in evidence.nodes[layer].inputs if name not in seen]
        if len(feeders) != 1 or evidence.first("abs_max", feeders[0], "output") != 0:
            break
        seen.add(layer := feeders[0])
    return layer


def _findings(evidence: Evidence, site: Site, paths: list[str], count: int) -> Iterator[Finding]:
    cause, layer, location, operation = site
    if cause in ("unused", "zero"):
        yield from (_unexplained(evidence, path, is_zero=cause == "zero") for path in paths)
        return
    starved = [evidence.finding(KIND, path, "it gets no gradient") for path in paths]
    lost = f"{count} parameter{'s get' if count > 1 else ' gets'} no gradient"
    if cause == "cut":
        message = f"`{operation}` cuts the graph, so {lost}"
        hint = evidence.worded(
            "a value is used without its gradient. To freeze layers, use requires_grad_(False).",
            thinc="a backprop must call inc_grad for each parameter, and that of each child.",
        )
        yield evidence.finding(
            KIND, layer, message, hint, location=location, symptoms=starved, parameters=count
        )
        return
    zero_input = evidence.first("abs_max", layer, "input") == 0
    why = f"`{operation}` passes back only zeros" if operation else "its output is all zeros"
    why = "its input is all zeros" if zero_input else why
    yield evidence.finding(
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


def _unexplained(evidence: Evidence, path: str, *, is_zero: bool) -> Finding:
    if is_zero:
        hint = "a factor of zero on its path to the loss."
        return evidence.finding(KIND, path, "its gradient is zero in every step", hint, zero=1)
    node = evidence.nodes.get(path)
    if node and not math.isnan(evidence.first("count", path, "output")):
        hint = "its result is overwritten or dropped, or is copied out of the graph."
        return evidence.finding(KIND, path, "it runs, but the loss does not depend on it", hint)
    hint = "forward leaves it out. Use it, remove it, or freeze it."
    return evidence.finding(KIND, path, "it is trainable but never used", hint)
