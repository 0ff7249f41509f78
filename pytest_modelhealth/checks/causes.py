"""Which finding explains which, so that one bug is one finding and its cause comes first."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import common_ancestor, is_under, lineage
from pytest_modelhealth.dump.records import Header

_ROOT_FIRST = (
    "unregistered",
    "symmetric-init",
    "nonfinite",
    "loss-misuse",
    "rank-divergence",
    "batch-mixing",
    "exploding",
    "dead-units",
    "collapsed-output",
    "vanishing-gradient",
    "saturated-units",
    "no-gradient",
    "initial-loss",
    "unstable-step",
    "not-updated",
    "eval-nondeterminism",
    "causal-leak",
    "padding-leak",
)
_OF_SCALE = ("saturated-units", "dead-units", "collapsed-output", "vanishing-gradient")
_OF_TRAINING = ("initial-loss", "unstable-step")


class Causes:
    def __init__(self, header: Header) -> None:
        self._header = header

    def fold(self, results: Sequence[Finding]) -> list[Finding]:
        """Each result with its symptoms under it, root causes first."""
        ordered = sorted(results, key=self._rank)
        candidates = [one for one in ordered if one.level == "finding" or one.kind == "dead-units"]
        cause_of: dict[int, Finding] = {}

        def root(one: Finding) -> Finding:
            while id(one) in cause_of:
                one = cause_of[id(one)]
            return one

        for effect in reversed([one for one in ordered if one.level == "finding"]):
            for cause in candidates:
                if root(cause) is not effect and self._explains(cause, effect):
                    cause_of[id(effect)] = cause
                    break
        symptoms: dict[int, list[Finding]] = defaultdict(list)
        for one in ordered:
            if id(one) in cause_of:
                symptoms[id(root(one))] += [replace(one, symptoms=()), *one.symptoms]
        return [
            _with_symptoms(one, symptoms[id(one)]) for one in ordered if id(one) not in cause_of
        ]

    def gather_repeats(self, results: Sequence[Finding]) -> list[Finding]:
        """One line of code that fails in all of its layers, or in three or more, is one bug."""
        groups: dict[object, list[Finding]] = defaultdict(list)
        for index, one in enumerate(results):
            is_own = one.kind in _ROOT_FIRST
            what = one.hint if one.level == "finding" else _pattern(one.message)
            groups[(one.kind, _pattern(one.layer), one.location, what) if is_own else index].append(
                one
            )
        gathered = []
        for first, *rest in groups.values():
            if rest and len(rest) + 1 >= min(3, self._instances[_pattern(first.layer)]):
                message = f"{first.message} (and in {len(rest)} more like it)"
                symptoms = [s for one in rest for s in (replace(one, symptoms=()), *one.symptoms)]
                gathered.append(
                    replace(first, message=message, symptoms=(*first.symptoms, *symptoms))
                )
            else:
                gathered += [first, *rest]
        return gathered

    @cached_property
    def _instances(self) -> Counter[str]:
        return Counter(map(_pattern, (*self._header.nodes, *self._header.parameters)))

    def _rank(self, one: Finding) -> tuple[int, float]:
        rank = _ROOT_FIRST.index(one.kind) if one.kind in _ROOT_FIRST else len(_ROOT_FIRST)
        return rank, self._time(one) if one.kind in _ROOT_FIRST else 0

    def _time(self, one: Finding) -> float:
        """When the finding's layer starts to run."""
        nodes = (self._header.nodes.get(path) for path in lineage(one.layer))
        return next((node.entered for node in nodes if node and node.entered is not None), 0)

    def _explains(self, cause: Finding, effect: Finding) -> bool:
        kind, facts = effect.kind, effect.evidence
        is_zero = kind == "no-gradient" and bool(facts.get("zero"))
        is_rounded = kind == "not-updated" and bool(facts.get("rounded"))
        broke_later = kind == "nonfinite" and (effect.step or 0) > (cause.step or 0)
        is_near, is_after = self._are_near(cause, effect), self._time(effect) >= self._time(cause)
        match cause.kind:
            case "unregistered":
                return kind in ("eval-nondeterminism", "no-gradient", "not-updated") and is_near
            case "symmetric-init":
                return kind in (*_OF_SCALE, *_OF_TRAINING, "exploding") or (
                    kind == cause.kind and is_after and self._are_linked(cause, effect)
                )
            case "nonfinite":
                return is_zero or is_rounded or (kind == "rank-divergence")
            case "loss-misuse":
                in_loss = kind in ("nonfinite", "no-gradient") and effect.layer == "loss"
                return kind in _OF_TRAINING or in_loss or broke_later or is_zero
            case "batch-mixing":
                return kind == "collapsed-output" or (kind.endswith("-leak") and is_near)
            case "exploding":
                follows = kind in _OF_SCALE and (
                    is_after or is_near or kind == "vanishing-gradient"
                )
                return follows or kind in _OF_TRAINING or broke_later or is_zero or is_rounded
            case "dead-units":
                starves = is_zero and (is_near or (is_after and bool(facts.get("zero_input"))))
                if cause.level == "note":
                    # A few units that are off by chance excuse only their own neighbours.
                    return starves and facts.get("parameters", 0) <= 4
                return starves or kind in ("collapsed-output", "vanishing-gradient")
            case "collapsed-output":
                is_sudden = bool(cause.evidence.get("sudden"))
                return is_zero or (
                    is_sudden and kind == "vanishing-gradient" and _same_loss(cause, effect)
                )
            case "vanishing-gradient":
                shuts = kind == "saturated-units" and is_near and cause.evidence.get("signal_fades")
                hides = kind == "collapsed-output" and not (
                    facts.get("sudden") and _same_loss(effect, cause)
                )
                return bool(shuts) or hides or is_zero or is_rounded or kind == "dead-units"
            case "saturated-units":
                fades = kind == "vanishing-gradient" and is_near and not facts.get("signal_fades")
                return fades or kind == "collapsed-output" or (is_zero and is_near)
            case "no-gradient":
                return bool(facts.get("ignores_input")) and not cause.evidence.get("zero")
            case "initial-loss":
                return kind == "unstable-step" or (kind == "saturated-units" and is_after)
            case "unstable-step":
                return kind == "collapsed-output" or (kind == "nonfinite" and bool(effect.step))
            case "causal-leak":
                return kind == "padding-leak" and cause.layer == effect.layer
        return False

    def _are_near(self, first: Finding, second: Finding) -> bool:
        """Whether two findings share a line, nest, or sit in layers that feed each other."""
        if first.layer == second.layer or (first.location and first.location == second.location):
            return first.layer == second.layer or self._share_a_block(first.layer, second.layer)
        pairs = (first, second), (second, first)
        return any((b.layer and is_under(a.layer, b.layer)) or self._feeds(a, b) for a, b in pairs)

    def _are_linked(self, first: Finding, second: Finding) -> bool:
        """One feeds the other, or both read the same layer, as the halves of a gated unit do."""
        one, other = (self._header.nodes.get(finding.layer) for finding in (first, second))
        return self._feeds(first, second) or bool(one and other and one.inputs == other.inputs)

    def _share_a_block(self, first: str, second: str) -> bool:
        """One line serves every block of a stack, so it must also be the same block."""
        shared = len(common_ancestor([first, second]))
        return not re.match(r"\.?\d+\.", max(first, second, key=len)[shared:])

    def _feeds(self, first: Finding, second: Finding) -> bool:
        """Directly, or through layers with no parameters."""
        nodes = self._header.nodes
        waiting = list(nodes[second.layer].inputs) if second.layer in nodes else []
        for _ in range(4):
            if any(first.layer and is_under(name, first.layer) for name in waiting):
                return True
            waiting = [
                n for name in waiting if not nodes[name].parameters for n in nodes[name].inputs
            ]
        return False


def _same_loss(collapse: Finding, vanishing: Finding) -> bool:
    """Whether the samples merge for a reason of their own, not because the signal has faded."""
    is_inside = bool(collapse.layer) and is_under(vanishing.layer, collapse.layer)
    return is_inside or not vanishing.evidence.get("signal_fades")


def _with_symptoms(cause: Finding, symptoms: list[Finding]) -> Finding:
    saturated = next((one for one in symptoms if one.kind == "saturated-units"), None)
    if saturated and cause.kind == "vanishing-gradient":
        cause = replace(cause, hint=f"{saturated.message}.", layer=saturated.layer)
        cause = replace(cause, location=saturated.location or cause.location)
    return replace(cause, symptoms=(*cause.symptoms, *symptoms))


def _pattern(text: str) -> str:
    return re.sub(r"\d+", "#", text)
