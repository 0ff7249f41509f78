"""Gradients that fade from layer to layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from pytest_modelhealth.checks import relations
from pytest_modelhealth.checks.check import ScaleCheck
from pytest_modelhealth.checks.evidence import Evidence, times
from pytest_modelhealth.checks.relations import (
    Pair,
    merges_by_itself,
)
from pytest_modelhealth.checks.signals import (
    FADED,
    size_of,
    steepest,
)
from pytest_modelhealth.dump.facts import Fact, Units
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import is_under, lineage
from pytest_modelhealth.dump.records import Node

VANISHING = 5e-6  # the gradient at the first layers, over that at the last
VANISHING_IN_A_PART = 1e-6  # the same within one container, such as a branch or a tower
HALF_OPEN = 0.25  # what the two gates of a hand-written cell let through at the start


@dataclass(frozen=True, kw_only=True)
class SwitchedOnGradients(Fact):
    """The gradient's norm at each layer's output, once what starts silent is switched on."""

    table = "awake_gradients"
    norms: dict[str, float]


class VanishingGradient(ScaleCheck):
    kind, order = "vanishing-gradient", 100
    summary = "The first layers get next to no gradient."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        gradients = _gradients(run)
        parts: dict[str, list[Node]] = defaultdict(list)
        for node in run.depth_order:
            if node.name in gradients:
                for path in lineage(node.name):
                    parts[path].append(node)
        found: list[str] = []
        for path in sorted(parts, key=len):
            if path not in run.nodes or any(is_under(path, one) for one in found):
                continue
            if finding := _fading(run, parts[path], gradients, is_whole=path in run.info.models):
                # Past a waiver the parts are judged too, as one of them may fade by itself.
                found += [finding.layer if run.is_waived(self.kind) else path]
                yield finding
        if gradients and not found and run.facts(SwitchedOnGradients):
            quiet = min(gradients, key=lambda name: run.largest("norm", name, "output_grad"))
            if run.largest("norm", quiet, "output_grad") < VANISHING * gradients[quiet]:
                message = "its gradient is small at first, behind a factor or gate that starts shut"
                yield run.note(self.kind, quiet, message)

    def explains(self, pair: Pair) -> bool:
        fades = bool(pair.cause.evidence.get(relations.SIGNAL_FADES))
        if pair.effect_is("collapsed-output"):
            is_sudden = pair.effect.evidence.get(relations.SUDDEN)
            return not (is_sudden and merges_by_itself(pair.effect, pair.cause))
        if pair.effect_is("dead-units"):  # with no signal left, the biases decide
            return fades or pair.is_near
        if pair.effect_is("saturated-units"):
            return fades and pair.is_near
        return pair.has_zero_gradient or pair.rounds_away

    def with_symptoms(self, cause: Finding, symptoms: Sequence[Finding]) -> Finding:
        """A shut gate says more than the layer at which the gradient happens to drop most."""
        if gate := next((one for one in symptoms if one.kind == "saturated-units"), None):
            location = gate.location or cause.location
            cause = replace(cause, hint=f"{gate.message}.", layer=gate.layer, location=location)
        return super().with_symptoms(cause, symptoms)


def _gradients(run: Evidence) -> dict[str, float]:
    """Each output's gradient norm at its best, weighed up where the output itself is large."""
    switched_on = next((fact.norms for fact in run.facts(SwitchedOnGradients)), {})
    gradients = {}
    for node in run.running_order:
        norm = run.largest("norm", node.name, "output_grad")
        if norm > 0 and run.largest("count", node.name, "output") > 1:
            gradients[node.name] = max(norm, switched_on.get(node.name, 0.0))
    return gradients


def _fading(
    run: Evidence, chain: list[Node], gradients: dict[str, float], *, is_whole: bool
) -> Finding | None:
    """A trunk fades when every layer up to some point is starved. A quiet branch is no trunk."""
    if len(chain) < 2:
        return None
    limit = (VANISHING if is_whole else VANISHING_IN_A_PART) * HALF_OPEN ** _gated_cells(run, chain)
    back = max(gradients[node.name] for node in chain[-1 - len(chain) // 4 :])
    if gradients[chain[0].name] > limit * back:
        return None
    weighed = (gradients[n.name] * max(1.0, size_of(run, n.name, "output")) for n in chain)
    levels = list(accumulate(weighed, max))
    starved = [n for n, level in zip(chain, levels, strict=True) if level < limit * back]
    trained = [node for node in starved if run.matrices_of(node)]
    if len(trained) < (1 if is_whole else 3):
        return None
    level = levels[chain.index(trained[0])]
    culprit, is_sudden = steepest(run, chain, [min(one, back) for one in levels])
    shrink = times(back / level)
    if is_sudden and _is_beside(run, culprit, starved):
        hint = "its result is cancelled or shrunk on its way to the loss."
        message = f"its gradient is {shrink} smaller than that of the last layers"
        return run.finding(
            "vanishing-gradient", trained[-1].name, message, hint, ratio=level / back, limit=limit
        )
    sizes = [size_of(run, node.name, "output") for node in chain]
    return run.finding(
        "vanishing-gradient",
        culprit.name,
        f"the gradient shrinks {shrink} through it"
        if is_sudden
        else f"the gradient shrinks {shrink} on its way back to {trained[0].name}",
        "a tiny factor or tiny weights, or an activation that is saturated."
        if is_sudden
        else "weights that start too small, or squashing activations, with no residual or norm.",
        ratio=level / back,
        limit=limit,
        layers=len(trained),
        signal_fades=0
        < min(sizes[len(starved) :] or sizes)
        < FADED * max(sizes[0], size_of(run, chain[0].name, "input")),
    )


def _gated_cells(run: Evidence, chain: list[Node]) -> int:
    """The layers that call both sigmoid and tanh. Those of torch are measured with open gates."""
    calls = {(site.layer, site.function) for site in run.facts(Units)}
    return sum({(node.name, "sigmoid"), (node.name, "tanh")} <= calls for node in chain)


def _is_beside(run: Evidence, node: Node, starved: list[Node]) -> bool:
    """Whether a layer only runs after the starved ones, and reads the batch itself."""
    is_known = any(one.inputs for one in run.running_order)
    return is_known and node.is_leaf and not node.inputs and node not in starved
