"""The nodes and tensors that a `DumpAnalyzer` hands out: light views of one rank's record."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from numpy.typing import NDArray

from pytest_modelhealth.dump.arguments import Numbers, among, numbers
from pytest_modelhealth.dump.names import ACTIVATIONS, is_under, lineage, parent_of, tensor_name
from pytest_modelhealth.dump.records import Node, Record, Tensor
from pytest_modelhealth.dump.statistics import COUNT, Rows, empty_rows, statistic
from pytest_modelhealth.errors import ModelHealthError

_MEGABYTE = 2**20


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


class RankView:
    """One record, with what its nodes and tensors share."""

    def __init__(self, record: Record, mem_limit: int | None = None) -> None:
        self.record, self.mem_limit = record, mem_limit
        # A rule reads a step and the one before it.
        self._rows = lru_cache(2)(self._read_rows)

    @property
    def rank(self) -> int:
        return self.record.header.run.rank

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.record.nodes_with_flow())

    def steps(self) -> list[int]:
        return self.record.store.steps()

    def node(self, name: str) -> DumpNode:
        return DumpNode(self, name)

    def node_of(self, tensor: Tensor) -> DumpNode:
        """The module or call that the tensor belongs to."""
        if tensor.role in ACTIVATIONS:
            return self.node(tensor.owner)
        nodes = self.record.header.nodes
        return self.node(next((p for p in lineage(parent_of(tensor.owner)) if p in nodes), ""))

    def names_of(self, tensor: Tensor) -> list[str]:
        """A tied parameter or a shared module answers to each of its paths."""
        header = self.record.header
        owner = (header.nodes if tensor.role in ACTIVATIONS else header.parameters).get(
            tensor.owner
        )
        paths = [tensor.owner, *(owner.aliases if owner else ())]
        return [tensor_name(path, tensor.role) for path in paths]

    def tensors(self, names: dict[int, str], step: int) -> list[DumpTensor]:
        """Those of the named tensor ids that were measured in the step."""
        rows = self._rows(step, len(self.record.header.tensors))
        return [
            DumpTensor(self, index, step, name, rows[index].copy())
            for index, name in names.items()
            if rows[index, COUNT] > 0
        ]

    def find(self, owner: str, role: str, slot: int, step: int) -> DumpTensor | None:
        index = self.record.tensor_id(owner, role, slot)
        if index is None:
            return None
        return next(iter(self.tensors({index: tensor_name(owner, role)}, step)), None)

    def _read_rows(self, step: int, tensors: int) -> Rows:
        """`tensors` is in the cache's key, because the header of a live record grows."""
        try:
            return self.record.step(step).rows
        except KeyError:  # the step was not recorded
            return empty_rows(tensors)


@dataclass(frozen=True, repr=False)
class DumpNode:
    """A module, or a plain call such as `blocks.0.softmax()`, on one rank. The root is ""."""

    _view: RankView
    name: str

    @property
    def _about(self) -> Node:
        return self._view.record.header.nodes.get(self.name) or Node(self.name)

    @property
    def rank(self) -> int:
        return self._view.rank

    @property
    def is_call(self) -> bool:
        return self._about.is_call

    @property
    def class_name(self) -> str:
        return self._about.class_name

    @property
    def graph_name(self) -> str:
        """Its model's path, or for the root model its class name."""
        model = self._about.model
        return model or self._view.record.header.run.models.get(model, "model")

    @property
    def root_graph_id(self) -> int:
        models = list(self._view.record.header.run.models)
        return models.index(self._about.model) if self._about.model in models else 0

    @property
    def stack(self) -> list[str]:
        """Where it was first called, then where its `forward` is: "file.py:line", and the code."""
        sources = self._view.record.header.sources
        places = dict.fromkeys(filter(None, [self._about.location, self._about.definition]))
        return [f"{place}  {sources.get(place, '')}".rstrip() for place in places]

    def get_input_tensors(
        self, iterations: Numbers = None, slots: Numbers = None
    ) -> list[DumpTensor]:
        return self._tensors("input", iterations, slots)

    def get_output_tensors(
        self, iterations: Numbers = None, slots: Numbers = None
    ) -> list[DumpTensor]:
        return self._tensors("output", iterations, slots)

    def _tensors(self, role: str, iterations: Numbers, slots: Numbers) -> list[DumpTensor]:
        wanted = numbers("slots", slots)
        names = {
            index: tensor.name
            for index, tensor in enumerate(self._view.record.header.tensors)
            if (tensor.owner, tensor.role) == (self.name, role)
            and (wanted is None or tensor.slot in wanted)
        }
        steps = among("iterations", iterations, self._view.steps())
        return [tensor for step in steps for tensor in self._view.tensors(names, step)]

    def __repr__(self) -> str:
        return f"<node {self.name!r} {self.class_name or 'call'}, rank {self.rank}>"


@dataclass(frozen=True, repr=False, slots=True)
class DumpTensor:
    """One tensor in one step on one rank. It holds its statistics; its values load on request."""

    _view: RankView
    _id: int
    iteration: int
    name: str = field(compare=False)
    _row: Rows = field(compare=False)

    @property
    def _about(self) -> Tensor:
        return self._view.record.header.tensors[self._id]

    @property
    def node(self) -> DumpNode:
        return self._view.node_of(self._about)

    @property
    def rank(self) -> int:
        return self._view.rank

    @property
    def slot(self) -> int:
        return self._about.slot

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape it had when it was first recorded."""
        return self._about.shape

    @property
    def dtype(self) -> str:
        return self._about.dtype

    def stat(self, name: str) -> float:
        """A recorded statistic, such as "abs_mean" or "nan_count". It needs no kept values."""
        return float(statistic(name, self._row))

    def value(self) -> NDArray[Any] | None:
        """The full values, or None if they were not kept."""
        if self._exceeds_memory_limit():
            raise ModelHealthError(
                f"{self.name} is larger than mem_limit={self._view.mem_limit} MB. Raise the limit."
            )
        value = self._view.record.store.value(self._id, self.iteration)
        return None if value is None else value.copy()

    def _is_kept(self) -> bool:
        """Whether `value()` gives an array."""
        return not self._exceeds_memory_limit() and self.value() is not None

    def _exceeds_memory_limit(self) -> bool:
        # Rules compute in float64.
        limit = self._view.mem_limit
        return limit is not None and 8 * self.stat("count") > limit * _MEGABYTE

    def _earlier(self, role: str | None = None) -> DumpTensor | None:
        """This tensor, or another role of its owner, in the step before."""
        about = self._about
        return self._view.find(about.owner, role or about.role, about.slot, self.iteration - 1)

    def _causes(self) -> list[DumpTensor]:
        """What went into this output: its node's inputs, and the weights under that node."""
        node = self._about.owner
        names = {
            index: tensor.name
            for index, tensor in enumerate(self._view.record.header.tensors)
            if (tensor.role == "input" and tensor.owner == node)
            or (tensor.role == "weight" and _any_under(self._view.names_of(tensor), node))
        }
        return self._view.tensors(names, self.iteration)

    def __repr__(self) -> str:
        return (
            f"<tensor {self.name} {self.dtype}{list(self.shape)}, slot {self.slot}, "
            f"iteration {self.iteration}, rank {self.rank}>"
        )


def _any_under(paths: Iterable[str], ancestor: str) -> bool:
    return any(is_under(path, ancestor) for path in paths)
