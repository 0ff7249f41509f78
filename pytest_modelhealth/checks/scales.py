"""Signals that grow, and gradients that fade, from layer to layer."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, pairwise

from pytest_modelhealth.checks.evidence import Evidence, times
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import is_under, lineage
from pytest_modelhealth.dump.records import Node

VANISHING = 5e-6  # the gradient at the first layers, over that at the last
VANISHING_IN_A_PART = 1e-6  # the same within one container, such as a branch or a tower
EXPLODING = 300.0  # the size of a layer's output, over that of the data
EXPLODING_BACKWARD = 1e4  # |gradient| x |weight| in the first quarter of the layers, over the last
LARGEST_EMBEDDING = 30.0  # trained tables reach this size, and count as data up to it
FADED = 1e-3


def vanishing(evidence: Evidence) -> Iterator[Finding]:
    gradients = _gradients(evidence)
    parts: dict[str, list[Node]] = defaultdict(list)
    for node in evidence.depth_order:
        if node.name in gradients:
            for path in lineage(node.name):
                parts[path].append(node)
    found: list[str] = []
    for path in sorted(parts, key=len):
        is_whole = path in evidence.run.models
        if path not in evidence.nodes or any(is_under(path, one) for one in found):
            continue
        if finding := _fading(evidence, parts[path], gradients, is_whole=is_whole):
            found.append(path)
            yield finding
    if gradients and not found and evidence.probes("awake_gradients"):
        quiet = min(gradients, key=lambda name: evidence.largest("norm", name, "output_grad"))
        message = "its gradient is small at first, behind a zero-initialised factor or layer scale"
        if evidence.largest("norm", quiet, "output_grad") < VANISHING * gradients[quiet]:
            yield evidence.note("vanishing-gradient", quiet, message)


def _gradients(evidence: Evidence) -> dict[str, float]:
    """Each output's gradient norm at its best, weighed up where the output itself is large."""
    awake: dict[str, float] = next(
        (probe["norms"] for probe in evidence.probes("awake_gradients")), {}
    )
    gradients = {}
    for node in evidence.running_order:
        norm = evidence.largest("norm", node.name, "output_grad")
        if norm > 0 and evidence.largest("count", node.name, "output") > 1:
            gradients[node.name] = max(norm, awake.get(node.name, 0.0))
    return gradients


