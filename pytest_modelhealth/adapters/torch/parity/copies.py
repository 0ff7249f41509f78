"""Runs two routes, each on its own copy of a model with canonical weights, and compares them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pytest_modelhealth.adapters.devices import RandomState, reseed
from pytest_modelhealth.adapters.job import Callbacks
from pytest_modelhealth.adapters.locations import starts_user_code
from pytest_modelhealth.adapters.tensors.state import holdings
from pytest_modelhealth.adapters.tensors.unpacking import to_array
from pytest_modelhealth.adapters.torch.capture.recorder import ModelCall
from pytest_modelhealth.adapters.torch.inference.outputs import selected
from pytest_modelhealth.adapters.torch.intercept import announcing_forward, listening_alone
from pytest_modelhealth.adapters.torch.layout import Layout
from pytest_modelhealth.adapters.torch.probes import sequences
from pytest_modelhealth.adapters.torch.probes.calls import Stack
from pytest_modelhealth.adapters.torch.probes.layers import (
    LayerTracer,
    nudge,
    parameters_of,
    pushed,
    set_canonical,
    values_in,
)
from pytest_modelhealth.adapters.torch.probes.subject import Subject
from pytest_modelhealth.adapters.torch.trees import copied, field
from pytest_modelhealth.checks.probing import describe
from pytest_modelhealth.compare.adapter import CannotProbe
from pytest_modelhealth.compare.culprits import CHANGED, Pairing
from pytest_modelhealth.compare.difference import Difference, compare, measure_rounding
from pytest_modelhealth.compare.distances import apart
from pytest_modelhealth.compare.joining import Grid, joined
from pytest_modelhealth.compare.traces import Trace
from pytest_modelhealth.dump.records import Header
from pytest_modelhealth.spec.options import Options

starts_user_code(__file__)

COARSE = 0.1  # rounding beyond this would hide a real difference
_HALF = (torch.bfloat16, torch.float16)

Run = Callable[..., Any]  # as `run(model, *args, **kwargs)`
Results = dict[tuple[str, int], Tensor]  # by role and number


def call_model(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return model(*args, **kwargs)


@dataclass
class Pass:
    """A forward pass, with its graph."""

    tracer: LayerTracer
    layout: Layout
    results: Results
    draws: bool
    rewritten: set[str] | None = None  # by a variant that stores new tensors: which parameters
    is_identical: bool = False  # to its reference, bit for bit and layer for layer


class Copies:
    def __init__(self, subject: Subject, call: ModelCall, predict: Run = call_model) -> None:
        self.subject, self.call, self.predict = subject, call, predict
        self.batch_axis = subject.input_spec.batch_dim or 0
        self._needs_gradients = False

    @cached_property
    def grid(self) -> Grid:
        call, axis, key = self.call, self.batch_axis, self.subject.input_spec.padding_mask
        with suppress(CannotProbe):
            if key is None and (found := sequences.inferred_padding(call, axis)):
                return Grid(axis, found.real.numpy())
            if key is not None and key is not False:
                return Grid(axis, sequences.promised_padding(call, axis, key).real.numpy())
            main = sequences.main_input(call, axis)
            # A table's columns and a picture's channels are no positions.
            is_sequence = main.ndim == 2 + main.is_floating_point() and axis < 2
            shape = main.shape[axis], main.shape[1 - axis] if is_sequence else 0
            return Grid(axis, np.ones(shape, bool))
        return Grid(axis, np.ones((0, 0), bool))

    def fresh(self) -> nn.Module:
        """A copy with canonical weights, in eval mode."""
        model = self.call.layer.module
        memo = {at: one.detach().clone() for at, one in held_by(model).items() if not one.is_leaf}
        try:
            model = copy.deepcopy(model, memo)
        except Exception as error:
            raise CannotProbe(
                f"copy.deepcopy(model) raised {describe(error)}. "
                "Leave that attribute out in the model's __getstate__"
            ) from error
        set_canonical(parameters_of(self.layout_of(model)))
        model.eval()
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                module.train().dropout = 0.0  # cuDNN has no backward pass in eval mode
        return model

    def layout_of(self, model: nn.Module) -> Layout:
        return Layout(model, Header(), self.subject.layout.locator, self.call.layer.name)

    def forward(
        self,
        layout: Layout,
        run: Run,
        *,
        gradients: bool = False,
        stack: Stack | None = None,
        is_traced: bool = True,
    ) -> Pass:
        """`run` gets the layout's model and the batch."""
        __tracebackhide__ = True
        stack = stack or Stack(layout)
        args, kwargs = copied((self.call.args, self.call.kwargs))
        reseed(self.subject.seed)
        seeded = RandomState()
        with (
            self.subject.autocast(),
            torch.set_grad_enabled(gradients or self._needs_gradients),
            _listening(stack) if is_traced else ExitStack(),
            LayerTracer(stack, backflow=gradients) as tracer,
        ):
            output = run(layout.model, *args, **kwargs)
        results = self._results(output, layout.model)
        return Pass(tracer, layout, results, RandomState().torch_differs(seeded))

    def against(
        self,
        other: Pass,
        run: Run,
        *,
        gradients: bool = False,
        grid: Grid | None = None,
        prepare: Callable[[nn.Module], object] = lambda model: None,
    ) -> Difference:
        """How `other` differs from what `run` gives on a further copy."""
        __tracebackhide__ = True
        grid = grid or self.grid
        with self.subject.autocast():
            device = torch.device(self.subject.header.run.device).type
            dtypes = [torch.get_autocast_dtype(device)] * torch.is_autocast_enabled(device)
        dtypes += [one.dtype for one in (*other.results.values(), *other.layout.model.parameters())]
        half = next((one for one in _HALF if one in dtypes), None)

        def reference(direction: int = 0) -> Pass:
            __tracebackhide__ = True
            prepare(model := self.fresh())
            layout = self.layout_of(model)
            nudge_model(model, direction, half)
            with torch.compiler.set_stance("force_eager"):
                return self.forward(layout, run, gradients=gradients)

        first = reference()
        keys = _common(first.results, other.results)
        if any(_part_at_padding(first.results[key], other.results[key], grid) for key in keys):
            keys = [key for key in keys if key[0] != "loss"]  # which may read those positions
        if not any(first.results[key].isfinite().any() for key in keys):
            raise CannotProbe("the model gives only NaN or Inf with canonical weights")
        old = _finished(first, keys, grid, gradients)
        new = _finished(other, keys, grid, gradients)
        new = grid.without_padding(joined(new, old))
        if compare(grid.without_padding(old), new, {}).verdict == "same":
            other.is_identical = other.rewritten is None and _is_identical(old, new)
            return Difference("same")
        # The reference may not round as coarsely as `other`, so there a nudge counts in full.
        signs, least = ((1,), torch.finfo(half).eps / 2) if half else ((1, -1), 0.0)
        nudged = (_finished(reference(sign), keys, grid, gradients) for sign in signs)
        measured = measure_rounding(old, *map(grid.without_padding, nudged))
        rounding = {key: max(one, least) for key, one in measured.items()}
        if (noise := max(rounding[(self.call.layer.name, *key)] for key in keys)) > COARSE:
            raise CannotProbe(
                f"rounding alone moves the prediction by {noise:.0%}. Run the model in float32, "
                "and let it draw from torch's random generator only"
            )
        return compare(old, new, rounding)

    def settle_autograd(self) -> None:
        """Decoding runs without autograd, unless the model differentiates inside `forward`."""
        try:
            self.forward(self.layout_of(self.fresh()), self.predict, is_traced=False)
        except RuntimeError:
            self._needs_gradients = True

    def _results(self, output: Any, model: nn.Module) -> Results:
        key = self.subject.input_spec.output
        if key is not None and field(output, key) is not None:
            output = selected(output, key, model)
        first = [field(output, "logits"), field(output, "loss")]
        tensors = list({id(one): one for one in values_in([first, output])}.values())
        predictions = [one for one in tensors if one.ndim]
        losses = [one for one in tensors if not one.ndim]
        return {("prediction", n): one for n, one in enumerate(predictions)} | {
            ("loss", n): one for n, one in enumerate(losses)
        }


