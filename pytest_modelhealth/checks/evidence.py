"""A run as the checks read it: statistics by step, layers in running order, and the facts."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pytest_modelhealth.dump.facts import (
    Definitions,
    F,
    FirstBatch,
    LargeInputs,
    read_facts,
    recorded_parameters,
)
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import is_under, lineage, parent_of
from pytest_modelhealth.dump.records import Node, Parameter, Record, Step
from pytest_modelhealth.dump.statistics import (
    ABS_SUM,
    COUNT,
    NAN,
    POSINF,
    Rows,
    empty_rows,
    nonfinite_rows,
    statistic,
)

Hint = str | Mapping[str, str]  # one for all frameworks, or one for each
# Sizes are judged on the first steps of a long recording, as training rightly changes them.
EARLY_STEPS = 10


class Evidence:
    def __init__(self, record: Record, ranks: Sequence[Record] = ()) -> None:
        self.record = record  # of all ranks as one process
        self.ranks = ranks or [record]
        self.header = record.header
        self.info = record.header.run
        self.nodes = record.header.nodes
        self.indices = record.store.steps()
        self.early = [record.step(index) for index in self.indices[:EARLY_STEPS]]
        self._parameters = recorded_parameters(self.header)
        self._facts: dict[type, list[Any]] = {}
        self._downstream: dict[str, set[str]] = {}
        self._tables: dict[str, list[float]] = {}  # by statistic; each tensor's steps in turn

    def steps(self) -> Iterator[Step]:
        yield from self.early
        yield from map(self.record.step, self.indices[EARLY_STEPS:])

    def facts(self, cls: type[F]) -> list[F]:
        if cls not in self._facts:
            self._facts[cls] = read_facts(self.header, cls)
        return self._facts[cls]

    def is_waived(self, kind: str) -> bool:
        """In any layer. A check that stops at the first fault must then look further."""
        return any(waiver["kind"] == kind for waiver in self.info.allow)

    def series(self, name: str, owner: str, role: str) -> list[float]:
        """A statistic at each early step. NaN where it was not measured."""
        if name not in self._tables:
            rows = self._early_rows
            values = np.where(rows[..., COUNT] > 0, statistic(name, rows), np.nan)
            self._tables[name] = values.ravel().tolist()
        tensor, steps = self.record.tensor_id(owner, role), len(self.early)
        if tensor is None:
            return [math.nan] * steps
        return self._tables[name][tensor * steps : (tensor + 1) * steps]

    @cached_property
    def _early_rows(self) -> Rows:
        return np.stack([step.rows for step in self.early], axis=1)

    def first(self, name: str, owner: str, role: str) -> float:
        return self.series(name, owner, role)[0]

    def largest(self, name: str, owner: str, role: str) -> float:
        """The largest finite value over the early steps, or 0."""
        return max(filter(math.isfinite, self.series(name, owner, role)), default=0.0)

    def row(self, step: Step, owner: str, role: str) -> Rows:
        tensor = self.record.tensor_id(owner, role)
        return empty_rows(1)[0] if tensor is None else step.rows[tensor]  # type: ignore[no-any-return]

    def nonfinite_parts(self, step: Step) -> list[str]:
        """Which of "loss", "grad", "output" and "weight" hold NaN or Inf that cannot be meant."""
        parts = ["loss"] * (not all(map(math.isfinite, step.losses.values())))
        bad = [self.header.tensors[index] for index in np.flatnonzero(nonfinite_rows(step.rows))]
        parts += ["grad"] * any(tensor.role == "grad" for tensor in bad)
        # A loss that masks NaN, as with `nan_to_num`, would hide a prediction that is all NaN.
        if bad and any(self.row(step, root, "output")[NAN] for root in self.info.models):
            parts.append("output")
        return parts + ["weight"] * bool(bad and self.broken_weight(step))

    def broken_weight(self, step: Step) -> str | None:
        """A frozen table may hold -inf as a mask. NaN in a trained weight is never meant."""
        rows = ((one.name, self.row(step, one.name, "weight")) for one in self.trainable)
        return next((name for name, row in rows if row[NAN] or row[POSINF]), None)

    def was_measured(self, owner: str, role: str) -> bool:
        return self.record.tensor_id(owner, role) is not None

    def ever_nonzero(self, owner: str, role: str) -> bool:
        tensor = self.record.tensor_id(owner, role)
        return tensor is not None and self._nonzero[tensor]

    @cached_property
    def _nonzero(self) -> list[bool]:
        seen = np.zeros(len(self.header.tensors), dtype=bool)
        for step in self.steps():
            seen |= (step.rows[:, ABS_SUM] > 0) | nonfinite_rows(step.rows)
        return list(seen.tolist())

    @cached_property
    def trainable(self) -> list[Parameter]:
        return [one for one in self._parameters.values() if one.trainable and all(one.shape)]

    @cached_property
    def running_order(self) -> list[Node]:
        """The modules that ran, in the order in which they first returned."""
        ran = [node for node in self.nodes.values() if node.left is not None]
        return sorted(ran, key=lambda node: node.left or 0)

    @cached_property
    def depth_order(self) -> list[Node]:
        """The running order less reused activations and dropouts, which have no one depth."""
        return [
            node
            for node in self.running_order
            if node.calls <= self._usual_calls or node.parameters
        ]

    @cached_property
    def _usual_calls(self) -> int:
        return min((node.calls for node in self.running_order), default=1)

    def matrices_of(self, node: Node) -> list[Parameter]:
        parameters = map(self._parameters.__getitem__, node.parameters)
        return [one for one in parameters if one.trainable and len(one.shape) > 1]

    def module_of(self, path: str) -> Node | None:
        """The module at a path, or the nearest one above it."""
        return next((self.nodes[one] for one in lineage(path) if one in self.nodes), None)

    def caller_of(self, node: Node) -> Node:
        above = (self.nodes.get(path) for path in list(lineage(node.name))[1:])
        return next((one for one in above if one and one.left is not None), node)

    def start_of(self, path: str) -> int:
        """When a layer starts to run."""
        nodes = (self.nodes.get(one) for one in lineage(path))
        return next((node.entered for node in nodes if node and node.entered is not None), 0)

    def reaches(self, source: str, target: str) -> bool:
        """Whether what one layer computes flows into another. True if the flow was not seen."""
        if source not in self._downstream:
            waiting = [name for name in self._readers if is_under(name, source)]
            waiting += lineage(source)  # a large container stands for the layers in it
            found = self._downstream[source] = set()
            while waiting:
                new = self._readers.get(waiting.pop(), set()) - found
                found |= new
                waiting += new
        return not self._readers or any(is_under(one, target) for one in self._downstream[source])

    @cached_property
    def _readers(self) -> dict[str, set[str]]:
        readers = defaultdict(set)
        for node in self.nodes.values():
            for name in node.inputs:
                readers[name].add(node.name)
        for name in list(readers):
            for container in filter(readers.__contains__, list(lineage(name))[1:]):
                readers[name].add(container)
        return dict(readers)

    def covering(self, parameters: list[str]) -> list[str]:
        """The fewest paths that hold these parameters and no other trainable one."""
        sizes, counts = self._sizes, Counter(path for one in parameters for path in lineage(one))

        def path_for(name: str) -> str:
            above = [path for path in lineage(name) if path and path not in self.info.models]
            most = max(counts[path] for path in above if counts[path] == sizes[path])
            owner = self.nodes.get(parent_of(name))
            if most == 1 and owner and owner.is_leaf and sizes[owner.name] == 1:
                return owner.name or name
            return next(path for path in above if counts[path] == most)

        return list(dict.fromkeys(map(path_for, parameters)))

    @cached_property
    def _sizes(self) -> Counter[str]:
        return Counter(path for one in self.trainable for path in lineage(one.name))

    def location_of(self, path: str) -> str | None:
        """Where a layer is called. Failing that, the nearest of the user's code around it."""
        if path in ("loss", "optimizer") and path not in self.nodes:
            return next((getattr(one, path) for one in self.facts(Definitions)), None)
        nodes = [self.nodes[one] for one in lineage(path) if one in self.nodes]
        if nodes and nodes[0].left is not None and (nodes[0].is_leaf or nodes[0].name == path):
            places = [node.location for node in nodes] + [node.definition for node in nodes]
        else:  # it is never called, so the forward that leaves it out is at fault
            places = [node.definition or node.location for node in nodes if node.left is not None]
        return next(filter(None, places), None)

    @cached_property
    def poor_batch(self) -> str | None:
        """Why the batch cannot show that a unit is never used."""
        if self.facts(LargeInputs):
            return "the inputs were made large on purpose"
        for batch in self.facts(FirstBatch):
            if batch.constant:
                return "every value of the input is the same"
            if batch.samples_equal:
                return "the samples of the batch are all the same"
            if batch.one_position:
                return "the sequences have one position"
        return None

    def finding(
        self,
        kind: str,
        layer: str,
        message: str,
        hint: Hint = "",
        *,
        step: int | None = None,
        location: str | None = None,
        symptoms: Iterable[Finding] = (),
        **evidence: float,
    ) -> Finding:
        step = self.indices[0] if step is None else step
        location = location or self.location_of(layer)
        hint = hint if isinstance(hint, str) else hint.get(self.info.backend, hint["torch"])
        numbers = {name: float(value) for name, value in evidence.items()}
        return Finding(kind, layer, step, message, hint, location, numbers, tuple(symptoms))

    def note(self, kind: str, layer: str, message: str, **evidence: float) -> Finding:
        location = self.location_of(layer)
        return Finding(kind, layer, None, message, "", location, evidence, level="note")


def skip(kind: str, reason: str) -> Finding:
    return Finding(kind, message=reason, level="skipped")


def times(factor: float) -> str:
    """260,000x, or 3.1e+09x."""
    return f"{float(f'{factor:.2g}'):,.10g}x" if factor < 1e7 else f"{factor:.1e}x"


def unnumbered(path: str) -> str:
    """The same for like layers, such as the blocks of a stack."""
    return re.sub(r"\d+", "#", path)
