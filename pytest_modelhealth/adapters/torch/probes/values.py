"""Sketches a gated run: single passes on canonical weights, and each real step."""

from __future__ import annotations

import random
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pytest_modelhealth.adapters.devices import RandomState, reseed
from pytest_modelhealth.adapters.listeners import Call
from pytest_modelhealth.adapters.private import graph_task_id
from pytest_modelhealth.adapters.tensors.modes import OperationMode, by_name, unobserved
from pytest_modelhealth.adapters.tensors.state import tensors_of
from pytest_modelhealth.adapters.tensors.unpacking import is_strided, to_array
from pytest_modelhealth.adapters.torch.intercept import listening
from pytest_modelhealth.adapters.torch.layout import Layer, Layout
from pytest_modelhealth.adapters.torch.probes import layers
from pytest_modelhealth.adapters.torch.probes.subject import InputSpec, Subject, blaming
from pytest_modelhealth.adapters.torch.trees import copied, map_tensors, tensors_in
from pytest_modelhealth.compare.adapter import CannotProbe
from pytest_modelhealth.compare.canonical import noise
from pytest_modelhealth.compare.dealing import Dealing, best_dealing
from pytest_modelhealth.compare.sketches import sketch
from pytest_modelhealth.compare.traces import Array, Event, Sketch, Trace
from pytest_modelhealth.compare.values import TABLE, Plan, Values, total, trace_of
from pytest_modelhealth.dump.names import join

_MOST_PARTS = 4  # of a model whose parts are called one by one
_MOST_CALLS = 4  # of one layer in one pass
_FAINT = 0.05  # of a typical gradient

_Dealt = Sequence[tuple[str, Array]]  # canonical weights, by name


@dataclass(frozen=True)
class _Part:
    layout: Layout
    layer: Layer
    arguments: Any


