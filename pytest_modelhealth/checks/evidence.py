"""A run as the checks read it: statistics by step, layers in running order, and the probes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np

from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import lineage
from pytest_modelhealth.dump.records import Node, Parameter, Record, Step
from pytest_modelhealth.dump.statistics import ABS_SUM, COUNT, Rows, nonfinite_rows, statistic

# Scales are judged on the first steps of a long recording. NaN and stillness are judged on all.
EARLY_STEPS = 10


class Evidence:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.header = record.header
        self.run = record.header.run
        self.nodes = record.header.nodes
        self.indices = record.store.steps()
        self.early = [record.step(index) for index in self.indices[:EARLY_STEPS]]
        self._tables: dict[str, list[float]] = {}  # by statistic; each tensor's steps in turn

    def steps(self) -> Iterator[Step]:
        yield from self.early
        yield from map(self.record.step, self.indices[EARLY_STEPS:])

    def probes(self, name: str) -> list[dict[str, Any]]:
        return self.header.probes.get(name, [])

    def worded(self, text: str, *, thinc: str) -> str:
        """Advice in the terms of the run's framework."""
        return thinc if self.run.backend == "thinc" else text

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
        return [one for one in self.header.parameters.values() if one.trainable and all(one.shape)]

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
        parameters = map(self.header.parameters.__getitem__, node.parameters)
        return [one for one in parameters if one.trainable and len(one.shape) > 1]

    def module_of(self, path: str) -> Node | None:
        """The module at a path, or the nearest one above it."""
        return next((self.nodes[one] for one in lineage(path) if one in self.nodes), None)

    def caller_of(self, node: Node) -> Node:
        above = (self.nodes.get(path) for path in list(lineage(node.name))[1:])
        return next((one for one in above if one and one.left is not None), node)

    def location_of(self, path: str) -> str | None:
        """Where a layer is called. Failing that, the nearest of the user's code around it."""
        if path in ("loss", "optimizer") and path not in self.nodes:
            return next((one[path] for one in self.probes("definitions") if path in one), None)
        nodes = [self.nodes[one] for one in lineage(path) if one in self.nodes]
        if nodes and nodes[0].left is not None and (nodes[0].is_leaf or nodes[0].name == path):
            places = [node.location for node in nodes] + [node.definition for node in nodes]
        else:  # it is never called, so the forward that leaves it out is at fault
            places = [node.definition or node.location for node in nodes if node.left is not None]
        return next(filter(None, places), None)

    @cached_property
    def poor_batch(self) -> str | None:
        """Why the batch cannot show that a unit is never used."""
        if self.probes("magnified"):
            return "the inputs were made large on purpose"
        for batch in self.probes("batch"):
            if batch.get("constant"):
                return "every value of the input is the same"
            if batch.get("samples_equal"):
                return "the samples of the batch are all the same"
            if batch.get("one_position"):
                return "the sequences have one position"
        return None

    def finding(
        self,
        kind: str,
        layer: str,
        message: str,
        hint: str = "",
        *,
        step: int | None = None,
        location: str | None = None,
        symptoms: Iterable[Finding] = (),
        **evidence: float,
    ) -> Finding:
        step = self.indices[0] if step is None else step
        location = location or self.location_of(layer)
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
