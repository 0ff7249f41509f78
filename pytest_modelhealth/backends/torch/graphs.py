"""Walking the autograd graph, and keeping a deep one safe to free."""

from __future__ import annotations

import random
import threading
from collections.abc import Iterator
from typing import Any, ClassVar

from torch import Tensor

_draw = random.Random(0).random  # a fixed interval could fall in step with a recurrence
_SHARE_OF_BREAKS = 1 / 64


class _Break:
    """Holds a node's inputs until the node is gone, and then lets them go from a loop."""

    _waiting: ClassVar[list[Any]] = []
    _freeing = threading.Lock()

    def __init__(self, inputs: Any) -> None:
        self._inputs = inputs

    def __del__(self) -> None:
        self._waiting.append(vars(self).pop("_inputs"))
        if self._freeing.acquire(blocking=False):
            try:
                while self._waiting:
                    self._waiting.pop()
            finally:
                self._freeing.release()


def touched(node: Any) -> Any:
    """Pass every graph node that we fetch through here.

    Torch frees a graph in a loop, but recurses at each node that Python has seen, which overflows
    the stack in a long recurrence. So some of those nodes get a break in the recursion.
    """
    if _draw() < _SHARE_OF_BREAKS and node is not None:
        node.metadata.setdefault("modelhealth", _Break(node.next_functions))
    return node


def graph_root(tensor: Tensor) -> Any:
    node = tensor.grad_fn
    return tensor if node is None else touched(node)


def leaves_behind(tensor: Tensor, visited: set[Any]) -> Iterator[Tensor]:
    """The leaves that the tensor was computed from, going no further at a `visited` node."""
    waiting: list[Any] = [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in visited:
            visited.add(touched(node))
            waiting += [behind for behind, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
