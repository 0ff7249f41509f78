"""A first loss far above chance."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from pytest_modelhealth.backends.probing import chance_level
from pytest_modelhealth.checks.evidence import Evidence, skip, times
from pytest_modelhealth.checks.scales import signal_levels, steepest
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.records import Node

OVER_CHANCE = 3.0  # cross-entropy over ln(classes)
OVER_TARGETS = 25.0  # squared error over the targets' mean square, or over 1 if that is more
ALIGNED = 2.5  # a head's output over what unrelated weights of its size would give
FEWEST_ROWS = 4
MARGIN, LARGEST_MARGIN = 1.5, 200.0  # in standard deviations of the logits, and in their units


def check(evidence: Evidence) -> Iterator[Finding]:
    kind = "initial-loss"
    calls = [call for call in evidence.probes("losses") if chance_level(call) and call["sources"]]
    if evidence.indices[0] != 0:
        yield skip(kind, "the first step was not recorded")
    elif not calls:
        yield skip(kind, "the loss is of no form whose chance level is known")
    for call in calls if evidence.indices[0] == 0 else ():
        chance = chance_level(call) or 1.0
        ratio, limit = call["value"] / chance, OVER_CHANCE if "chance" in call else OVER_TARGETS
        if not limit < ratio < math.inf:
            continue
        message = (
            f"the first loss is {call['value']:.3g}, {times(ratio)} a blind guess's {chance:.3g}"
        )
        head = _head(evidence, call)
        if call["rows"] < FEWEST_ROWS and ratio < 3 * limit:
            yield skip(kind, f"{call['rows']} targets are too few")
        elif head and _is_trained(evidence, head):
            yield evidence.note(
                kind, head.name, f"{message}, as from a trained or scaled head on new targets"
            )
        elif (
            call.get("handicap", 0) > MARGIN and call["min"] > -LARGEST_MARGIN and call["rows"] > 7
        ):
            yield evidence.note(kind, "loss", f"{message}, as a margin holds the right class back")
        elif "chance" not in call and "targets" in evidence.run.inferred:
            yield evidence.note(kind, "loss", f"{message}, but the targets are made up")
        else:
            hint = "the output starts too large: scale down the last layer's weights, or its input."
            layer = _culprit(evidence, head) if head else "loss"
            yield evidence.finding(kind, layer, message, hint, ratio=ratio, limit=limit)
            return


def _head(evidence: Evidence, call: dict[str, Any]) -> Node | None:
    """The last layer with a matrix on the way to this loss."""
    sources = [evidence.nodes[name] for name in call["sources"] if name in evidence.nodes]
    last = max((node.left or 0 for node in sources), default=-1)
    before = (node for node in reversed(evidence.running_order) if (node.left or 0) <= last)
    parameters = evidence.header.parameters
    return next(
        (n for n in before if any(len(parameters[p].shape) > 1 for p in n.parameters)), None
    )


def _is_trained(evidence: Evidence, head: Node) -> bool:
    """Trained weights line up with their input, so small ones give a large, confident output."""
    parameters = [evidence.header.parameters[name] for name in head.parameters]
    matrix = next(one for one in parameters if len(one.shape) > 1)
    weights, mean = (evidence.first(name, matrix.name, "weight") for name in ("rms", "mean"))
    gain = weights * math.sqrt(math.prod(matrix.shape[1:]))
    biases = [
        evidence.first("rms", one.name, "weight") for one in parameters if len(one.shape) == 1
    ]
    by_chance = math.hypot(gain * evidence.first("rms", head.name, "input"), *biases)
    return (
        abs(mean) < weights / 2 and evidence.first("rms", head.name, "output") > ALIGNED * by_chance
    )


def _culprit(evidence: Evidence, head: Node) -> str:
    """The head, unless the signal is made large before it or after it."""
    given, output = (evidence.first("rms", head.name, role) for role in ("input", "output"))
    chain = [node for node in evidence.depth_order if node.model == head.model]
    learned, levels, data = signal_levels(evidence, chain)
    if output > 2.5 * given or not learned or levels[-1] < 2.5 * data:
        return head.name
    return steepest(evidence, learned, levels, start=data)[0].name or head.name
