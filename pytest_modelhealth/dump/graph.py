"""The data flow between the modules of one record."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from pytest_modelhealth.dump.names import is_under
from pytest_modelhealth.dump.records import Node


class Graph:
    """Edges link leaf modules and modules that own parameters, and look through plain calls.

    A container's neighbours are those of its descendants that lie outside it.
    """

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self._nodes = nodes
        self._modules = [name for name, node in nodes.items() if not node.is_call]
        self._consumers: dict[str, list[str]] = defaultdict(list)
        for source, target in self.edges():
            self._consumers[source].append(target)

    def edges(self) -> list[tuple[str, str]]:
        modules = [self._nodes[name] for name in self._modules]
        # A container that feeds a module has no child to stand for it, so it is linked too.
        sources = {source for module in modules for source in module.inputs}
        return [
            (source, target.name)
            for target in modules
            if target.is_leaf or target.parameters or target.name in sources
            for source in self._known(target.inputs)
        ]

    def producers(self, name: str) -> list[str]:
        if self._nodes[name].is_call:
            return self._known(self._nodes[name].inputs)
        return self._outside(name, {one: self._nodes[one].inputs for one in self._family(name)})

    def consumers(self, name: str) -> list[str]:
        if self._nodes[name].is_call:
            return self._known(self._nodes[name].outputs)
        return self._outside(name, {one: self._consumers[one] for one in self._family(name)})

    def _family(self, name: str) -> list[str]:
        return [one for one in self._modules if is_under(one, name)]

    def _outside(self, name: str, neighbours: Mapping[str, list[str]]) -> list[str]:
        # A leaf that is called in a loop feeds itself, and that edge is real.
        return self._known(
            other
            for others in neighbours.values()
            for other in others
            if other not in neighbours or self._nodes[name].is_leaf
        )

    def _known(self, names: Iterable[str]) -> list[str]:
        return [name for name in dict.fromkeys(names) if name in self._nodes]
