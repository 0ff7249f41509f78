"""What one rank recorded: a header of plain data, and a store of statistics and values."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pytest_modelhealth.dump.names import ACTIVATIONS, tensor_name
from pytest_modelhealth.dump.statistics import Rows, empty_rows, pool
from pytest_modelhealth.errors import ModelHealthError


@dataclass
class Run:
    """How the run was made."""

    backend: str = "torch"
    version: str = ""  # of the framework
    device: str = "cpu"  # the one really used
    requested_device: str = "cpu"
    precision: str = "fp32"
    seed: int | None = None
    rank: int = 0
    world_size: int = 1
    models: dict[str, str] = field(default_factory=dict)  # root path -> class name
    input_shapes: list[list[int]] = field(default_factory=list)
    reinitialised: bool = False  # the seed drew the weights: false for an instance
    same_batch: bool = False  # every step saw one batch
    default_optimizer: bool = False
    scheduled: bool = False  # a scheduler drives the learning rate
    inferred: dict[str, str] = field(default_factory=dict)  # option -> what was assumed
    checks: list[str] | None = None  # the kinds asked for; None: all
    allow: list[dict[str, Any]] = field(default_factory=list)  # kind, layers (globs), reason


@dataclass
class Node:
    """A module, or a plain call such as `blocks.0.softmax()`."""

    name: str
    classes: list[str] = field(default_factory=list)  # `class_id` of its class, then of the bases
    model: str = ""  # the root path of its model
    is_call: bool = False
    is_leaf: bool = True
    aliases: list[str] = field(default_factory=list)  # further paths of a shared module
    parameters: list[str] = field(default_factory=list)  # those it owns itself, by `Parameter.name`
    calls: int = 0  # forward calls in the first step that ran it
    entered: int | None = None  # one clock orders the start and the end of all first calls
    left: int | None = None
    location: str | None = None  # "file.py:line" of its first call
    definition: str | None = None  # "file.py:line" of its forward, if that is the user's
    inputs: list[str] = field(default_factory=list)  # the nearest modules whose outputs feed it
    outputs: list[str] = field(default_factory=list)  # calls only: the modules that it feeds
    glued: bool = False  # the caller's own code made its input, rather than a module

    @property
    def class_name(self) -> str:
        return self.classes[0].rpartition(".")[2] if self.classes else ""


@dataclass
class Parameter:
    name: str
    shape: list[int]  # of the whole parameter, also where this rank holds a shard
    dtype: str
    trainable: bool
    aliases: list[str] = field(default_factory=list)  # further names of a tied parameter
    optimizer: int | None = None  # which one holds it, and in which group
    group: int | None = None
    sharded: bool = False  # its statistics cover this rank's shard only
    replicated: bool = False  # DDP is meant to keep it equal on all ranks
    flattened: bool = False  # FSDP keeps it in one tensor with others


@dataclass(slots=True, unsafe_hash=True)  # a frozen one takes four times as long to make
class Tensor:
    """A recorded tensor. Slots number a module's inputs or outputs, floating-point ones first."""

    owner: str  # a `Node.name` or a `Parameter.name`
    role: str  # one of `names.ROLES`
    slot: int
    shape: tuple[int, ...]  # when it was first seen
    dtype: str
    # Each indexes `Header.groups`: the ranks that hold its other shards, and its other addends.
    split_over: tuple[int, ...] = ()
    summed_over: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return tensor_name(self.owner, self.role)


@dataclass
class Header:
    """All but the per-step numbers. It grows during a run; a tensor's id is its index."""

    run: Run = field(default_factory=Run)
    nodes: dict[str, Node] = field(default_factory=dict)  # in the order of declaration
    parameters: dict[str, Parameter] = field(default_factory=dict)
    tensors: list[Tensor] = field(default_factory=list)
    groups: list[tuple[int, ...]] = field(default_factory=list)  # of ranks, this one among them
    probes: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # JSON, NaN allowed
    # The tables of `probes` that were measured, even if empty. None: the dump does not say.
    measured: list[str] | None = None
    skipped: dict[str, str] = field(default_factory=dict)  # kind -> why it was not measured
    sources: dict[str, str] = field(default_factory=dict)  # "file.py:line" -> that line
    revision: int = 0  # raised on each change, so that a store knows when to write it again

    def forget_models(self) -> None:
        """For a first pass that turns out not to have been training."""
        for part in (self.nodes, self.parameters, self.tensors, self.probes):
            part.clear()
        self.measured = None


