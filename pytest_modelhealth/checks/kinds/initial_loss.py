"""A first loss far above chance."""

from __future__ import annotations

import math
from collections.abc import Iterator

from pytest_modelhealth.checks.check import ScaleCheck
from pytest_modelhealth.checks.evidence import Evidence, skip, times
from pytest_modelhealth.checks.relations import Pair
from pytest_modelhealth.checks.signals import (
    signal_levels,
    steepest,
)
from pytest_modelhealth.dump.facts import LossCall
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.records import Node

OVER_CHANCE = 3.0  # cross-entropy over ln(classes)
OVER_TARGETS = 25.0  # squared error over the targets' mean square, or over 1 if that is more
ALIGNED = 2.5  # a head's output over what unrelated weights of its size would give
NEAR_MISS = 1.6  # of the limit; up to here a high start is harmless if it does not last
FEWEST_ROWS = 4
MARGIN, LARGEST_MARGIN = 1.5, 200.0  # in standard deviations of the logits, and in their units


class InitialLoss(ScaleCheck):
    kind, order, needs = "initial-loss", 130, (LossCall,)
    summary = "The first loss is far above that of a blind guess."

    def why_not(self, run: Evidence) -> str | None:
        if reason := super().why_not(run):
            return reason
        return "the first step was not recorded" if run.indices[0] else None

    def judge(self, run: Evidence) -> Iterator[Finding]:
        calls = [one for one in run.facts(LossCall) if one.over_chance is not None and one.sources]
        if not calls:
            yield skip(self.kind, "the loss is of no form whose chance level is known")
        blamed: set[str] = set()
        if len(run.early[0].losses) > 1:  # a generator's loss is read after its critic has learned
            calls[1:] = [one for one in calls[1:] if not one.function.startswith("binary")]
        for result in filter(None, (self._of_call(run, call) for call in calls)):
            if result.level != "finding":
                yield result
            elif result.layer not in blamed and (not blamed or run.is_waived(self.kind)):
                blamed.add(result.layer)
                yield result

    def _of_call(self, run: Evidence, call: LossCall) -> Finding | None:
        ratio, limit = call.over_chance or 0.0, OVER_CHANCE if call.chance else OVER_TARGETS
        if not limit < ratio < math.inf:
            return None
        if call.rows < FEWEST_ROWS and ratio < 3 * limit:
            return skip(self.kind, f"{call.rows} targets are too few")
        blind = f"a blind guess's {call.chance_level:.3g}"
        message, head = (
            f"the first loss is {call.value:.3g}, {times(ratio)} {blind}",
            _head(run, call),
        )
        if head and _is_trained(run, head):
            why = "as from a trained or scaled head on new targets"
            return run.note(self.kind, head.name, f"{message}, {why}")
        if head and _is_scaled_by_fan_out(run, head):
            why = "as a head that is scaled by its fan-out starts large with few classes"
            return run.note(self.kind, head.name, f"{message}, {why}")
        if ratio < NEAR_MISS * limit and _has_halved(run):
            return run.note(self.kind, "loss", f"{message}, but the first steps undo that")
        if call.handicap > MARGIN and (call.min or 0) > -LARGEST_MARGIN and call.rows > 7:
            return run.note(self.kind, "loss", f"{message}, as a margin holds the right class back")
        if call.chance is None and "targets" in run.info.inferred:
            return run.note(self.kind, "loss", f"{message}, but the targets are made up")
        hint = "the output starts too large: scale down the last layer's weights, or its input."
        layer = _culprit(run, head) if head else "loss"
        return run.finding(self.kind, layer, message, hint, ratio=ratio, limit=limit)

    def explains(self, pair: Pair) -> bool:
        sharpens = pair.effect_is("saturated-units") and pair.is_after
        return sharpens or pair.effect_is("unstable-step")


def _head(run: Evidence, call: LossCall) -> Node | None:
    """The last layer with a matrix on the way to this loss."""
    sources = [run.nodes[name] for name in call.sources if name in run.nodes]
    last = max((node.left or 0 for node in sources), default=-1)
    before = (node for node in reversed(run.running_order) if (node.left or 0) <= last)
    parameters = run.header.parameters
    return next(
        (n for n in before if any(len(parameters[p].shape) > 1 for p in n.parameters)), None
    )


def _is_trained(run: Evidence, head: Node) -> bool:
    """Trained weights line up with their input, so small ones give a large, confident output."""
    parameters = [run.header.parameters[name] for name in head.parameters]
    matrix = next(one for one in parameters if len(one.shape) > 1)
    weights, mean = (run.first(name, matrix.name, "weight") for name in ("rms", "mean"))
    gain = weights * math.sqrt(math.prod(matrix.shape[1:]))
    biases = [run.first("rms", one.name, "weight") for one in parameters if len(one.shape) == 1]
    by_chance = math.hypot(gain * run.first("rms", head.name, "input"), *biases)
    return abs(mean) < weights / 2 and run.first("rms", head.name, "output") > ALIGNED * by_chance


def _is_scaled_by_fan_out(run: Evidence, head: Node) -> bool:
    """The rules of the image models, which are small only with about as many classes as inputs."""
    for matrix in run.matrices_of(head):
        classes, inputs, *kernel = matrix.shape
        rms, bound = (run.first(name, matrix.name, "weight") for name in ("rms", "abs_max"))
        is_kaiming = bool(kernel) and math.isclose(
            rms**2 * classes * math.prod(kernel), 2, rel_tol=0.15
        )
        is_uniform = any(math.isclose(bound**2 * classes, one, rel_tol=0.03) for one in (1, 3))
        if inputs > 4 * classes and (is_kaiming or is_uniform):
            return True
    return False


def _has_halved(run: Evidence) -> bool:
    first, *later = (sum(step.losses.values()) for step in run.early[:3])
    return any(0 <= loss < first / 2 for loss in later)


def _culprit(run: Evidence, head: Node) -> str:
    """The head, unless the signal is made large before it or after it."""
    given, output = (run.first("rms", head.name, role) for role in ("input", "output"))
    chain = [node for node in run.depth_order if node.model == head.model]
    learned, levels, data = signal_levels(run, chain)
    if output > 2.5 * given or not learned or levels[-1] < 2.5 * data:
        return head.name
    return steepest(run, learned, levels, start=data)[0].name or head.name