def held_by(model: nn.Module) -> dict[int, Tensor]:
    return {id(one): one for one in holdings(model, through_code=False) if isinstance(one, Tensor)}


def nudge_model(model: nn.Module, direction: int, half: torch.dtype | None = None) -> None:
    """By the rounding of the weights, or of a half precision in which some route computes."""
    for name, tensor in model.named_parameters() if direction else ():
        if tensor.is_floating_point() and not nn.parameter.is_lazy(tensor):
            with torch.autocast(tensor.device.type, half, enabled=half is not None):
                nudge({name: tensor}, direction)


@contextmanager
def _listening(stack: Stack) -> Iterator[None]:
    with listening_alone(stack.listener), announcing_forward(stack.layout.modules()):
        yield


def _common(first: Results, second: Results) -> list[tuple[str, int]]:
    """All results if the routes return the same things, or else the first of each role."""
    shapes = [{key: one.shape for key, one in side.items()} for side in (first, second)]
    keys = [key for key in first if key in second and (shapes[0] == shapes[1] or not key[1])]
    if not keys:
        returned = [[list(shape) for shape in side.values()] or "no tensor" for side in shapes]
        raise CannotProbe(
            f"one route returns {returned[0]} and the other {returned[1]}. Return the "
            "prediction from both, or pass parity.route(run, against=...)"
        )
    return keys


def _part_at_padding(first: Tensor, second: Tensor, grid: Grid) -> bool:
    if first.shape != second.shape or (real := grid.mask(tuple(first.shape))).all():
        return False
    return (apart(*(np.where(real, 0, to_array(one)) for one in (first, second))) or 0) > CHANGED


def _finished(made: Pass, keys: list[tuple[str, int]], grid: Grid, gradients: bool) -> Trace:
    __tracebackhide__ = True
    tracer, results = made.tracer, [made.results[key] for key in keys]
    for (role, _), tensor in zip(keys, results, strict=True):
        tracer.note(role, made.layout.root, tensor)
    if gradients:
        masks = (torch.as_tensor(grid.mask(tuple(t.shape)), device=t.device) for t in results)
        counted = [torch.where(mask, one, 0) for mask, one in zip(masks, results, strict=True)]
        tracer.note_gradients(
            pushed([one.float() if one.dtype in _HALF else one for one in counted])
        )
    events = tracer.trace.events
    if made.rewritten is not None:  # as by merging an adapter, which then has no part in the pass
        gone = {e.layer for e in events if e.operation == "gradient" and not np.any(e.value)}
        gone |= made.rewritten
        events = [e for e in events if e.operation != "gradient" or e.layer not in gone]
    return Trace([], events)


def _is_identical(old: Trace, new: Trace) -> bool:
    pairing = Pairing(old, new)
    return all(pairing.twin(event) and not pairing.distance(event) for event in old.events)


@dataclass(frozen=True)
class Rerun(Callbacks):
    """A training that is made only to be compared. The files that it makes are removed."""

    nudge: int = 0  # the direction in which its first weights are moved by rounding

    def run_start(self, model: Any, options: Options) -> None:
        nudge_model(model, self.nudge)
