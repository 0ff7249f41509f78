"""Every call of one pass, as events. Made only on doubt."""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from enum import Enum, auto
from traceback import walk_stack
from typing import Any

import torch
from torch import nn

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.tensors.unpacking import is_strided, to_array
from pytest_modelhealth.adapters.torch.probes.calls import Op, Stack, TensorMap, seeing_calls
from pytest_modelhealth.adapters.torch.probes.flow import LEAVE_TORCH
from pytest_modelhealth.adapters.torch.trees import tensors_in
from pytest_modelhealth.compare.adapter import Patch
from pytest_modelhealth.compare.traces import Chance, Event, ancestry

_THRESHOLDS = frozenset("lt le gt ge floor round ceil heaviside".split())
_SHAPING = frozenset("to type_as float view reshape unsqueeze expand expand_as".split())
_SCALING, _ADDING = frozenset("mul div truediv".split()), frozenset("add radd sub".split())


class _Holds(Enum):
    """What a tensor holds, if not anything learned or read from the batch."""

    CONSTANTS = auto()
    UNIFORM = auto()
    NORMAL = auto()
    NOISE = auto()  # normal values times a constant
    FACTOR = auto()  # noise around a constant


class Draws:
    def __init__(self, made_by: TensorMap[Event]) -> None:
        self._made_by = made_by
        self._holds: dict[Event, _Holds | None] = {}

    def see(self, event: Event, op: Op, output: torch.Tensor, batch: Collection[int]) -> None:
        """`batch` has the ids of the model's arguments."""
        inputs = [] if op.copies_form_only else op.inputs()
        is_in_place = bool(inputs) and inputs[0] is output
        if op.name in _SHAPING:
            inputs = inputs[:1]
        elif is_in_place and op.name in ("uniform", "normal", "bernoulli"):
            inputs = inputs[1:]
        given = {self._held(tensor, batch) for tensor in inputs} - {_Holds.CONSTANTS}
        if _is_active_dropout(op):
            event.chance = Chance.MASK
        elif op.name == "bernoulli":
            odds = torch.as_tensor(op.arg(1, "p", 0.5 if is_in_place else op.args[0]))
            # Odds that depend on the data are a distribution, which is sampled on purpose.
            is_mask = not any(one.reads_input for one in event.parents[is_in_place:])
            event.chance = Chance.MASK if is_mask and ((odds > 0) & (odds < 1)).any() else None
        elif op.name.startswith("randint"):
            is_coin = 2 in [one for one in op.args[:3] if isinstance(one, int)]
            event.chance = Chance.MASK if is_coin else None
        elif op.name in ("rand", "rand_like", "uniform"):
            event.chance = None if op.arg(1, "from") and is_in_place else Chance.UNIFORM
            self._holds[event] = _Holds.UNIFORM
        elif op.name in ("randn", "randn_like", "normal"):
            is_scaled = op.name == "normal" and len(op.args) + len(op.kwargs) > 1
            if not given and not _is_sampling_a_distribution():
                self._holds[event] = _Holds.NOISE if is_scaled else _Holds.NORMAL
        else:
            self._follow(event, op, given)

    def _follow(self, event: Event, op: Op, given: set[_Holds | None]) -> None:
        name = op.name
        if not given:
            is_random = name.startswith("rand") or name in ("multinomial", "exponential")
            self._holds[event] = None if is_random else _Holds.CONSTANTS
        elif _Holds.UNIFORM in given and not event.reads_input:
            event.chance = Chance.THRESHOLD if name in _THRESHOLDS else None
            self._holds[event] = _Holds.UNIFORM if name in _SHAPING | _SCALING | _ADDING else None
        elif name in _SHAPING:
            self._holds[event] = given.pop()
        elif given <= {_Holds.NORMAL, _Holds.NOISE} and name in _SCALING:
            self._holds[event] = _Holds.NOISE
        elif given == {_Holds.NOISE} and name in _ADDING:
            self._holds[event] = _Holds.FACTOR
        elif event.reads_input and (
            (name in _ADDING and not given.isdisjoint([_Holds.NOISE, _Holds.FACTOR]))
            or (name == "mul" and _Holds.FACTOR in given)
        ):
            event.chance = Chance.NOISE

    def _held(self, tensor: torch.Tensor, batch: Collection[int]) -> _Holds | None:
        if event := self._made_by.get(tensor):
            return self._holds.get(event)
        is_fixed = id(tensor) not in batch and not isinstance(tensor, nn.Parameter)
        return _Holds.CONSTANTS if is_fixed and not tensor.requires_grad else None

    def excuse_targets(self, events: Sequence[Event], results: Sequence[Event]) -> None:
        """Noise that is also returned or used again is a target to predict, as in denoising."""
        for event in (one for one in events if one.chance is Chance.NOISE):
            noise = {
                one
                for one in ancestry(p for p in event.parents if not p.reads_input)
                if self._holds.get(one) in (_Holds.NORMAL, _Holds.NOISE)
            }
            others = (one for one in events if one is not event and not self._holds.get(one))
            if noise.intersection(results) or any(noise.intersection(o.parents) for o in others):
                event.chance = None


