"""Watches the plain calls of one forward pass and its loss, and changes none of their results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.private import DisableTorchFunction
from pytest_modelhealth.adapters.tensors.modes import unobserved
from pytest_modelhealth.adapters.torch.capture.activations import INPUT, OUTPUT, Activations
from pytest_modelhealth.adapters.torch.graphs import graph_root, leaves_behind
from pytest_modelhealth.adapters.torch.layout import Layer
from pytest_modelhealth.adapters.torch.probes.calls import (
    Frame,
    Op,
    Stack,
    is_loss,
    may_take_fast_path,
    seeing_calls,
)
from pytest_modelhealth.adapters.torch.probes.flow import Cut, Flow
from pytest_modelhealth.adapters.torch.probes.losses import Losses
from pytest_modelhealth.adapters.torch.probes.subject import Subject
from pytest_modelhealth.adapters.torch.probes.terms import Terms
from pytest_modelhealth.adapters.torch.probes.units import Sums, UnitWatcher
from pytest_modelhealth.adapters.torch.trees import tensors_in
from pytest_modelhealth.checks.kinds.collapsed_output import SUMS
from pytest_modelhealth.checks.kinds.detached_loss import DetachedTerm
from pytest_modelhealth.checks.kinds.no_gradient import Choice
from pytest_modelhealth.checks.kinds.unregistered import UnregisteredTensor
from pytest_modelhealth.dump.names import join
from pytest_modelhealth.dump.records import Node

# Calls that pick among the entries of one axis, with the position and default of that argument.
CHOICES = {
    "topk": (2, -1),
    "sort": (1, -1),
    "argsort": (1, -1),
    "multinomial": (9, -1),
    "gumbel_softmax": (4, -1),
    **dict.fromkeys(["argmax", "argmin", "max", "min"], (1, None)),
}
_MOST_OPTIONS = 1024  # more is a vocabulary, not a set of experts
UNIT_KINDS = ("dead-units", "saturated-units")
LOSS_KINDS = ("loss-misuse", "initial-loss")
# The calls that become nodes of the dump, beside the losses.
_NODE_CALLS = frozenset(
    """
    relu relu6 leaky_relu elu gelu silu mish softplus hardswish hardsigmoid hardtanh tanh
    sigmoid softmax log_softmax scaled_dot_product_attention dropout layer_norm rms_norm
    batch_norm group_norm normalize exp log sqrt
    """.split()
)


class Choices:
    def __init__(self) -> None:
        # By layer and number of options: the indices that each choice picked, where it tells.
        self._picks: dict[tuple[str, int], list[torch.Tensor]] = {}

    def see(self, layer: str, op: Op, scores: torch.Tensor, result: Any) -> None:
        position, default = CHOICES[op.name]
        axis = op.arg(position, "dim", default)
        has_axis = isinstance(axis, int) and -scores.ndim <= axis < scores.ndim
        if has_axis and scores.is_floating_point():
            picks = self._picks.setdefault((layer, scores.shape[axis]), [])
            if op.name in ("topk", "argmax", "max"):
                picks.append(tensors_in(result)[-1].flatten().clone())

    def results(self) -> Iterator[Choice]:
        for (layer, options), picks in self._picks.items():
            is_known = picks and options <= _MOST_OPTIONS
            picked = torch.cat(picks).unique().tolist() if is_known else []
            yield Choice(layer=layer, options=options, picked=picked)


class UnregisteredTensors:
    def __init__(self, stack: Stack, flow: Flow) -> None:
        self._stack, self._flow = stack, flow
        self._known = {id(weight.tensor) for weight in stack.layout.weights.values()}
        self._visited: set[Any] = set()
        # By id: the leaf, the tensor through which it was used, and where.
        self._found: dict[int, tuple[torch.Tensor, torch.Tensor, str, str | None]] = {}
        stack.on_enter.append(self._enter)

    def _enter(self, frame: Frame) -> None:
        if not self._stack.frames:  # what lies behind the model's inputs is not the model's
            self._visited.update(tensor.grad_fn for tensor in tensors_in(frame.arguments))

    def see(self, tensor: torch.Tensor) -> None:
        """Look at a call's input that requires a gradient."""
        if id(tensor) in self._known:
            return
        self._flow.notice_rewrapping(tensor)
        if self._flow.tags.get(tensor) is not None:
            return
        for leaf in [tensor] if tensor.grad_fn is None else leaves_behind(tensor, self._visited):
            is_new = id(leaf) not in self._known and id(leaf) not in self._found
            if is_new and self._flow.tags.get(leaf) is None:
                self._found[id(leaf)] = leaf, tensor, self._stack.path, self._stack.location()

    def results(self) -> list[UnregisteredTensor]:
        """Call after the backward pass: a tensor that no gradient reached is of no concern."""
        used = [found for found in self._found.values() if found[0].grad is not None]
        holders = self._holders() if used else {}
        results = []
        for leaf, through, layer, location in used:
            holder = holders.get(id(through)) or holders.get(id(leaf))
            if holder or isinstance(leaf, nn.Parameter):
                results.append(
                    UnregisteredTensor(
                        layer=layer, location=location, holder=holder, size=leaf.numel()
                    )
                )
        return results

    def _holders(self) -> dict[int, str]:
        """The attribute under which each tensor hides, by the tensor's id."""
        return {
            id(tensor): join(layer.node.name, name)
            for layer in self._stack.layout.layers.values()
            for name, value in (*vars(layer.module).items(), *private.buffers(layer.module).items())
            if name not in private.REGISTRIES
            for tensor in _tensors_held(value, depth=4)
        }