@dataclass(frozen=True)
class Chunk:
    """One step of one optimizer. A gradient that is None has no row."""

    step: int
    optimizer: int
    ids: NDArray[np.int64]  # distinct tensor ids
    rows: Rows
    loss: float | None = None
    rates: tuple[float, ...] = ()  # the learning rate of each parameter group


@dataclass(frozen=True)
class Step:
    """The chunks of one step, joined. `rows` is indexed by tensor id."""

    index: int
    rows: Rows
    losses: dict[int, float]  # by optimizer
    rates: dict[int, tuple[float, ...]]


class Store(Protocol):
    """Where chunks and kept values go: memory or a folder."""

    def append(self, header: Header, chunk: Chunk, values: Mapping[int, NDArray[Any]]) -> None:
        """Add a finished chunk, with the full values kept for it by tensor id."""

    def finish(self, header: Header) -> None:
        """The run is over and the header is final. Reading goes on working."""

    def steps(self) -> list[int]: ...

    def chunks(self, step: int) -> list[Chunk]: ...

    def value(self, tensor: int, step: int) -> NDArray[Any] | None: ...


class ReadOnly:
    """The writing half of a `Store` that has none."""

    def append(self, header: Header, chunk: Chunk, values: Mapping[int, NDArray[Any]]) -> None:
        raise ModelHealthError("A dump that was opened for reading cannot be written to.")

    def finish(self, header: Header) -> None:
        """Nothing is buffered."""


class MemoryStore:
    def __init__(self) -> None:
        self._chunks: dict[int, list[Chunk]] = {}
        self._values: dict[tuple[int, int], NDArray[Any]] = {}

    def append(self, header: Header, chunk: Chunk, values: Mapping[int, NDArray[Any]]) -> None:
        self._chunks.setdefault(chunk.step, []).append(chunk)
        self._values.update({(tensor, chunk.step): value for tensor, value in values.items()})

    def finish(self, header: Header) -> None:
        """Nothing is buffered."""

    def steps(self) -> list[int]:
        return sorted(self._chunks)

    def chunks(self, step: int) -> list[Chunk]:
        return self._chunks[step]

    def value(self, tensor: int, step: int) -> NDArray[Any] | None:
        return self._values.get((tensor, step))


class Record:
    """One rank's header and store, read together."""

    def __init__(self, header: Header | None = None, store: Store | None = None) -> None:
        self.header = header or Header()
        self.store: Store = store or MemoryStore()
        # A run with no checks traces its data flow only if someone asks for the graph.
        self.pending_flow: Callable[[], None] | None = None
        self._ids: dict[tuple[str, str, int], int] = {}

    def nodes_with_flow(self) -> dict[str, Node]:
        """The nodes, with `inputs`, `outputs` and `glued` filled in."""
        trace, self.pending_flow = self.pending_flow, None
        if trace:
            trace()
        return self.header.nodes

    def tensor_id(self, owner: str, role: str, slot: int = 0) -> int | None:
        if (known := len(self._ids)) < len(self.header.tensors):
            for index, tensor in enumerate(self.header.tensors[known:], known):
                self._ids[tensor.owner, tensor.role, tensor.slot] = index
        return self._ids.get((owner, role, slot))

    def step(self, index: int) -> Step:
        """Activations pool over the step's chunks. For a parameter, the last chunk counts."""
        tensors, chunks = self.header.tensors, self.store.chunks(index)
        rows = empty_rows(len(tensors))
        for chunk in chunks:
            rows[chunk.ids] = chunk.rows
        if len(chunks) > 1:
            ids = np.concatenate([chunk.ids for chunk in chunks])
            pooled = pool(np.concatenate([chunk.rows for chunk in chunks]), ids, len(tensors))
            activation = np.array([tensor.role in ACTIVATIONS for tensor in tensors], dtype=bool)
            rows[activation] = pooled[activation]
        losses = {chunk.optimizer: chunk.loss for chunk in chunks if chunk.loss is not None}
        return Step(index, rows, losses, {chunk.optimizer: chunk.rates for chunk in chunks})