def _is_sampling_a_distribution() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(sys._getframe()))
    return any(str(name).startswith("torch.distributions.") for name in modules)


def _is_active_dropout(op: Op) -> bool:
    if op.name == "scaled_dot_product_attention":
        return bool(op.arg(4, "dropout_p"))
    if op.name == "multi_head_attention_forward":
        return bool(op.arg(10, "dropout_p") and op.arg(13, "training", True))
    if op.name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        layers, rate, training = [a for a in op.args if isinstance(a, int | float)][1:4]
        return bool(layers > 1 and rate and training)
    if "dropout" in op.name:
        return bool(op.arg(1, "p") and op.arg(2, "training", op.kwargs.get("train")))
    return False


class Tracer:
    def __init__(self, stack: Stack, *, values: bool = False, patch: Patch | None = None) -> None:
        self.stack = stack
        self.events: list[Event] = []
        self._keeps_values, self._patch = values, patch
        self._made_by: TensorMap[Event] = TensorMap()
        self._counts: Counter[tuple[str, str]] = Counter()
        self._node_numbers: list[int] = []
        self._positions: dict[Event, int] = {}
        self.draws = Draws(self._made_by)

    def tracing(self) -> AbstractContextManager[None]:
        return seeing_calls(self._handle)

    def event_of(self, tensor: torch.Tensor) -> Event | None:
        return self._made_by.get(tensor)

    def maker_of(self, node: Any) -> Event | None:
        """The call that put a node into the autograd graph, found by the node's number."""
        index = bisect_right(self._node_numbers, private.node_number(node))
        return self.events[index] if index < len(self.events) else None

    def _handle(self, op: Op, func: Any) -> Any:
        result = func(*op.args, **op.kwargs)
        inputs = [] if op.copies_form_only else op.inputs()
        parents = [event for tensor in inputs if (event := self._made_by.get(tensor))]
        parents.sort(key=self._positions.__getitem__)
        frames, layer, location = self.stack.frames, self.stack.path, self.stack.location()
        given = set(map(id, tensors_in(frames[0].arguments))) if frames else set()
        reads_input = any(one.reads_input for one in parents) or any(id(t) in given for t in inputs)
        for parent in parents if op.name in LEAVE_TORCH else ():
            parent.left_framework = True
        for output in op.outputs(result):
            self._counts[layer, op.name] += 1
            key = layer, op.name, self._counts[layer, op.name]
            shape = tuple(output.shape) if is_strided(output) else None
            event = Event(op.name, layer, location, key, parents, shape, reads_input)
            if self._keeps_values and shape is not None and frames and not output.is_meta:
                self.draws.see(event, op, output, given)
                self._keep_value(event, output)
            self._positions[event] = len(self.events)
            self.events.append(event)
            self._node_numbers.append(private.next_node_number())
            self._made_by.set(output, event)
        return result

    def _keep_value(self, event: Event, output: torch.Tensor) -> None:
        event.value = to_array(output)
        event.epsilon = torch.finfo(output.dtype).eps if output.is_floating_point() else 0.0
        if self._patch and (value := self._patch(event)) is not None:
            output.data = torch.from_numpy(value).to(output)
            event.value = value
