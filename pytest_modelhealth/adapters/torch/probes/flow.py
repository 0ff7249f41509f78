"""Follows each tensor from call to call: which modules made it, and where its graph was cut."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pytest_modelhealth.adapters.tensors.unpacking import PLAIN
from pytest_modelhealth.adapters.torch.probes.calls import Frame, Op, Stack, TensorMap, is_loss
from pytest_modelhealth.adapters.torch.trees import tensors_in
from pytest_modelhealth.dump.records import Node

# Past this many, a container stands for its sources, or a residual stream would list every block.
MOST_SOURCES = 32
# Past this many, the cuts of one line count as one, or a recurrence would take quadratic time.
MOST_CUTS = 16
SQUASHES = ("softmax", "log_softmax", "sigmoid", "tanh", "relu")
_KEEP_VALUES = frozenset(
    """
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze transpose permute
    movedim t T mT contiguous clone to type type_as float double getitem dropout
    """.split()
)
LEAVE_TORCH = frozenset("item tolist numpy array float int bool index dlpack".split())


@dataclass(eq=False)
class Cut:
    """A place where values went on without their gradient."""

    layer: str
    location: str | None
    operation: str
    producer: str | None  # the module whose output was cut, if it was just that
    roots: list[Any] = field(default_factory=list)  # graph nodes and leaves behind the cut
    left_torch: bool = False  # as a list or an array, which cannot be followed further
    is_loss_term: bool = False  # a loss function's own result became a plain number


class BoundedOutput(NamedTuple):
    """The softmax, sigmoid or other bounded function whose values a tensor holds."""

    function: str
    layer: str
    location: str | None
    earlier: BoundedOutput | None


class Tag(NamedTuple):
    sources: frozenset[str] = frozenset()  # the nearest modules upstream
    calls: frozenset[str] = frozenset()  # the plain calls since those modules
    cuts: frozenset[Cut] = frozenset()
    producer: str | None = None  # the outermost module that returned this very tensor
    squash: BoundedOutput | None = None


UNTAGGED = Tag()


class Flow:
    def __init__(self, stack: Stack) -> None:
        self.tags: TensorMap[Tag] = TensorMap()
        self.cuts: list[Cut] = []
        self._stack = stack
        self._nodes = stack.layout.header.nodes
        self._cuts_at: defaultdict[tuple[str | None, ...], list[Cut]] = defaultdict(list)
        self._no_grad: Cut | None = None
        self._last_at: dict[int, tuple[Any, Tag, torch.Size]] = {}  # what was made at an address
        self._entered: set[str] = set()
        self._last_entered: Frame | None = None
        stack.on_enter.append(self._enter)
        stack.on_leave.append(self._leave)

    def tag(self, tensor: torch.Tensor) -> Tag:
        return self.tags.get(tensor) or UNTAGGED

    def joined(self, tensors: list[torch.Tensor]) -> Tag:
        sources, calls, cuts = UNTAGGED[:3]
        for tensor in tensors:
            if tag := self.tags.get(tensor):
                sources, calls = sources | tag.sources, calls | tag.calls
                cuts = cuts | tag.cuts if cuts else tag.cuts
        return Tag(sources, calls, cuts)

    def after(
        self, op: Op, inputs: list[torch.Tensor], roots: list[Any], result: Any, node: Node | None
    ) -> None:
        """`roots` holds the graph nodes that the inputs had before the call."""
        outputs = op.outputs(result)
        if not outputs and op.name not in LEAVE_TORCH:
            return
        if op.copies_form_only:
            inputs, roots = [], []
        tag = self.joined(inputs)
        cuts, calls = tag.cuts, tag.calls
        if torch.is_grad_enabled():
            self._no_grad = None
        if node is not None:
            link(node.inputs, tag.sources)
            calls |= {node.name}
        cut = None
        # Under no_grad a view still claims to require a gradient, but passes none back.
        attached = [output.requires_grad and torch.is_grad_enabled() for output in outputs]
        if roots and not (attached and all(attached)):
            cut = self._cut(op, inputs, roots)
        if not outputs and op.name != "bool":  # a yes or no, as for validation, carries no values
            for escaped in (*cuts, *filter(None, [cut])):
                escaped.left_torch = True
        squash = self._squash(op, inputs)
        for output, is_attached in zip(outputs, attached, strict=True):
            severed = cuts | {cut} if cut and not is_attached else cuts
            self.tags.set(output, Tag(tag.sources, calls, severed, None, squash))
            if address := _address(output):
                # A view's memory may be an older tensor's, such as an unregistered weight's.
                root = output.grad_fn if tag.sources or output._base is None else None
                self._last_at[address] = root, tag, output.shape

    def notice_rewrapping(self, tensor: torch.Tensor) -> None:
        """`nn.Parameter(x)` and `Variable(x)` are no calls, but their result shares x's memory."""
        if tensor.grad_fn is None and self.tags.get(tensor) is None and _address(tensor):
            root, tag, shape = self._last_at.get(_address(tensor), (None, UNTAGGED, None))
            if root is not None and shape == tensor.shape:
                name = "nn.Parameter" if isinstance(tensor, torch.nn.Parameter) else "Variable"
                self.cuts.append(Cut(self._stack.path, self._stack.location(), name, None, [root]))
                self.tags.set(tensor, tag._replace(cuts=tag.cuts | {self.cuts[-1]}))

    def _squash(self, op: Op, inputs: list[torch.Tensor]) -> BoundedOutput | None:
        if op.name in SQUASHES:
            earlier = self.tag(inputs[0]).squash
            return BoundedOutput(op.name, self._stack.path, self._stack.location(), earlier)
        return self.tag(inputs[0]).squash if inputs and op.name in _KEEP_VALUES else None

    def _cut(self, op: Op, inputs: list[torch.Tensor], roots: list[Any]) -> Cut:
        if torch.is_grad_enabled():
            producer = self.tag(inputs[0]).producer
            cut = Cut(self._stack.path, self._stack.location(), op.name, producer)
            calls = (self._nodes[name].class_name for name in self.tag(inputs[0]).calls)
            cut.is_loss_term = op.name in ("item", "float") and any(map(is_loss, calls))
            cut = self._listed(cut)
        else:
            cut = self._no_grad = self._no_grad or self._listed(self._no_grad_cut())
        cut.roots += roots
        return cut

    def _listed(self, cut: Cut) -> Cut:
        alike = self._cuts_at[cut.layer, cut.location, cut.operation, cut.producer]
        if len(alike) < MOST_CUTS:
            alike.append(cut)
            self.cuts.append(cut)
        return alike[-1]

    def _no_grad_cut(self) -> Cut:
        """Blame the layer that turned autograd off, not the first one to run without it."""
        frames = self._stack.frames
        depth = sum(frame.had_gradients for frame in frames)
        if depth == len(frames):
            return Cut(self._stack.path, self._stack.location(), "no_grad", None)
        callee = frames[depth].layer.node
        caller = frames[depth - 1].layer.node.name if depth else callee.name
        return Cut(caller, callee.location, "no_grad", callee.name)

    def _enter(self, frame: Frame) -> None:
        self._last_entered = frame
        node, tensors = frame.layer.node, tensors_in(frame.arguments)
        if not self._stack.frames:
            for tensor in tensors:
                self.tags.set(tensor, self.tag(tensor))
        tag = self.joined(tensors)
        if node.name not in self._entered:
            self._entered.add(node.name)
            main = self.tag(tensors[0]) if tensors else UNTAGGED
            node.glued = bool(main.sources) and main.producer is None
        link(node.inputs, tag.sources)
        if node.is_leaf:
            for call in tag.calls:
                link(self._nodes[call].outputs, frozenset([node.name]))

    def _leave(self, frame: Frame, output: Any) -> None:
        name, called_none = frame.layer.node.name, self._last_entered is frame
        for tensor in tensors_in(output):
            tag = self.tags.get(tensor) or self.joined(tensors_in(frame.arguments))
            if called_none or len(tag.sources) > MOST_SOURCES:
                tag = Tag(frozenset([name]), frozenset(), tag.cuts, name, tag.squash)
            self.tags.set(tensor, Tag(*tag[:3], name, tag.squash))


def _address(tensor: torch.Tensor) -> int:
    try:
        is_plain = type(tensor) in PLAIN and not tensor.is_nested
        return tensor.data_ptr() if is_plain else 0
    except RuntimeError:  # sparse and functorch tensors have none
        return 0


def link(edges: list[str], names: frozenset[str]) -> None:
    edges += sorted(names.difference(edges))
