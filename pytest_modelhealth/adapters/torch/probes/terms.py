"""Terms that are added to a loss, and that no gradient passes through."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from pytest_modelhealth.adapters.tensors.unpacking import PLAIN
from pytest_modelhealth.adapters.torch.probes.calls import Op, Stack, TensorMap, is_loss
from pytest_modelhealth.adapters.torch.probes.flow import Cut, Flow
from pytest_modelhealth.checks.kinds.detached_loss import DetachedTerm

MOST_TERMS = 64
_ADDS = ("add", "radd", "sub", "stack")
_LINEAR = frozenset("mul div truediv neg sum mean to float squeeze view reshape clone".split())


class _Term(NamedTuple):
    layer: str
    location: str | None
    operation: str
    cuts: frozenset[Cut] = frozenset()


class _Sum(NamedTuple):
    """What is known of a number with a gradient."""

    dead: frozenset[_Term] = frozenset()
    live_cuts: frozenset[Cut] = frozenset()  # of what its live terms read, such as their targets
    is_surrogate: bool = False  # the value is one term's, and the gradient another's


class Terms:
    def __init__(self, stack: Stack, flow: Flow) -> None:
        self._stack, self._flow = stack, flow
        self._sums: TensorMap[_Sum] = TensorMap()
        self._constants: TensorMap[_Term] = TensorMap()  # losses of what has no gradient
        self._operands: list[tuple[_Sum, Any]] = []  # of the addition in progress, with their nodes
        self._numbers: list[tuple[float, _Term]] = []  # that were taken out of the graph

    def see(self, op: Op, inputs: list[Tensor], result: Any) -> None:
        if not inputs or self._stack.foreign:
            return
        if op.name in ("item", "float") and isinstance(result, float) and inputs[0].requires_grad:
            self._numbers += [(result, self._term(op.name))][: MOST_TERMS - len(self._numbers)]
        elif type(result) not in PLAIN or (result.numel() != 1 and op.name != "stack"):
            return
        elif not result.requires_grad:
            known = next(filter(None, map(self._constants.get, inputs)), None)
            if known or is_loss(op.name):
                self._constants.set(result, known or self._term(op.name))
        elif self._operands:
            self._sums.set(result, self._added(op))
        elif op.name in _LINEAR:
            first, *others = [one for one in inputs if one.requires_grad] or [result]
            if not others and (total := self._sums.get(first)):
                self._sums.set(result, total)

    def behind(self, loss: Tensor) -> Iterator[DetachedTerm]:
        total = self._sums.get(loss) or _Sum()
        for term in () if total.is_surrogate else sorted(total.dead, key=lambda t: str(t[:3])):
            # As with the entropy of a target, which completes a cross-entropy to a divergence.
            if term.cuts.isdisjoint(total.live_cuts):
                yield DetachedTerm(
                    layer=term.layer,
                    location=term.location,
                    operation=term.operation,
                    is_constant=is_loss(term.operation),
                )

    def _term(self, operation: str) -> _Term:
        return _Term(self._stack.path, self._stack.location(), operation)

    def before(self, op: Op, inputs: list[Tensor]) -> None:
        """An addition in place overwrites what was known of its first term."""
        is_sum = op.name in _ADDS and all(type(t) in PLAIN and t.numel() == 1 for t in inputs)
        learns = is_sum and any(one.requires_grad for one in inputs)
        self._operands = list(map(self._operand, inputs)) if learns else []

    def _operand(self, tensor: Tensor) -> tuple[_Sum, Any]:
        cuts = self._flow.tag(tensor).cuts
        if tensor.grad_fn is not None or isinstance(tensor, nn.Parameter):
            return self._sums.get(tensor) or _Sum(live_cuts=cuts), tensor.grad_fn
        if cuts:
            cut = min(cuts, key=self._flow.cuts.index)
            return _Sum(frozenset([_Term(cut.layer, cut.location, cut.operation, cuts)])), None
        if constant := self._constants.get(tensor):
            return _Sum(frozenset([constant])), None
        return self._number(float(tensor.detach().real) if self._numbers else 0.0), None

    def _added(self, op: Op) -> _Sum:
        sums = [total for total, _ in self._operands]
        sums += [self._number(one) for one in op.args if isinstance(one, float)]
        nodes = [node for _, node in self._operands if node is not None]
        roots = [
            root for one in sums for term in one.dead for cut in term.cuts for root in cut.roots
        ]
        return _Sum(
            frozenset().union(*(one.dead for one in sums)),
            frozenset().union(*(one.live_cuts for one in sums)),
            any(one.is_surrogate for one in sums)
            or any(_reads(r, nodes) for r in roots[:MOST_TERMS]),
        )

    def _number(self, value: float) -> _Sum:
        """A float is known by its value: that of one that left the graph, times a round weight."""
        totals: dict[_Term, float] = {}
        for number, term in self._numbers if not _is_round(value) else ():
            totals[term] = totals.get(term, 0.0) + number
            if any(one and _is_round(value / one) for one in (number, totals[term])):
                return _Sum(frozenset([term]))
        return _Sum()


def _reads(root: Any, nodes: list[Any]) -> bool:
    """Whether a detached value is one of these, or is a step away, as in a straight-through sum."""

    def near(node: Any) -> set[Any]:
        return {node, *(one for one, _ in getattr(node, "next_functions", ()))} - {None}

    return any(root in near(node) or node in near(root) for node in nodes)


def _is_round(value: float) -> bool:
    return math.isclose(value, float(f"{value:.2g}"), rel_tol=1e-6)
