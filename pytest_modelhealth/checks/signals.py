"""Where along the layers a signal or a gradient changes its size, for the checks of scale."""

from __future__ import annotations

import math
from itertools import accumulate, pairwise

from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.dump.facts import Units
from pytest_modelhealth.dump.names import is_under
from pytest_modelhealth.dump.records import Node

LARGEST_EMBEDDING = 30.0  # trained tables reach this size, and count as data up to it
FADED = 1e-3


def signal_levels(run: Evidence, chain: list[Node]) -> tuple[list[Node], list[float], float]:
    """The layers that gradients pass through, the largest signal so far at each, and the data's."""
    data = [1.0]
    for node in chain:
        is_data = node.name in run.info.models or node is chain[0]
        given = run.record.tensor_id(node.name, "input")
        if given is not None and "float" in run.header.tensors[given].dtype:
            data += [size_of(run, node.name, "input")] if is_data else []
        elif node.is_leaf and node.parameters:
            data.append(min(size_of(run, node.name, "output"), LARGEST_EMBEDDING))
    learned = [
        node
        for node in chain
        if run.was_measured(node.name, "output_grad")
        and run.first("count", node.name, "output") > 1
    ]
    sizes = [size_of(run, node.name, "output") for node in learned]
    return learned, list(accumulate(sizes, max, initial=max(data)))[1:], max(data)


def steepest(
    run: Evidence, chain: list[Node], levels: list[float], start: float | None = None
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
    is_passive = (node.is_leaf and not node.parameters) or node.name in run.info.models
    if not is_sudden and is_passive:  # the weights are what one can mend
        before = reversed(chain[: chain.index(node)])
        node = next((one for one in before if run.matrices_of(one)), node)
    if is_sudden and node.glued and _is_neutral(run, node):
        caller = run.caller_of(node)
        node = node if caller.name in run.info.models else caller
    return node, is_sudden


def _is_neutral(run: Evidence, node: Node) -> bool:
    """Whether a layer leaves the size of its input about as it was."""
    given, output = (size_of(run, node.name, role) for role in ("input", "output"))
    return output < 10 * given and (given < 10 * output or given < FADED)


def size_of(run: Evidence, name: str, role: str) -> float:
    """The mean magnitude in the first step, which a trained model's few huge values barely move."""
    size, low, high = (run.first(one, name, role) for one in ("abs_mean", "min", "max"))
    if low < -9e3 and abs(high) < -low / 100:  # a mask
        size = abs(high)
    return size if math.isfinite(size) else 0.0


def activation_layer(run: Evidence, site: Units) -> str:
    """The activation's own module. For a plain call, the layer that feeds it, if there is one."""
    node, sources = run.nodes.get(site.layer), site.sources
    if node and not node.is_leaf and len(sources) == 1 and is_under(sources[0], site.layer):
        return sources[0]
    return site.layer
