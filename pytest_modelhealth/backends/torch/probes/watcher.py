"""Watches the plain calls of one forward pass and its loss, and changes none of their results."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import DisableTorchFunction
from torch.autograd.function import BackwardCFunction

from pytest_modelhealth.backends.torch.capture.activations import INPUT, OUTPUT, Activations
from pytest_modelhealth.backends.torch.graphs import graph_root
from pytest_modelhealth.backends.torch.layout import Layer
from pytest_modelhealth.backends.torch.modes import unobserved
from pytest_modelhealth.backends.torch.probes.calls import (
    Frame,
    Op,
    Stack,
    is_loss,
    may_take_fast_path,
    seeing_calls,
)
from pytest_modelhealth.backends.torch.probes.choices import CHOICES, Choices
from pytest_modelhealth.backends.torch.probes.flow import Cut, Flow
from pytest_modelhealth.backends.torch.probes.losses import Losses
from pytest_modelhealth.backends.torch.probes.strays import Strays
from pytest_modelhealth.backends.torch.probes.subject import Subject
from pytest_modelhealth.backends.torch.probes.units import Sums, UnitWatcher
from pytest_modelhealth.backends.torch.trees import tensors_in
from pytest_modelhealth.checks.kinds.collapsed_output import SUMS
from pytest_modelhealth.dump.names import join
from pytest_modelhealth.dump.records import Node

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


class Watcher:
    def __init__(self, subject: Subject, stack: Stack, activations: Activations | None) -> None:
        self._subject, self._stack, self._activations = subject, stack, activations
        self.flow = Flow(stack)
        self.units = UnitWatcher(stack, self.flow)
        self.losses = Losses(stack, self.flow)
        self.strays = Strays(stack, self.flow)
        self.choices = Choices()
        self.sums = Sums()
        self.outputs: list[list[Any]] = []  # the graph roots of each outermost call's outputs
        self.loss_roots: list[Any] = []
        self.cuts_in_loss: set[Cut] = set()
        self._handlers = {
            name: (handle, kinds)
            for part, kinds in ((self.units, UNIT_KINDS), (self.losses, LOSS_KINDS))
            for name, handle in part.handlers().items()
        }
        self._call_layers: dict[tuple[str, str, str | None], Layer] = {}
        self._first_node = torch.autograd._get_sequence_nr()
        stack.on_leave.insert(0, self._leave)  # before the flow tags the output

    @contextmanager
    def watching(self) -> Iterator[None]:
        with seeing_calls(self._handle):
            yield

    def note_loss(self, loss: torch.Tensor) -> None:
        with unobserved():
            self.cuts_in_loss |= self.flow.tag(loss).cuts
            self.loss_roots.append(graph_root(loss))

    def _leave(self, frame: Frame, output: Any) -> None:
        if not may_take_fast_path(frame.layer.module):
            self._notice_unseen(tensors_in(output), frame.layer)
        if not self._stack.frames:
            self.outputs.append([graph_root(t) for t in tensors_in(output) if t.requires_grad])

    def _notice_unseen(self, tensors: list[torch.Tensor], layer: Layer) -> None:
        """A new tensor that no call returned comes from code that a function mode cannot enter."""
        for tensor in tensors if self._activations else ():
            if self.flow.tags.get(tensor) is None and self._is_opaque(tensor.grad_fn):
                where = f"layer {layer.node.name}" if layer.node.name else "the model"
                reason = "runs code that cannot be looked into, such as TorchScript or vmap"
                self._subject.skip(f"{where} {reason}", *UNIT_KINDS)

    def _is_opaque(self, node: Any) -> bool:
        if node is None or node._sequence_nr() < self._first_node:
            return False
        return not isinstance(node, BackwardCFunction)  # whose forward is Python, and was seen

    def _handle(self, op: Op, func: Any) -> Any:
        __tracebackhide__ = True
        with DisableTorchFunction():
            inputs = op.inputs()
            learned = [tensor for tensor in inputs if tensor.requires_grad]
            roots = [graph_root(tensor) for tensor in learned]
            call = self._before(op, inputs, learned)
        result = func(*op.args, **op.kwargs)
        with DisableTorchFunction():
            self.flow.after(op, inputs, roots, result, call.node if call else None)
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
            for tensor in learned:
                self.strays.see(tensor)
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
