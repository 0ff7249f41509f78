"""The passes in eval mode after the last step: what the prediction depends on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_modelhealth.backends.listeners import Call
from pytest_modelhealth.backends.probing import DOUBTFUL_SPREAD, ROUNDING, CannotProbe
from pytest_modelhealth.backends.seeding import RandomState, reseed
from pytest_modelhealth.backends.tensors.differences import relative_change, relative_spread
from pytest_modelhealth.backends.thinc.intercept import Backprop, listening
from pytest_modelhealth.backends.thinc.layout import Layer
from pytest_modelhealth.backends.thinc.paths import stock_module
from pytest_modelhealth.backends.thinc.probes.subject import Subject, switch_on
from pytest_modelhealth.backends.thinc.probes.variants import (
    first_rows,
    future_replaced,
    others_replaced,
)
from pytest_modelhealth.backends.thinc.values import Array, arrays_in, as_tensor, copied, floats_in
from pytest_modelhealth.errors import ModelHealthError, did_you_mean
from pytest_modelhealth.spec.options import Options


@dataclass(frozen=True)
class _Result:
    layer: Layer
    output: Any
    padding: int  # the rows that `with_array` put before the first sample
    has_drawn: bool  # whether it moved a global random generator

    def site(self) -> dict[str, Any]:
        node = self.layer.node
        place = node.definition or node.location
        return {"layer": node.name, "location": place, "operation": node.class_name}


class Evaluation:
    """A pass is its layers' results in the order they returned, with the prediction last."""

    def __init__(self, subject: Subject, options: Options) -> None:
        self._subject, self._options = subject, options
        self._inputs = subject.objective.inputs

    def run(self) -> None:
        subject, options = self._subject, self._options
        with subject.trial():
            switch_on(subject.dormant)
            first = self._pass(self._inputs)
            if subject.wants("collapsed-output"):
                with subject.measuring("collapsed-output"):
                    self._collapse(first)
            if not self._repeats(first):
                return
            if options.batch_dim is not None and subject.wants("batch-mixing"):
                with subject.measuring("batch-mixing"):
                    if options.batch_dim:
                        raise CannotProbe("the samples of a Thinc batch lie on axis 0")
                    self._leak("batch-mixing", first, others_replaced(self._inputs))
            if options.causal and subject.wants("causal-leak"):
                with subject.measuring("causal-leak"):
                    self._leak("causal-leak", first, future_replaced(self._inputs))

    def _pass(self, inputs: Any, seed: int = 0) -> list[_Result]:
        results: list[_Result] = []
        pads = [0]

        def listener(call: Call) -> Call:
            def watched(model: Any, X: Any, is_train: bool) -> tuple[Any, Backprop]:
                before = RandomState() if seed else None
                joins = stock_module(model) == "with_array" and isinstance(X, list)
                pads.append(model.attrs["pad"] if joins else pads[-1])
                Y, backprop = call(model, X, is_train)
                pads.pop()
                if layer := self._subject.layout.layers.get(id(model)):
                    has_drawn = before is not None and RandomState().host_differs(before)
                    results.append(_Result(layer, copied(Y), pads[-1], has_drawn))
                return Y, backprop

            return watched

        reseed(self._subject.seed + seed)
        with listening(listener):
            self._subject.objective.forward(inputs)
        while results and not self._is_prediction(results[-1]):
            results.pop()
        if not results:
            raise CannotProbe("the prediction holds no floating-point array; pass output=")
        return results

    def _is_prediction(self, result: _Result) -> bool:
        wanted, nodes = self._options.output, self._subject.layout.header.nodes
        if wanted is not None and wanted not in nodes:
            raise ModelHealthError(
                f"output={wanted!r} is not the path of a layer.{did_you_mean(wanted, nodes)}"
            )
        # A parser scores its moves outside the model, so what its states are built from stands in.
        stand_in = self._subject.layout.model.maybe_get_ref("tok2vec")
        is_default = result.layer.name == "" or result.layer.model is stand_in
        is_wanted = is_default if wanted is None else result.layer.name == wanted
        return is_wanted and bool(floats_in(result.output))

    def _repeats(self, first: list[_Result]) -> bool:
        second = self._pass(self._inputs, seed=1)
        change, origin = _origin(first, second, lambda result: _whole(result.output))
        if change <= ROUNDING:
            return True
        result = second[origin]
        pairs = zip(floats_in(first[origin].output), floats_in(result.output), strict=False)
        drops = any(a.shape == b.shape and ((a == 0) != (b == 0)).any() for a, b in pairs)
        cause = "state" if not result.has_drawn else "mask" if drops else "sampling"
        self._subject.note("randomness", cause=cause, change=change, **result.site())
        promised = ["batch-mixing", *(["causal-leak"] if self._options.causal else [])]
        self._subject.skip("two calls on one batch already differ", *promised)
        return False

    def _leak(self, kind: str, first: list[_Result], variant: Any) -> None:
        def part(result: _Result) -> Array | None:
            return first_rows(result.output, result.padding, one_position=kind == "causal-leak")

        change, origin = _origin(first, self._pass(variant), part)
        if change <= ROUNDING:
            return
        result = first[origin]
        if kind == "batch-mixing" and stock_module(result.layer.model) == "expand_window":
            raise CannotProbe(f"{result.layer.name} takes the rows for one sequence")
        rounding = float(np.finfo(np.float32).eps)
        self._subject.note("leaks", kind=kind, change=change, rounding=rounding, **result.site())

    def _collapse(self, results: list[_Result]) -> None:
        spreads = [_spread(result.output) for result in results]
        if len(_whole(results[-1].output)) < 2 or self._subject.samples_equal:
            raise CannotProbe("the batch has no two samples that differ")
        if spreads[-1] < DOUBTFUL_SPREAD:
            origin = _start_of_last_run([spread < DOUBTFUL_SPREAD for spread in spreads])
            before = spreads[origin - 1] if origin else 1.0
            facts = {"spread": spreads[-1], "spread_before": before, **results[origin].site()}
            self._subject.note("collapse", **facts)


def _whole(value: Any) -> Array:
    return np.atleast_1d(next(iter(arrays_in(value)), np.zeros(0)))


def _spread(value: Any) -> float:
    rows = as_tensor(_whole(value))
    return relative_spread(rows, rows.roll(1, 0)) if len(rows) > 1 else 1.0


def _origin(
    first: list[_Result], second: list[_Result], part: Callable[[_Result], Array | None]
) -> tuple[float, int]:
    """How much a part of the prediction changed, and which result began the change."""

    def change(one: _Result, other: _Result) -> float:
        old, new = part(one), part(other)
        if old is None or new is None or not old.size:
            return 0.0
        size = relative_change(as_tensor(old), as_tensor(new))
        return 1.0 if size is None else size

    if [result.layer for result in first] != [result.layer for result in second]:
        return change(first[-1], second[-1]), -1
    changes = list(map(change, first, second))
    return changes[-1], _start_of_last_run([one > ROUNDING for one in changes])


def _start_of_last_run(flags: list[bool]) -> int:
    return max((index + 1 for index, flag in enumerate(flags) if not flag), default=0)
