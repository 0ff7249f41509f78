"""Makes the declared comparisons, and enters in the header what they showed."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.devices import RandomState, repeatable
from pytest_modelhealth.adapters.locations import starts_user_code
from pytest_modelhealth.adapters.tensors.modes import no_dispatch_modes
from pytest_modelhealth.adapters.tensors.state import ModelState
from pytest_modelhealth.adapters.torch.capture.recorder import ModelCall
from pytest_modelhealth.adapters.torch.feeding import set_dropout
from pytest_modelhealth.adapters.torch.inference.calling import Forward
from pytest_modelhealth.adapters.torch.layout import Layout
from pytest_modelhealth.adapters.torch.parity.accumulation import Accumulation, Loss
from pytest_modelhealth.adapters.torch.parity.copies import Copies, Pass, Run, call_model, held_by
from pytest_modelhealth.adapters.torch.parity.decoding import decodings
from pytest_modelhealth.adapters.torch.probes.calls import Frame, Stack
from pytest_modelhealth.adapters.torch.probes.subject import Subject
from pytest_modelhealth.adapters.torch.trees import map_tensors
from pytest_modelhealth.checks.kinds.mismatch.declared import Compared, described
from pytest_modelhealth.compare.adapter import CannotProbe
from pytest_modelhealth.compare.difference import Difference
from pytest_modelhealth.errors import add_note, did_you_mean
from pytest_modelhealth.spec.comparisons import Comparison, Function
from pytest_modelhealth.spec.config.targets import locate

starts_user_code(__file__)

Fields = dict[str, Any]  # of a `Compared`


def make_comparisons(
    wanted: Sequence[Comparison],
    subject: Subject,
    call: ModelCall,
    predict: Run = call_model,
    loss: Loss | None = None,
) -> None:
    """What the user's code raises is the test's failure, so it is not caught."""
    __tracebackhide__ = True
    for comparison in wanted:
        routes = _Routes(Copies(subject, call, predict), loss)
        try:
            subject.require_whole()
            with repeatable(subject.header.run.device), _put_back(subject.layout.model):
                fields = getattr(routes, comparison.name)(**comparison.arguments)
        except CannotProbe as reason:
            fields = {"obstacle": str(reason)}
        except Exception as error:
            add_note(error, f"Raised in {comparison}, on a copy of the model.")
            raise
        fact = Compared(kind=comparison.kind, comparison=str(comparison), **fields)
        subject.note(Compared, [fact])


@contextmanager
def _put_back(model: nn.Module) -> Iterator[None]:
    """A copy shares its closures and its class with the model."""
    with no_dispatch_modes(), warnings.catch_warnings(), ExitStack() as stack:
        warnings.simplefilter("ignore")
        stack.callback(RandomState().restore)
        stack.callback(ModelState(model, through_code=True).restore)
        yield


class _Routes:
    """A method for each comparison, under its name."""

    def __init__(self, copies: Copies, loss: Loss | None) -> None:
        self._copies, self._loss = copies, loss

    def route(self, run: Function, against: Function | None) -> Fields:
        __tracebackhide__ = True
        copies = self._copies
        if against is None:
            copies.settle_autograd()
        other = copies.forward(self._fresh(), _found(run))
        return self._fields(copies.against(other, _found(against or copies.predict)))

    def cached(self) -> Fields:
        __tracebackhide__ = True
        copies = self._copies
        for case, decoding in decodings(copies.call, copies.grid):
            other = copies.forward(self._fresh(), decoding.in_pieces)
            difference = copies.against(other, decoding.whole, grid=decoding.grid)
            if difference.first:
                return described(difference, decoding.grid) | {"case": case, "cause": "cached"}
        return {}

    def variant(self, change: Function) -> Fields:
        __tracebackhide__ = True
        copies = self._copies
        other = self._variant(_found(change))
        difference = copies.against(other, copies.predict, gradients=True)
        if difference.first or not other.is_identical:
            return self._fields(difference)
        # A change such as checkpointing does nothing in eval mode.
        other = self._variant(_found(change), _train_without_dropout)
        if other.draws:
            return {}
        difference = copies.against(
            other, copies.predict, gradients=True, prepare=_train_without_dropout
        )
        return self._fields(difference, case="in training mode")

    def compiled(self, **options: Any) -> Fields:
        __tracebackhide__ = True
        difference = self._compiled(options, with_layers=False)
        if difference.first:  # looking at the layers changes what is compiled, so it comes second
            located = self._compiled(options, with_layers=True)
            difference = located if located.first else difference
        return self._fields(difference, cause="compiled")

    def accumulated(self, parts: int) -> Fields:
        __tracebackhide__ = True
        accumulation = Accumulation(self._copies, self._loss, parts)
        difference = accumulation.difference()
        if difference.first is None:
            return {"remark": accumulation.remark()}
        is_loss = difference.first.operation == "loss" and self._loss is not None
        named = {"layer": "loss", "location": None} if is_loss else {}
        return self._fields(difference, cause="accumulated", **named)

    def differs(self, /, **changed: Any) -> Fields:
        __tracebackhide__ = True
        copies, root = self._copies, self._copies.call.layer
        forward = Forward(root.module)
        for name in () if forward.takes_any_name else changed.keys() - forward.names:
            raise CannotProbe(
                f"forward takes no {name}.{did_you_mean(name, forward.names)} "
                f"It takes {', '.join(forward.names)}"
            )
        changed = map_tensors(lambda one: one.to(copies.subject.header.run.device), changed)

        def run(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            names = dict(enumerate(forward.positional[: len(args)]))
            args = tuple(changed.get(names.get(at, ""), one) for at, one in enumerate(args))
            return model(*args, **kwargs | {k: changed[k] for k in changed.keys() - names.values()})

        def receivers(route: Run) -> tuple[Pass, list[tuple[str, int]]]:
            """The calls that were given one of the values, the innermost first."""
            __tracebackhide__ = True
            stack, found = Stack(self._fresh()), []

            def left(frame: Frame, output: Any) -> None:
                for at, value in enumerate(frame.arguments):
                    if any(value is one for one in changed.values()):
                        found.append((frame.layer.name, at))

            stack.on_leave.append(left)
            return copies.forward(stack.layout, route, stack=stack), found

        copies.settle_autograd()
        other, reached = receivers(run)
        if (difference := copies.against(other, call_model)).first:
            return {"distance": difference.distance, "rounding": difference.rounding}
        anyway = receivers(call_model)[1]  # True and None are also passed for other reasons
        layer = next((one[0] for one in reached if one not in anyway), root.name)
        return {"layer": layer, "location": other.layout.header.nodes[layer].definition}

    def _fresh(self) -> Layout:
        return self._copies.layout_of(self._copies.fresh())

    def _fields(self, difference: Difference, **further: Any) -> Fields:
        return described(difference, self._copies.grid) | further if difference.first else {}

    def _variant(self, change: Run, prepare: Callable[[nn.Module], object] | None = None) -> Pass:
        __tracebackhide__ = True
        copies, before = self._copies, self._fresh()
        state = {name: one.clone() for name, one in _tensors(before).items()}
        dtype = next(iter(state.values()), torch.zeros(())).dtype
        held = held_by(before.model)
        with torch.no_grad():
            changed = change(before.model)
        model = changed if isinstance(changed, nn.Module) else before.model
        layout = _named_as(before, copies.layout_of(model))
        for module in model.modules():
            module.training &= id(module) in before.layers
        if prepare:
            prepare(model)
        now = _tensors(layout)
        new_dtype = next(iter(now.values()), torch.zeros(())).dtype

        def run(_: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            cast = partial(
                map_tensors, lambda one: one.to(new_dtype) if one.dtype == dtype else one
            )
            return copies.predict(model, *cast(args), **cast(kwargs))

        same = {n for n in now.keys() & state.keys() if _are_equal(now[n], state[n])}
        rewritten = (now.keys() | state.keys()) - same
        stores = any(t.is_floating_point() for at, t in held_by(model).items() if at not in held)
        made = copies.forward(layout, run, gradients=True)
        return replace(made, rewritten=rewritten) if rewritten or stores else made

    def _compiled(self, options: dict[str, Any], *, with_layers: bool) -> Difference:
        __tracebackhide__ = True
        copies, layout = self._copies, self._fresh()
        seen: list[tuple[str, str, Tensor | None]] = []

        def keep(role: str, name: str, module: nn.Module, *values: Any) -> None:
            value = values[-1] if role == "output" else values
            while isinstance(value, tuple | list) and value:
                value = value[0]
            seen.append((role, name, value.detach().clone() if torch.is_tensor(value) else None))

        for layer in layout.layers.values() if with_layers else ():
            layer.module.register_forward_pre_hook(partial(keep, "input", layer.name))
            layer.module.register_forward_hook(partial(keep, "output", layer.name))

        def run(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return copies.predict(torch.compile(model, **options), *args, **kwargs)

        torch.compiler.reset()  # after a few versions of one function, torch runs it uncompiled
        with torch.compiler.set_stance("default"):
            other = copies.forward(layout, run, gradients=True, is_traced=False)
        for role, name, tensor in seen:
            is_real = tensor is not None and (role == "output" or tensor.is_floating_point())
            place = layout.header.nodes[name].definition if role == "output" else None
            other.tracer.note(role, name, tensor if is_real else None, place)
        return copies.against(other, copies.predict, gradients=True)


def _found(function: Function) -> Run:
    return locate(function, "compare") if isinstance(function, str) else function


def _named_as(before: Layout, after: Layout) -> Layout:
    """Wrapping or unwrapping a model changes its paths, but not which layers are the same."""
    weights = {id(weight.tensor): name for name, weight in before.weights.items()}
    for key in after.layers.keys() & before.layers.keys():
        after.layers[key].name = before.layers[key].name
    for weight in after.weights.values():
        weight.name = weights.get(id(weight.tensor), weight.name)
    return after


def _tensors(layout: Layout) -> dict[str, Tensor]:
    return {weight.name: weight.tensor.detach() for weight in layout.weights.values()}


def _are_equal(now: Tensor, before: Tensor) -> bool:
    return now.is_floating_point() and torch.equal(now, before.to(now))


def _train_without_dropout(model: nn.Module) -> None:
    set_dropout(model.train(), 0.0)
    for module in model.modules():
        if isinstance(module, private.NormBase):
            module.eval()
