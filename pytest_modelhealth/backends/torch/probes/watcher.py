"""Watches the plain calls of one forward pass and its loss, and changes none of their results."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import DisableTorchFunction

from pytest_modelhealth.backends.torch.activations import INPUT, OUTPUT, Activations
from pytest_modelhealth.backends.torch.layout import Layer
from pytest_modelhealth.backends.torch.probes.calls import Frame, Op, Stack, seeing_calls
from pytest_modelhealth.backends.torch.probes.dormant import CANCELLED, SUMS
from pytest_modelhealth.backends.torch.probes.flow import Cut, Flow, graph_root
from pytest_modelhealth.backends.torch.probes.losses import Losses
from pytest_modelhealth.backends.torch.probes.strays import Strays
from pytest_modelhealth.backends.torch.probes.subject import Subject
from pytest_modelhealth.backends.torch.probes.units import Units
from pytest_modelhealth.backends.torch.trees import tensors_in
from pytest_modelhealth.dump.names import join
from pytest_modelhealth.dump.records import Node

UNIT_KINDS = ("dead-units", "saturated-units")
LOSS_KINDS = ("loss-misuse", "initial-loss")
# The calls that become nodes of the dump, beside the losses.
_NODE_CALLS = frozenset(
    [
        "relu",
        "relu6",
        "leaky_relu",
        "elu",
        "gelu",
        "silu",
        "mish",
        "softplus",
        "hardswish",
        "hardsigmoid",
        "hardtanh",
        "tanh",
        "sigmoid",
        "softmax",
        "log_softmax",
        "scaled_dot_product_attention",
        "dropout",
        "layer_norm",
        "rms_norm",
        "batch_norm",
        "group_norm",
        "normalize",
        "exp",
        "log",
        "sqrt",
        "cross_entropy",
        "binary_cross_entropy",
        "kl_div",
        "binary_cross_entropy_with_logits",
    ]
)
# Calls that pick among the entries of one axis, with the position and default of that argument.
_CHOICES = {
    "topk": (2, -1),
    "sort": (1, -1),
    "argsort": (1, -1),
    "multinomial": (9, -1),
    "gumbel_softmax": (4, -1),
    **dict.fromkeys(["argmax", "argmin", "max", "min"], (1, None)),
}


class Watcher:
    def __init__(self, subject: Subject, stack: Stack, activations: Activations | None) -> None:
        self._subject, self._stack, self._activations = subject, stack, activations
        self.flow = Flow(stack)
        self.units = Units(stack, self.flow)
        self.losses = Losses(stack, self.flow)
        self.strays = Strays(stack, self.flow)
        # By layer and number of options: the indices that each choice picked, where it tells.
        self.choices: dict[tuple[str, int], list[torch.Tensor]] = {}
        self.outputs: list[list[Any]] = []  # the graph roots of each outermost call's outputs
        self._remainders: list[torch.Tensor] = []
        self.loss_roots: list[Any] = []
        self.cuts_in_loss: set[Cut] = set()
        self._handlers = {
            name: (handle, kinds)
            for part, kinds in ((self.units, UNIT_KINDS), (self.losses, LOSS_KINDS))
            for name, handle in part.handlers().items()
        }
        self._call_layers: dict[tuple[str, str, str | None], Layer] = {}
        stack.on_leave.append(self._leave)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with seeing_calls(self._handle):
            yield

    def note_loss(self, loss: torch.Tensor) -> None:
        with DisableTorchFunction():
            self.cuts_in_loss |= self.flow.tag(loss).cuts
            self.loss_roots.append(graph_root(loss))

    def _leave(self, frame: Frame, output: Any) -> None:
        if not self._stack.frames:
            self.outputs.append([graph_root(t) for t in tensors_in(output) if t.requires_grad])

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
                self._note_sum(inputs[0], result)
            elif op.name in _CHOICES and self._stack.frames and inputs:
                self._note_choice(op, inputs[0], result)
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
            for tensor in learned:
                self.strays.see(tensor)
        if op.name in self._handlers and torch.is_grad_enabled():
            handle, kinds = self._handlers[op.name]
            with self._subject.measuring(*kinds):
                handle(op)
        is_node = op.name in _NODE_CALLS or op.name.endswith("_loss")
        if not is_node or self._activations is None or self._stack.foreign:
            return None
        if frames and frames[-1].layer.is_stock:
            return None
        call = self._call_layer(op)
        call.node.calls += 1
        self._activations.measure(call, INPUT, tuple(inputs))
        return call

    def cancels_somewhere(self) -> bool:
        """Whether some sum in the model left only rounding noise."""
        return bool(self._remainders) and bool(torch.stack(self._remainders).min() < CANCELLED)

    def _note_sum(self, given: torch.Tensor, result: torch.Tensor) -> None:
        if (
            not given.is_nested
            and given.layout == torch.strided
            and result.numel() > 1
            and given.numel()
        ):
            size = given.detach()[0].abs().mean().clamp(min=1e-30)
            self._remainders.append((result.detach().abs().mean() / size).float())

    def _note_choice(self, op: Op, scores: torch.Tensor, result: Any) -> None:
        position, default = _CHOICES[op.name]
        axis = op.arg(position, "dim", default)
        if (
            isinstance(axis, int)
            and scores.is_floating_point()
            and -scores.ndim <= axis < scores.ndim
        ):
            picks = self.choices.setdefault((self._stack.path, scores.shape[axis]), [])
            if op.name in ("topk", "argmax", "max"):
                picks.append(tensors_in(result)[-1].flatten().clone())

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