class ValueRecorder:
    """Whoever drives the loop tells it what happens, unobserved by any mode."""

    def __init__(self, plan: Mapping[str, Any]) -> None:
        self._plan = cast(Plan, plan)
        self._values, self._steps = Values(), Trace([])
        self._layouts: dict[str, Layout] = {}
        self._dealings: dict[str, Dealing] = {}  # by the model's root
        self._called: set[str] = set()
        self._parts: dict[str, list[Sketch]] = defaultdict(list)  # of the step in progress, by role
        self._updates, self._is_off = 0, False
        self._draws_in_eval = False  # fixing the draws is slow, so it waits until one is seen
        self._updated: set[str] = set()
        self._before: dict[str, tuple[Array, Array]] = {}  # weights and their gradients
        self._buffers: dict[str, Array] = {}
        self._copies: list[tuple[Tensor, Array]] = []
        self._random_state: RandomState | None = None

    def call_begins(self, layout: Layout, layer: Layer, args: Any, kwargs: Any) -> None:
        is_new = layout.root not in self._layouts
        self._layouts[layout.root] = layout
        if is_new and (layout.is_sharded or any(map(is_lazy, tensors_of(layout.model)))):
            self._is_off = True
            self._values = Values(missing="it is sharded, or makes its weights as it runs")
        if self._is_off:
            return
        if is_new:
            self._note_start(layout, _together(_sketches(tensors_in((args, kwargs)))))
        if layer.name not in self._called and len(self._called) < _MOST_PARTS:
            # A later part may be fed by an earlier one, and so by the real weights.
            arguments = map_tensors(_stand_in, (args, kwargs)) if self._called else (args, kwargs)
            self._make_passes(_Part(layout, layer, arguments), may_deal=is_new)
            self._called.add(layer.name)
        if is_new:
            self._set_start(layout)
        self._parts["batch"] += _sketches(tensors_in((args, kwargs)))
        modes = [module.training for module in layer.module.modules()]
        self._parts["mode"].append(sketch(np.array([layer.module.training, all(modes)], float)))
        self._random_state = None if self._updates else RandomState()

    def follow_copies(self, model: nn.Module, modules: Iterable[nn.Module]) -> None:
        """Of these, the loop may update a twin of the model by hand, such as a moving average."""
        own = list(model.parameters())
        for module in () if self._plan.get("shared") else modules:
            tensors = list(module.parameters()) if type(module) is type(model) else []
            if any(map(is_lazy, (*tensors, *own))):
                continue
            if [one.shape for one in tensors] == [one.shape for one in own]:
                copies = (
                    a for a, b in zip(tensors, own, strict=True) if a is not b and not a.is_meta
                )
                self._copies += [(one, to_array(one)) for one in copies]

    def call_done(self, output: Any) -> None:
        if self._is_off:
            return
        self._parts["prediction"] += _sketches(layers.values_in(output))
        if before := self._random_state:
            now = RandomState()
            self._values.draws |= now.torch_differs(before) or now.host_differs(before)

    def before_update(self, optimizer: Optimizer) -> None:
        scale = getattr(optimizer, "grad_scale", None)  # which a fused step divides by
        held = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
        self._before = {
            name: (
                to_array(tensor),
                to_array(tensor.grad if scale is None else tensor.grad / float(scale)),
            )
            for name, tensor in self._parameters().items()
            if id(tensor) in held and tensor.grad is not None
        }

    def after_update(self, loss: float | None) -> None:
        before, tensors = self._before, self._parameters()
        gradients = self._gathered(lambda name: before[name][1] if name in before else None)
        together = total(gradients.items())
        # A mean that an idle parameter does not move, as it may come and go.
        typical = sum(one.size * one.rms**3 for one in gradients.values()) / (together.rms**2 or 1)
        faint = _FAINT * typical + 1e-30

        def update(name: str) -> Array | None:
            """Adam makes a full step of a gradient that is only rounding, so those weigh little."""
            if name not in before:
                return None
            moved, size = to_array(tensors[name]), np.abs(before[name][1])
            moved -= before[name][0]
            size /= size + faint
            moved *= size
            return moved

        with np.errstate(all="ignore"):
            updates = self._gathered(update)
        note = partial(self._note, number=self._updates)
        for role in ("mode", "batch", "prediction"):
            note(role, "", _together(self._parts[role]))
        note("loss", "", None if loss is None else sketch(np.array(loss)))
        note("gradient", "", together)
        for name, one in updates.items():
            if one.rms and name not in self._updated:
                self._updated.add(name)
                note("update", name, one)
        note("update", "", total(updates.items()))
        self._updates += 1
        self.discard_step()

    def discard_step(self) -> None:
        self._before = {}
        self._parts.clear()

    def finish(self) -> None:
        for layout in self._layouts.values():
            for name, tensor in _buffers(layout).items():
                if (start := self._buffers.get(name)) is not None and start.shape == tensor.shape:
                    with np.errstate(invalid="ignore"):  # a mask of -inf has not moved
                        moved = np.nan_to_num(to_array(tensor) - start)
                    self._note("buffer", name, sketch(moved))
        if not self._plan.get("shared"):
            moves = [sketch(to_array(tensor) - start) for tensor, start in self._copies]
            self._note("buffer", "", _together(moves))
        if self._dealings and not self._is_off:
            self._values.traces["shared steps" if self._plan.get("shared") else "steps"] = (
                self._steps
            )
        if "groups" in self._plan:
            dealings = self._dealings.values()
            self._values.heirs = {a: b for one in dealings for a, b in one.heirs().items()}
        for layout in list(self._layouts.values())[:1]:
            layout.header.probes[TABLE] = [self._values.plain(locations=True)]
            layout.header.revision += 1

    def _note(self, role: str, name: str, value: Sketch | None, number: int = 0) -> None:
        self._steps.events.append(Event.of(role, name, value, number))

    def _parameters(self) -> dict[str, Tensor]:
        layouts = () if self._is_off else self._layouts.values()
        return {k: v for layout in layouts for k, v in _keyed(layout).items()}

    def _gathered(self, array_of: Callable[[str], Array | None]) -> dict[str, Sketch]:
        dealings = self._dealings.values()
        return {name: sketch(array) for one in dealings for name, array in one.gathered(array_of)}

    def _note_start(self, layout: Layout, batch: Sketch) -> None:
        weights, buffers = _keyed(layout), _buffers(layout)
        self._buffers |= {name: to_array(tensor) for name, tensor in buffers.items()}
        events = self._values.traces.setdefault("start", Trace([])).events
        if not events:
            events.append(Event.of("batch", "", batch))
            self._values.state = random_checksum()
        self._values.is_half |= any(one.element_size() < 4 for one in weights.values())
        for role, tensors in (("weight", weights), ("buffer", buffers)):
            events += [Event.of(role, name, sketch(to_array(t))) for name, t in tensors.items()]
        shapes = {name: list(tensor.shape) for name, tensor in (buffers | weights).items()}
        groups = self._plan.get("groups") or [([(name, shapes[name])], [name]) for name in weights]
        own = [(olds, news) for olds, news in groups if all(map(shapes.__contains__, news))]
        self._dealings[layout.root] = Dealing(own, shapes)

    def _set_start(self, layout: Layout) -> None:
        if self._plan.get("shared"):
            _deal(layout, self._dealings[layout.root].weights())
            reseed(layout.header.run.seed or 0)
        if direction := self._plan.get("nudge"):
            layers.nudge(_keyed(layout), direction)
        torch.clear_autocast_cache()

    def _make_passes(self, part: _Part, *, may_deal: bool) -> None:
        root, plan, traces = part.layout.root, self._plan, self._values.traces
        names = ["eval", "train"] * ("groups" in plan or not plan.get("shared"))
        names += ["isolated"] * bool(plan.get("shared"))
        if may_deal and "reference" in plan:
            with suppress(CannotProbe):
                forward, old = partial(self._pass, part, "eval"), trace_of(plan["reference"])[0]
                own = {name for olds, _ in self._dealings[root].groups for name, _ in olds}
                movable = [one for one in plan["movable"] if own.issuperset(one)]
                self._dealings[root] = best_dealing(self._dealings[root], movable, old, forward)
        weights = list(self._dealings[root].weights())
        for name in names:
            try:
                trace = self._pass(part, name, self._dealings[root], weights)
            except CannotProbe as reason:
                self._values.missing = f"in {name} mode, {reason}"
                continue
            known = traces.setdefault(name, Trace([])).events
            counts = Counter(event.key[:2] for event in known)
            for event in trace.events:  # its keys count on from those of earlier parts
                event.key = (*event.key[:2], event.key[2] + counts[event.key[:2]])
            known += trace.events

    def _pass(self, part: _Part, name: str, dealing: Dealing, weights: _Dealt = ()) -> Trace:
        """In float32, which hides less than half precision does, but for the pass that trains."""
        trace, was_fixed = None, self._draws_in_eval
        traced = partial(self._traced, part, name, dealing, weights or list(dealing.weights()))
        if name != "train":
            with suppress(CannotProbe):
                trace = traced(widened=True)
        trace = trace or traced(widened=False)
        return (
            trace if self._draws_in_eval == was_fixed else self._pass(part, name, dealing, weights)
        )

    def _traced(
        self, part: _Part, name: str, dealing: Dealing, weights: _Dealt, *, widened: bool
    ) -> Trace:
        layout, is_training = part.layout, name == "train"
        subject = Subject(layout, InputSpec(), nullcontext)
        with ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(blaming(layout))
            trial = stack.enter_context(subject.trial("train" if is_training else "eval"))
            args, kwargs = copied(part.arguments)
            if widened:
                stack.enter_context(
                    torch.autocast(torch.device(layout.header.run.device).type, enabled=False)
                )
                args, kwargs = map_tensors(_widened, (args, kwargs))
                for tensor in (*_keyed(layout).values(), *_buffers(layout).values()):
                    tensor.data = _widened(tensor.data)
            _deal(layout, weights)
            if direction := self._plan.get("nudge"):
                layers.nudge(_keyed(layout), direction)
            if name == "isolated":
                stack.enter_context(listening(partial(_isolating, layout)))
            torch.clear_autocast_cache()
            reseed(0)
            tracer = layers.LayerTracer(trial.stack, sketch, backflow=is_training)
            before = RandomState()
            with tracer, _fixed_draws() if is_training or self._draws_in_eval else nullcontext():
                output = part.layer.module(*args, **kwargs)
                outputs = layers.values_in(output)
                if any(one.isnan().any() for one in outputs):
                    raise CannotProbe("the model gives NaN on canonical weights")
                tracer.note_prediction(output)
                if is_training and (loss := layers.pushed(output)).requires_grad:
                    loss.backward()
            self._draws_in_eval |= not is_training and RandomState().torch_differs(before)
            events = [
                e
                for e in tracer.trace.events
                if e.key[2] < _MOST_CALLS or e.operation == "prediction"
            ]
            if is_training:
                gradients = {k: v for k, v in _keyed(layout).items() if v.requires_grad}
                found = dealing.gathered(lambda key: _gradient(gradients.get(key)))
                events += [Event.of("gradient", key, sketch(array)) for key, array in found]
            return Trace([], events)


