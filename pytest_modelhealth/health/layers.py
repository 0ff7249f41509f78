"""The layers of a recorded run, which of them a selector means, and their statistics."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from pytest_modelhealth.dump.facts import recorded_parameters
from pytest_modelhealth.dump.names import (
    ACTIVATIONS,
    entries,
    is_exclusion,
    is_under,
    leaves_out,
    lineage,
    parent_of,
    selects,
)
from pytest_modelhealth.dump.records import Header, Node, Parameter, Record, Step
from pytest_modelhealth.dump.statistics import COUNT, MAX, MIN, ZEROS, Rows, empty_rows, pool
from pytest_modelhealth.errors import ModelHealthError, did_you_mean
from pytest_modelhealth.report.text import listed

# torch's own modules that healthy code leaves uncalled: it reads a rate, or holds things in them.
_PASSIVE = tuple(
    f"torch.nn.modules.{one}" for one in ("dropout.", "container.", "loss.", "linear.Identity")
)


class Layers:
    """A shared module or a tied parameter is listed under each of its paths."""

    def __init__(self, header: Header) -> None:
        self.nodes: dict[str, Node] = {}
        self._paths: list[str] = []  # each module, then the parameters that it owns
        self._owned: dict[str, dict[str, Parameter]] = defaultdict(dict)
        self._under: dict[str, dict[str, Parameter]] = defaultdict(dict)
        self._called: set[str] = set()  # each module that ran, and those above it
        for parameter in recorded_parameters(header).values():
            for path in (parameter.name, *parameter.aliases):
                self._owned[parent_of(path)][path] = parameter
                for ancestor in lineage(path):
                    self._under[ancestor][parameter.name] = parameter
        for node in header.nodes.values():
            self.nodes.update(dict.fromkeys((node.name, *node.aliases), node))
        for path in {**self.nodes, **self._owned}:
            self._paths += [path, *self._owned.get(path, ())]
        measured = {tensor.owner for tensor in header.tensors if tensor.role in ACTIVATIONS}
        for path, node in self.nodes.items():
            if not node.is_call and (node.calls or node.name in measured):
                self._called.update(lineage(path))

    def parameters_under(self, path: str, selector: Any = None) -> list[Parameter]:
        """Without those that the selector leaves out."""
        return [
            parameter
            for parameter in self._under.get(path, {}).values()
            if not all(
                leaves_out(selector, name) or not is_under(name, path)
                for name in (parameter.name, *parameter.aliases)
            )
        ]

    def is_unused(self, path: str, trained: set[str]) -> bool:
        """Whether a module never ran, and nothing did its work, as attention does `out_proj`'s.

        `trained` names the parameters that got a gradient.
        """
        node = self.nodes.get(path)
        if node is None or node.is_call or path in self._called:
            return False
        if parameters := self.parameters_under(path):
            trainable = [one.name for one in parameters if one.trainable]
            return bool(trainable) and trained.isdisjoint(trainable)
        # Inside scripted or compiled code, no call at all is seen.
        caller = next((one for one in lineage(path) if one in self._called), "")
        is_seen = any(one and parent_of(one) == caller for one in self._called)
        return is_seen and not any(name.startswith(_PASSIVE) for name in node.classes)

    def leaves(self) -> list[str]:
        return [path for path, node in self._modules().items() if node.is_leaf]

    def trainable(self) -> list[str]:
        """Each module that owns a trainable parameter."""
        return [
            path
            for path in self._modules()
            if any(parameter.trainable for parameter in self._owned.get(path, {}).values())
        ]

    def select(self, selector: Any, default: list[str]) -> list[str]:
        """The paths, in the model's order or a list's. Every entry of a list must match."""
        if selector is None:
            return default
        given = entries(selector)
        for exclusion in filter(is_exclusion, given):
            self._required(exclusion[1:])
        picked = [path for one in given if not is_exclusion(one) for path in self._required(one)]
        paths = dict.fromkeys(picked or (default if given else ()))
        return [path for path in paths if not leaves_out(given, path)]

    def _required(self, selector: Any) -> list[str]:
        paths = self._matches(selector)
        if not paths:
            raise ModelHealthError(
                f"No layer matches {_spelled(selector)}.{self._advice(selector)}"
            )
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


def _spelled(selector: Any) -> str:
    return f"the class {selector.__name__}" if isinstance(selector, type) else repr(selector)


def _spells_call(selector: Any) -> bool:
    if isinstance(selector, re.Pattern):
        return r"\(" in selector.pattern
    return isinstance(selector, str) and "(" in selector


def gather(
    record: Record,
    layers: Layers,
    paths: Sequence[str],
    role: str,
    steps: Sequence[int],
    selector: Any,
) -> Rows:
    """Rows shaped [paths, steps, WIDTH]. A count of 0 is a cell with no measurement."""
    if role in ACTIVATIONS:
        owners = [[layers.nodes[path].name] if path in layers.nodes else [] for path in paths]
    else:
        parameters = [layers.parameters_under(path, selector) for path in paths]
        owners = [[one.name for one in under] for under in parameters]
    members = [
        (row, tensor)
        for row, names in enumerate(owners)
        for owner in names
        if (tensor := record.tensor_id(owner, role)) is not None
    ]
    groups, ids = np.array(members, dtype=np.int64).reshape(-1, 2).T
    columns = []
    for index in steps:
        step = record.step(index)
        rows = pool(step.rows[ids], groups, len(paths))
        if role in ("grad", "update"):
            for row in np.flatnonzero(rows[:, COUNT] == 0).tolist():
                rows[row] = _untouched(parameters[row], step)
        columns.append(rows)
    return np.stack(columns, axis=1)


def _untouched(parameters: list[Parameter], step: Step) -> Rows:
    """No gradient or update counts as zeros, unless the layer's optimizer sat this step out."""
    stepped = [one for one in parameters if one.optimizer is None or one.optimizer in step.rates]
    return zeros(sum(math.prod(one.shape) for one in stepped))


def zeros(count: int) -> Rows:
    """The statistics of so many zeros."""
    row: Rows = empty_rows(1)[0]
    row[[MIN, MAX]] = 0
    row[[COUNT, ZEROS]] = count
    return row
