"""Walking the autograd graph."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def graph_root(tensor: Tensor) -> Any:
    return tensor if tensor.grad_fn is None else tensor.grad_fn


def leaves_behind(tensor: Tensor, visited: set[Any]) -> Iterator[Tensor]:
    """The leaves that the tensor was computed from, going no further at a `visited` node."""
    waiting: list[Any] = [tensor.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in visited:
            visited.add(node)
            waiting += [behind for behind, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