@contextmanager
def following(
    layout: Layout, optimizer: Optimizer, plan: Mapping[str, Any] | None
) -> Iterator[Callable[[float | None], None]]:
    """For the plugin's own loop, which passes each step's loss to the yielded function."""
    if plan is None:
        yield lambda loss: None
        return
    values, is_inside = ValueRecorder(plan), False

    def listener(call: Call) -> Call:
        def sketched(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            nonlocal is_inside
            layer = layout.layers.get(id(module))
            is_training = torch.is_grad_enabled() and graph_task_id() == -1
            if is_inside or layer is None or not is_training:
                return call(module, *args, **kwargs)
            with unobserved():
                values.call_begins(layout, layer, args, kwargs)
            is_inside = True
            try:
                output = call(module, *args, **kwargs)
            finally:
                is_inside = False
            with unobserved():
                values.call_done(output)
            return output

        return sketched

    def stepping(stepped: Optimizer, *arguments: object) -> None:
        if stepped is optimizer:
            values.before_update(optimizer)

    with listening(listener), register_optimizer_step_pre_hook(stepping):
        yield values.after_update
    values.finish()


def _keyed(layout: Layout) -> dict[str, Tensor]:
    """A tied parameter goes by the least of its names, whichever was declared first."""
    tensors = layers.parameters_of(layout)
    return {
        min([name, *layout.weights[name].info.aliases]): tensor
        for name, tensor in tensors.items()
        if type(tensor) is nn.Parameter and not tensor.is_meta
    }


def _buffers(layout: Layout) -> dict[str, Tensor]:
    return {
        join(layer.name, name): tensor
        for layer in layout.layers.values()
        for name, tensor in layer.module.named_buffers(recurse=False)
        if type(tensor) is Tensor and is_strided(tensor) and tensor.is_floating_point()
    }


def _deal(layout: Layout, weights: Iterable[tuple[str, Array]]) -> None:
    tensors = _buffers(layout) | _keyed(layout)
    for name, array in weights:
        tensors[name].data = torch.empty_like(tensors[name]).copy_(torch.as_tensor(array))


def _sketches(tensors: list[Tensor]) -> list[Sketch]:
    return [sketch(to_array(one)) for one in tensors if not one.is_meta]


def _together(parts: list[Sketch]) -> Sketch:
    """In any order, as the keys of a batch or the outputs may be."""
    return total((str(one.size), one) for one in parts)


def random_checksum() -> int:
    """Of the host's generators. It holds across versions, as their saved states may not."""
    for_torch, for_python = torch.Generator().set_state(torch.get_rng_state()), random.Random()
    for_python.setstate(random.getstate())
    (for_numpy := np.random.RandomState()).set_state(np.random.get_state())
    draws = (
        torch.randint(2**24, (), generator=for_torch, device="cpu").item(),
        for_python.random(),
        for_numpy.rand(),
    )
    return zlib.crc32(repr(list(map(float, draws))).encode())


def _gradient(tensor: Tensor | None) -> Array | None:
    if tensor is None:
        return None
    return to_array(torch.zeros_like(tensor) if tensor.grad is None else tensor.grad)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _noise_like(tensor: Tensor, key: str) -> Tensor:
    return torch.from_numpy(noise(key, tensor.numel())).view(tensor.shape).to(tensor)


def _stand_in(tensor: Tensor) -> Tensor:
    return (
        _noise_like(tensor, "input")
        if tensor.is_floating_point() and is_strided(tensor)
        else tensor
    )


def _isolating(layout: Layout, call: Call) -> Call:
    """Each layer with parameters hands on fixed numbers, once its own output has been noted."""

    def isolated(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        output, layer = call(module, *args, **kwargs), layout.layers.get(id(module))
        if layer is None or module is layout.model or next(module.parameters(), None) is None:
            return output
        first = next((one for one in layers.values_in(output) if one.is_floating_point()), None)
        return map_tensors(lambda x: _noise_like(x, layer.name) if x is first else x, output)

    return isolated


def _fixed_draws() -> OperationMode:
    """Dropout keeps every value, and still scales it. Noise is the same on every machine."""

    def handle(operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        result = operation(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded not in operation.tags:
            return result
        name, given = (
            operation.overloadpacket.__name__.rstrip("_"),
            by_name(operation, args, kwargs),
        )
        if name == "bernoulli":
            return result.fill_(1)
        if name == "native_dropout" and given["train"] is not False and given["p"] < 1:
            return args[0] / (1 - given["p"]), result[1].fill_(True)
        if name in ("randn", "randn_like", "normal"):
            return result.copy_(
                _noise_like(result, "draw") * given.get("std", 1) + given.get("mean", 0)
            )
        if name in ("rand", "rand_like", "uniform"):
            low, high = given.get("from", 0), given.get("to", 1)
            return result.copy_(low + (high - low) * (0.5 + _noise_like(result, "draw") / 12**0.5))
        return result

    return OperationMode(handle)
