"""The layers of a recorded run, which of them a selector means, and their statistics."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from pytest_modelhealth.dump.names import ACTIVATIONS, lineage, parent_of, selects
from pytest_modelhealth.dump.records import Header, Node, Parameter, Record, Step
from pytest_modelhealth.dump.statistics import COUNT, MAX, MIN, ZEROS, Rows, empty_rows, pool
from pytest_modelhealth.errors import ModelHealthError, did_you_mean
from pytest_modelhealth.report.words import listed


class Layers:
    """A shared module or a tied parameter is listed under each of its paths."""

    def __init__(self, header: Header) -> None:
        self.nodes: dict[str, Node] = {}
        self._paths: list[str] = []  # each module, then the parameters that it owns
        self._owned: dict[str, dict[str, Parameter]] = defaultdict(dict)
        self._under: dict[str, dict[str, Parameter]] = defaultdict(dict)
        for parameter in header.parameters.values():
            for path in (parameter.name, *parameter.aliases):
                self._owned[parent_of(path)][path] = parameter
                for ancestor in lineage(path):
                    self._under[ancestor][parameter.name] = parameter
        for node in header.nodes.values():
            self.nodes.update(dict.fromkeys((node.name, *node.aliases), node))
        for path in {**self.nodes, **self._owned}:
            self._paths += [path, *self._owned.get(path, ())]

    def parameters_under(self, path: str) -> list[Parameter]:
        return list(self._under.get(path, {}).values())

    def leaves(self) -> list[str]:
        return [path for path, node in self._modules().items() if node.is_leaf]

    def trainable(self) -> list[str]:
        """Each module that owns a trainable parameter."""
        return [
            path
            for path in self._modules()
            if any(parameter.trainable for parameter in self._owned.get(path, {}).values())
        ]

    def select(self, selector: Any) -> list[str]:
        """The paths, in the model's order or a list's. Every entry of a list must match."""
        if isinstance(selector, set | frozenset):
            selector = sorted(selector, key=repr)
        if isinstance(selector, list | tuple):
            return list(dict.fromkeys(path for one in selector for path in self.select(one)))
        paths = self._matches(selector)
        if not paths:
            raise ModelHealthError(f"No layer matches {spelled(selector)}.{self._advice(selector)}")
        return paths

    def _modules(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes.values() if not node.is_call}

    def _matches(self, selector: Any) -> list[str]:
        if isinstance(selector, str) and (selector in self.nodes or selector in self._under):
            return [selector]
        wants_calls = _spells_call(selector)
        picked: dict[str, None] = {}
        for path in self._paths:
            node = self.nodes.get(path)
            if node is not None:
                eligible = wants_calls or not node.is_call
            else:  # A parameter is no row of its own where its module already is one.
                eligible = parent_of(path) not in picked
            if eligible and selects(selector, path, node.classes if node else ()):
                picked[path] = None
        return list(picked)

    def _advice(self, selector: Any) -> str:
        modules = self._modules()
        if isinstance(selector, type):
            classes = sorted({node.class_name for node in modules.values()})
            return f" The model's classes are {listed(classes, 12)}."
        text = selector.pattern if isinstance(selector, re.Pattern) else selector
        if isinstance(selector, str) and self._matches(f"**.{text}"):
            return f" A glob starts at the root: did you mean '**.{text}'?{self._near(text)}"
        top = [path for path in modules if path and not parent_of(path)]
        return self._near(text) or (f" The top-level layers are {listed(top, 8)}." if top else "")

    def _near(self, text: str) -> str:
        return did_you_mean(text, self._paths)


def spelled(selector: Any) -> str:
    return f"the class {selector.__name__}" if isinstance(selector, type) else repr(selector)


def _spells_call(selector: Any) -> bool:
    if isinstance(selector, re.Pattern):
        return r"\(" in selector.pattern
    return isinstance(selector, str) and "(" in selector


def gather(
    record: Record, layers: Layers, paths: Sequence[str], role: str, steps: Sequence[int]
) -> Rows:
    """Rows shaped [paths, steps, WIDTH]. A count of 0 is a cell with no measurement."""
    members = [
        (row, tensor)
        for row, path in enumerate(paths)
        for owner in _owners(layers, path, role)
        if (tensor := record.tensor_id(owner, role)) is not None
    ]
    groups, ids = np.array(members, dtype=np.int64).reshape(-1, 2).T
    columns = []
    for index in steps:
        step = record.step(index)
        rows = pool(step.rows[ids], groups, len(paths))
        if role in ("grad", "update"):
            for row in np.flatnonzero(rows[:, COUNT] == 0).tolist():
                rows[row] = _untouched(layers, paths[row], step)
        columns.append(rows)
    return np.stack(columns, axis=1)


def _owners(layers: Layers, path: str, role: str) -> list[str]:
    if role in ACTIVATIONS:
        return [layers.nodes[path].name] if path in layers.nodes else []
    return [parameter.name for parameter in layers.parameters_under(path)]


def _untouched(layers: Layers, path: str, step: Step) -> Rows:
    """No gradient or update counts as zeros, unless the layer's optimizer sat this step out."""
    row: Rows = empty_rows(1)[0]
    row[[MIN, MAX]] = 0
    row[[COUNT, ZEROS]] = sum(
        math.prod(parameter.shape)
        for parameter in layers.parameters_under(path)
        if parameter.optimizer is None or parameter.optimizer in step.rates
    )
    return row