def _tensors_held(value: Any, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif depth and isinstance(value, Mapping | list | tuple | set):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_held(item, depth - 1)
    elif depth and not callable(value) and not isinstance(value, ModuleType):
        yield from _tensors_held(getattr(value, "__dict__", ()), depth - 1)


class Watcher:
    def __init__(self, subject: Subject, stack: Stack, activations: Activations | None) -> None:
        self._subject, self._stack, self._activations = subject, stack, activations
        self.flow = Flow(stack)
        self.units = UnitWatcher(stack, self.flow)
        self.losses = Losses(stack, self.flow)
        self.unregistered = UnregisteredTensors(stack, self.flow)
        self.terms = Terms(stack, self.flow)
        self.choices = Choices()
        self.sums = Sums()
        self.on_call: list[Callable[[Op], None]] = []
        self.outputs: list[list[Any]] = []  # the graph roots of each outermost call's outputs
        self.loss_roots: list[Any] = []
        self.cuts_in_loss: set[Cut] = set()
        self._node_owners: list[torch.Tensor] = []
        self._handlers = {
            name: (handle, kinds)
            for part, kinds in ((self.units, UNIT_KINDS), (self.losses, LOSS_KINDS))
            for name, handle in part.handlers().items()
        }
        self._call_layers: dict[tuple[str, str, str | None], Layer] = {}
        self._first_node = private.next_node_number()
        stack.on_leave.insert(0, self._leave)  # before the flow tags the output

    @contextmanager
    def watching(self) -> Iterator[None]:
        with seeing_calls(self._handle):
            yield
        self._stack.on_leave.remove(self._leave)  # a loop's next call may be under way, unwatched

    def root_of(self, tensor: torch.Tensor) -> Any:
        """Where the tensor's graph starts, to be walked once the pass is over."""
        root = graph_root(tensor)
        if isinstance(root, BackwardCFunction):  # in torch 2.6 it dies with its tensor
            self._node_owners.append(tensor)
        return root

    def note_loss(self, loss: torch.Tensor) -> None:
        with unobserved():
            self.cuts_in_loss |= self.flow.tag(loss).cuts
            self.loss_roots.append(self.root_of(loss))
            self._subject.note(DetachedTerm, self.terms.behind(loss))

    def _leave(self, frame: Frame, output: Any) -> None:
        if not may_take_fast_path(frame.layer.module):
            self._notice_unseen(tensors_in(output), frame.layer)
        if not self._stack.frames:
            self.outputs.append([self.root_of(t) for t in tensors_in(output) if t.requires_grad])

    def _notice_unseen(self, tensors: list[torch.Tensor], layer: Layer) -> None:
        """A new tensor that no call returned comes from code that a function mode cannot enter."""
        for tensor in tensors if self._activations else ():
            if self.flow.tags.get(tensor) is None and self._is_opaque(tensor.grad_fn):
                where = f"layer {layer.node.name}" if layer.node.name else "the model"
                reason = "runs code that cannot be looked into, such as TorchScript or vmap"
                self._subject.skip(f"{where} {reason}", *UNIT_KINDS)

    def _is_opaque(self, node: Any) -> bool:
        if node is None or private.node_number(node) < self._first_node:
            return False
        return not isinstance(node, BackwardCFunction)  # whose forward is Python, and was seen

    def _handle(self, op: Op, func: Any) -> Any:
        __tracebackhide__ = True
        with DisableTorchFunction():
            for see in self.on_call:
                see(op)
            inputs = op.inputs()
            learned = [tensor for tensor in inputs if tensor.requires_grad]
            roots = [self.root_of(tensor) for tensor in learned]
            call = self._before(op, inputs, learned)
            self.terms.before(op, inputs)
        result = func(*op.args, **op.kwargs)
        with DisableTorchFunction():
            self.flow.after(op, inputs, roots, result, call.node if call else None)
            self.terms.see(op, inputs, result)
            if op.name in SUMS and self._stack.frames and learned:
                self.sums.see(inputs[0], result)
            elif op.name in CHOICES and self._stack.frames and inputs:
                self.choices.see(self._stack.path, op, inputs[0], result)
            elif op.name in ("view", "reshape") and learned:
                self.losses.note_reshape(inputs[0], result)
            if call and self._activations:
                self._activations.measure(call, OUTPUT, result)
        return result

    def _before(
        self, op: Op, inputs: list[torch.Tensor], learned: list[torch.Tensor]
    ) -> Layer | None:
        frames = self._stack.frames
        if not learned and not torch.is_grad_enabled():
            return None
        if frames:
            self._notice_unseen(learned, frames[-1].layer)
            # A sum of losses may start from a 0 that requires a gradient. That is no weight.
            is_total = op.name in ("add", "stack") and sum(not t.ndim for t in inputs) > 1
            for tensor in () if is_total else learned:
                self.unregistered.see(tensor)
        if op.name in self._handlers and torch.is_grad_enabled():
            handle, kinds = self._handlers[op.name]
            with self._subject.measuring(*kinds):
                handle(op)
        is_node = op.name in _NODE_CALLS or is_loss(op.name)
        if not is_node or self._activations is None or self._stack.foreign:
            return None
        if frames and frames[-1].layer.is_stock:
            return None
        call = self._call_layer(op)
        call.node.calls += 1
        self._activations.measure(call, INPUT, tuple(inputs))
        return call

    def _call_layer(self, op: Op) -> Layer:
        """The node of a plain call: one for each line of a layer that makes it."""
        layout, frames, location = self._stack.layout, self._stack.frames, self._stack.location()
        path = self._stack.path if frames else join(layout.root, "loss")
        if (path, op.name, location) not in self._call_layers:
            name, repeat = join(path, f"{op.name}()"), 1
            while name in layout.header.nodes:
                repeat += 1
                name = join(path, f"{op.name}_{repeat}()")
            node = Node(name, [op.name], layout.root, is_call=True, location=location)
            layout.header.nodes[name] = node
            self._call_layers[path, op.name, location] = Layer(
                name, layout.model, node, is_stock=True
            )
        call = self._call_layers[path, op.name, location]
        call.keep = bool(frames) and frames[-1].layer.keep
        return call
