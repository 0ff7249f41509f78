"""Which outputs of a weight nothing reads, told from the autograd graph alone.

Only a split or a slice counts as dropping them. So no data can be the reason: a lookup, a mask, a
router or a dead unit reads all that it is given.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.torch.graphs import touched
from pytest_modelhealth.adapters.torch.layout import Weight
from pytest_modelhealth.checks.kinds.no_gradient.unread_units import UnreadUnits

LEAST_SHARE = 1 / 16  # of a weight's units
_MOST_STEPS = 12  # from a product to the slice
_DROPPING = frozenset("Split SplitWithSizes UnsafeSplit Slice Select Unbind".split())
_RELAYING = frozenset("T Transpose Permute ToCopy Expand View UnsafeView Clone".split())
_RESHAPING = _RELAYING | frozenset("ReshapeAlias Squeeze Unsqueeze Alias Repeat Cat Stack".split())
_POINTWISE = frozenset("Add Sub Mul Div Neg Relu Gelu Silu Tanh Sigmoid NativeDropout".split())
# By the place of the weight among a product's operands: the result's axis of its units.
_UNIT_AXES = {
    ("Addmm", 2): -1,
    ("Mm", 1): -1,
    ("Bmm", 1): -1,
    ("Convolution", 1): 1,
}


class Graph:
    """The nodes behind some roots, each with its readers: (node, its operand, our output)."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.roots = {root for root in roots if not isinstance(root, Tensor)}
        self.readers: dict[Any, list[tuple[Any, int, int]]] = defaultdict(list)
        self.nodes = list(self.roots)
        for node in self.nodes:
            for operand, (source, output) in enumerate(node.next_functions):
                if source is not None:
                    if source not in self.readers and source not in self.roots:
                        self.nodes.append(touched(source))
                    self.readers[source].append((node, operand, output))


def unread_units(graph: Graph, weights: list[Weight]) -> Iterator[UnreadUnits]:
    leaves = {id(node.variable): node for node in graph.nodes if hasattr(node, "variable")}
    for weight in weights:
        products = list(_products(graph, leaves.get(id(weight.tensor))))
        masks = [_read_units(graph, node, axis) for node, axis in products]
        read = [m for m in masks if m is not None and len(m) in weight.tensor.shape[:2]]
        if read and len(read) == len(masks) and len({len(mask) for mask in read}) == 1:
            unread = (~torch.stack(read).any(0)).nonzero().flatten().tolist()
            if LEAST_SHARE * len(read[0]) <= len(unread) < len(read[0]):
                yield UnreadUnits(
                    parameter=weight.name,
                    units=len(read[0]),
                    unread=len(unread),
                    first=unread[0],
                    last=unread[-1],
                    is_head=not _feeds_a_product(graph, [node for node, _ in products]),
                )


def _kind(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def _products(graph: Graph, node: Any) -> Iterator[tuple[Any, int | None]]:
    """Each use of a weight, with the axis of its units if it is used whole in a product."""
    for reader, operand, _ in graph.readers.get(node, ()):
        if _kind(reader) in _RELAYING:
            yield from _products(graph, reader)
        else:
            yield reader, _UNIT_AXES.get((_kind(reader), operand))


def _read_units(graph: Graph, product: Any, axis: int | None) -> Tensor | None:
    if axis is None or (read := _Reading(graph).of(product, _MOST_STEPS)) is None:
        return None
    return read[0].movedim(axis, 0).flatten(1).any(1)


class _Reading:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[Any, list[Tensor] | None] = {}

    def of(self, node: Any, steps: int) -> list[Tensor] | None:
        """For each output of a node, where it is read. None for everywhere."""
        if node not in self._known:
            self._known[node] = self._find(node, steps) if steps else None
        return self._known[node]

    def _find(self, node: Any, steps: int) -> list[Tensor] | None:
        if node in self._graph.roots:
            return None
        parts: list[tuple[int, Tensor | None]] = []
        for reader, operand, output in self._graph.readers[node]:
            read = self._through(reader, operand, steps - 1)
            if read is None and _kind(node) not in _DROPPING:
                return None
            parts.append((output, read))
        masks = [_filled(form, 0) for form in private.input_forms(node)]
        for output, read in parts:
            masks[output] += read if read is not None and read.shape == masks[output].shape else 1
        return masks

    def _through(self, reader: Any, operand: int, steps: int) -> Tensor | None:
        kind = _kind(reader)
        if kind not in _DROPPING and kind not in _RESHAPING and kind not in _POINTWISE:
            return None
        read = self.of(reader, steps)
        if read is None and kind in _DROPPING:
            read = [_filled(form, 1) for form in private.input_forms(reader)]
        if read is None or kind in _POINTWISE:
            return read[0] if read else None
        sent = reader(*read)  # such a node saves no tensor, so it outlives the backward pass
        return (sent if isinstance(sent, Tensor) else sent[operand]).real.float().cpu()


def _filled(form: Any, value: float) -> Tensor:
    return torch.full(form.shape, value, dtype=torch.float32)


def _feeds_a_product(graph: Graph, nodes: list[Any]) -> bool:
    waiting, seen = list(nodes), set(nodes)
    while waiting:
        new = {reader for reader, _, _ in graph.readers.get(waiting.pop(), ())} - seen
        if any(_kind(node) in ("Addmm", "Mm", "Convolution") for node in new):
            return True
        seen |= new
        waiting += new
    return False