def _fading(
    evidence: Evidence, chain: list[Node], gradients: dict[str, float], *, is_whole: bool
) -> Finding | None:
    """A trunk fades when every layer up to some point is starved. A quiet branch is no trunk."""
    if len(chain) < 2:
        return None
    limit = VANISHING if is_whole else VANISHING_IN_A_PART
    back = max(gradients[node.name] for node in chain[-1 - len(chain) // 4 :])
    if gradients[chain[0].name] > limit * back:
        return None
    weighed = (gradients[n.name] * max(1.0, _size(evidence, n.name, "output")) for n in chain)
    levels = list(accumulate(weighed, max))
    starved = [n for n, level in zip(chain, levels, strict=True) if level < limit * back]
    trained = [node for node in starved if evidence.matrices_of(node)]
    if len(trained) < (1 if is_whole else 3):
        return None
    level = levels[chain.index(trained[0])]
    culprit, is_sudden = steepest(evidence, chain, [min(one, back) for one in levels])
    shrink = times(back / level)
    if is_sudden and _is_beside(evidence, culprit, starved):
        hint = "its result is cancelled or shrunk on its way to the loss."
        message = f"its gradient is {shrink} smaller than that of the last layers"
        return evidence.finding(
            "vanishing-gradient", trained[-1].name, message, hint, ratio=level / back, limit=limit
        )
    sizes = [_size(evidence, node.name, "output") for node in chain]
    return evidence.finding(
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
        < FADED * max(sizes[0], _size(evidence, chain[0].name, "input")),
    )


def _is_beside(evidence: Evidence, node: Node, starved: list[Node]) -> bool:
    """Whether a layer only runs after the starved ones, and reads the batch itself."""
    is_known = any(one.inputs for one in evidence.running_order)
    return is_known and node.is_leaf and not node.inputs and node not in starved


def exploding(evidence: Evidence) -> Iterator[Finding]:
    for root in evidence.run.models:
        chain = [node for node in evidence.depth_order if node.model == root]
        if finding := _growing_signal(evidence, chain) or _growing_gradient(evidence, chain):
            yield finding


def signal_levels(evidence: Evidence, chain: list[Node]) -> tuple[list[Node], list[float], float]:
    """The layers that gradients pass through, the largest signal so far at each, and the data's."""
    data = [1.0]
    for node in chain:
        is_data = node.name in evidence.run.models or node is chain[0]
        given = evidence.record.tensor_id(node.name, "input")
        if given is not None and "float" in evidence.header.tensors[given].dtype:
            data += [_size(evidence, node.name, "input")] if is_data else []
        elif node.is_leaf and node.parameters:
            data.append(min(_size(evidence, node.name, "output"), LARGEST_EMBEDDING))
    learned = [
        node
        for node in chain
        if evidence.was_measured(node.name, "output_grad")
        and evidence.first("count", node.name, "output") > 1
    ]
    sizes = [_size(evidence, node.name, "output") for node in learned]
    return learned, list(accumulate(sizes, max, initial=max(data)))[1:], max(data)


def _growing_signal(evidence: Evidence, chain: list[Node]) -> Finding | None:
    learned, levels, data = signal_levels(evidence, chain)
    if not learned or levels[-1] < EXPLODING * data:
        return None
    culprit, is_sudden = steepest(evidence, learned, levels, start=data)
    peak, growth = learned[levels.index(levels[-1])].name, times(levels[-1] / data)
    return evidence.finding(
        "exploding",
        culprit.name,
        f"the signal grows {growth} from here, to {levels[-1]:.3g} in {peak or 'the output'}",
        "weights or a factor that are far too large."
        if is_sudden
        else "weights that start without fan-in scaling, or a residual that is added twice.",
        growth=levels[-1] / data,
        limit=EXPLODING,
    )


def _growing_gradient(evidence: Evidence, chain: list[Node]) -> Finding | None:
    def sensitivity(node: Node) -> float:
        return max(
            evidence.largest("norm", one.name, "weight") * evidence.first("norm", one.name, "grad")
            for one in evidence.matrices_of(node)
        )

    layers = [node for node in chain if evidence.matrices_of(node) and sensitivity(node) > 0]
    if len(layers) < 2:
        return None
    sizes, quarter = [sensitivity(node) for node in layers], 1 + len(layers) // 4
    front, back = max(sizes[:quarter]), max(sizes[-quarter:])
    if front < EXPLODING_BACKWARD * back or front < EXPLODING:
        return None
    backwards = [n for n in reversed(chain) if evidence.first("norm", n.name, "output_grad") > 0]
    levels = list(
        accumulate((evidence.first("norm", n.name, "output_grad") for n in backwards), max)
    )
    jumps = [later / earlier for earlier, later in pairwise(levels)]
    return evidence.finding(
        "exploding",
        backwards[jumps.index(max(jumps))].name if jumps else layers[0].name,
        f"the gradient grows {times(front / back)} on its way back to {layers[0].name}",
        "a deep stack of normalised layers with no residual, or a division by a tiny number.",
        growth=front / back,
        limit=EXPLODING_BACKWARD,
        backward=1,
    )


def steepest(
    evidence: Evidence, chain: list[Node], levels: list[float], start: float | None = None
) -> tuple[Node, bool]:
    """The layer at which the levels start to rise, and whether it makes most of the rise."""
    logs = [math.log(level) for level in (start or levels[0], *levels)]
    rises = [after - before for before, after in pairwise(logs)]
    largest = max(rises)
    is_sudden = largest > 0.6 * (logs[-1] - logs[0])
    steep = [
        n for n, rise in zip(chain, rises, strict=True) if rise >= largest / (1 if is_sudden else 2)
    ]
    node = steep[0]
    is_passive = (node.is_leaf and not node.parameters) or node.name in evidence.run.models
    if not is_sudden and is_passive:  # the weights are what one can mend
        before = reversed(chain[: chain.index(node)])
        node = next((one for one in before if evidence.matrices_of(one)), node)
    if is_sudden and node.glued and _is_neutral(evidence, node):
        caller = evidence.caller_of(node)
        node = node if caller.name in evidence.run.models else caller
    return node, is_sudden


def _is_neutral(evidence: Evidence, node: Node) -> bool:
    """Whether a layer leaves the size of its input about as it was."""
    given, output = (_size(evidence, node.name, role) for role in ("input", "output"))
    return output < 10 * given and (given < 10 * output or given < FADED)


def _size(evidence: Evidence, name: str, role: str) -> float:
    """The mean magnitude in the first step, which a trained model's few huge values barely move."""
    size, low, high = (evidence.first(one, name, role) for one in ("abs_mean", "min", "max"))
    if low < -9e3 and abs(high) < -low / 100:  # a mask
        size = abs(high)
    return size if math.isfinite(size) else 0.0
