"""Signals or gradients that grow, from layer to layer or from step to step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

from pytest_modelhealth.checks.check import Check, ScaleCheck
from pytest_modelhealth.checks.evidence import Evidence, times
from pytest_modelhealth.checks.relations import OF_TRAINING, OF_UNITS, Pair
from pytest_modelhealth.checks.signals import (
    signal_levels,
    size_of,
    steepest,
)
from pytest_modelhealth.dump.facts import Fact
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.records import Node

KIND = "exploding"
EXPLODING = 300.0  # the size of a layer's output, over that of the data
EXPLODING_BACKWARD = 1e4  # |gradient| x |weight| in the first quarter of the layers, over the last
# The limit for a gradient that has settled by the second step, as after a start from the data.
SPIKE, SETTLED = 1e6, 30.0
LARGE = 10.0  # a signal this size can shut the units that it meets


@dataclass(frozen=True, kw_only=True)
class StaleGradient(Fact):
    """An optimizer of the user's loop whose gradients were never cleared."""

    table = "uncleared"
    optimizer: int
    location: str | None


class Exploding(ScaleCheck):
    kind, order = KIND, 70
    summary = "A signal or a gradient grows far beyond the size of the data."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        for root in run.info.models:
            chain = [node for node in run.depth_order if node.model == root]
            if finding := _growing_signal(run, chain):
                yield finding
                yield from _further_explosions(run, chain) if run.is_waived(KIND) else ()
            elif finding := _growing_gradient(run, chain):
                yield finding

    def explains(self, pair: Pair) -> bool:
        if pair.cause.layer == "optimizer":
            return pair.effect_is(*OF_TRAINING) or pair.breaks_later
        if pair.effect_is(*OF_UNITS):
            sizes = (size_of(pair.run, pair.effect.layer, role) for role in ("input", "output"))
            return pair.is_near or (pair.is_after and max(sizes) > LARGE)
        if pair.effect_is("collapsed-output"):
            return pair.is_after or pair.is_near
        follows = pair.effect_is("vanishing-gradient", *OF_TRAINING)
        return follows or pair.breaks_later or pair.has_zero_gradient or pair.rounds_away


class NeverCleared(Check):
    kind, order = KIND, 71
    summary = "Your loop never calls `zero_grad()`, so gradients add up."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        for fact in run.facts(StaleGradient):
            yield run.finding(
                KIND,
                "optimizer",
                "each step's gradients are added to those of all earlier steps",
                "the loop never calls this optimizer's zero_grad().",
                step=run.indices[:2][-1],
                location=fact.location,
                optimizer=fact.optimizer,
            )


def _growing_signal(run: Evidence, chain: list[Node]) -> Finding | None:
    learned, levels, data = signal_levels(run, chain)
    if not learned or levels[-1] < EXPLODING * data:
        return None
    culprit, is_sudden = steepest(run, learned, levels, start=data)
    peak, growth = learned[levels.index(levels[-1])].name, times(levels[-1] / data)
    return run.finding(
        "exploding",
        culprit.name,
        f"the signal grows {growth} from here, to {levels[-1]:.3g} in {peak or 'the output'}",
        "weights or a factor that are far too large."
        if is_sudden
        else "weights that start without fan-in scaling, or a residual that is added twice.",
        growth=levels[-1] / data,
        limit=EXPLODING,
    )


def _further_explosions(run: Evidence, chain: list[Node]) -> Iterator[Finding]:
    """Each time that the signal is back at the data's size, the layers from there on start anew."""
    learned, _, data = signal_levels(run, chain)
    leaves, parts = [node for node in learned if node.is_leaf], list[list[Node]]()
    has_exploded = False
    for node in leaves:
        if has_exploded and size_of(run, node.name, "input") < LARGE * data:
            has_exploded = False
            parts.append([])
        has_exploded |= size_of(run, node.name, "output") >= EXPLODING * data
        for part in parts[-1:]:
            part.append(node)
    return filter(None, (_growing_signal(run, part) for part in parts))


def _growing_gradient(run: Evidence, chain: list[Node]) -> Finding | None:
    def sensitivity(node: Node, step: int = 0) -> float:
        return max(
            run.largest("norm", one.name, "weight") * run.series("norm", one.name, "grad")[step]
            for one in run.matrices_of(node)
        )

    layers = [node for node in chain if run.matrices_of(node) and sensitivity(node) > 0]
    if len(layers) < 2:
        return None
    sizes, quarter = [sensitivity(node) for node in layers], 1 + len(layers) // 4
    front, back = max(sizes[:quarter]), max(sizes[-quarter:])
    then = max(sensitivity(node, min(1, len(run.early) - 1)) for node in layers[:quarter])
    limit = SPIKE if then < SETTLED * back else EXPLODING_BACKWARD
    if front < limit * back or front < EXPLODING:
        return None
    backwards = [n for n in reversed(chain) if run.first("norm", n.name, "output_grad") > 0]
    levels = list(accumulate((run.first("norm", n.name, "output_grad") for n in backwards), max))
    jumps = [later / earlier for earlier, later in pairwise(levels)]
    return run.finding(
        "exploding",
        backwards[jumps.index(max(jumps))].name if jumps else layers[0].name,
        f"the gradient grows {times(front / back)} on its way back to {layers[0].name}",
        "a deep stack of normalised layers with no residual, or a division by a tiny number.",
        growth=front / back,
        limit=limit,
        backward=1,
    )
