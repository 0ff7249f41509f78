"""Why a parameter got no gradient or a faint one, and whether anything would give it one.

Those are zero-initialised factors, layer scales, and the half-shut gates of a recurrent layer.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.devices import reseed
from pytest_modelhealth.adapters.listeners import Call
from pytest_modelhealth.adapters.torch.graphs import touched
from pytest_modelhealth.adapters.torch.intercept import listening
from pytest_modelhealth.adapters.torch.layout import Weight
from pytest_modelhealth.adapters.torch.probes.calls import Frame
from pytest_modelhealth.adapters.torch.probes.subject import Replay, Subject, Trial, blaming
from pytest_modelhealth.adapters.torch.probes.trace import Tracer
from pytest_modelhealth.adapters.torch.probes.variants import fresh_sample
from pytest_modelhealth.adapters.torch.probes.watcher import Watcher
from pytest_modelhealth.adapters.torch.trees import tensors_in
from pytest_modelhealth.checks.kinds.no_gradient import Detach
from pytest_modelhealth.checks.kinds.vanishing_gradient import SwitchedOnGradients
from pytest_modelhealth.compare.adapter import Mode, ModelRaised
from pytest_modelhealth.dump.facts import Site

# By how much to shift the bias of each gate, so that it lets 88% of the input through.
_OPEN_GATES = {(nn.LSTM, nn.LSTMCell): (2, 0, 0, 2), (nn.GRU, nn.GRUCell): (0, -2, 0)}
Facts = dict[str, Any]  # fields of MissingGradient
MOST_NUDGES = 8
FRESH_BATCHES = 3
MOST_DRAWS = 24


def gate_shifts(weight: Weight) -> tuple[int, ...]:
    if not weight.name.rpartition(".")[2].startswith("bias_ih"):
        return ()
    return next((s for cls, s in _OPEN_GATES.items() if isinstance(weight.owner.module, cls)), ())


def switch_on(weights: list[Weight]) -> None:
    generator = torch.Generator().manual_seed(0)
    for weight in weights:
        data = weight.tensor.data
        if shifts := gate_shifts(weight):
            each = data.new_tensor(shifts).repeat_interleave(len(data) // len(shifts))
            weight.tensor.data = data + each
        elif weight.tensor is private.parameters(weight.owner.module).get("bias"):
            weight.tensor.data = torch.zeros_like(
                data
            )  # it gates nothing, and would drown a signal
        else:
            is_matrix = sum(size > 1 for size in data.shape) > 1
            scale = data[0].numel() ** -0.5 if is_matrix else 0.1
            weight.tensor.data = (scale * torch.randn(data.shape, generator=generator)).to(data)


def measure_gradients(subject: Subject, replay: Replay, dormant: list[Weight]) -> None:
    """The norm of the gradient at each layer's output."""
    squares: dict[str, float] = {}

    def await_gradient(frame: Frame, output: Any) -> None:
        def arrived(gradient: torch.Tensor | None) -> None:
            if gradient is not None and not gradient.is_nested:
                name, square = (
                    frame.layer.node.name,
                    gradient.to_dense().cpu().abs().double().square().sum(),
                )
                squares[name] = squares.get(name, 0.0) + float(square)

        for tensor in tensors_in(output):
            if touched(tensor.grad_fn) is not None:
                tensor.register_hook(arrived)

    with subject.trial("train") as trial, blaming(subject.layout):
        switch_on(dormant)
        trial.stack.on_leave.append(await_gradient)
        replay().backward()
    norms = {name: total**0.5 for name, total in squares.items()}
    subject.note(SwitchedOnGradients, [SwitchedOnGradients(norms=norms)])


class Reach:
    """Which of some parameters lie behind each node of an autograd graph, as a bit set."""

    def __init__(self, weights: list[Weight]) -> None:
        self._weights = weights
        self._bits = {id(weight.tensor): 1 << index for index, weight in enumerate(weights)}
        self.of_node: dict[Any, int] = {None: 0}

    def bits(self, roots: Iterable[Any]) -> int:
        total = 0
        for root in roots:
            is_leaf = isinstance(root, torch.Tensor)
            total |= self._bits.get(id(root), 0) if is_leaf else self._walk(root)
        return total

    def weights(self, bits: int) -> list[Weight]:
        return [w for index, w in enumerate(self._weights) if bits >> index & 1] if bits else []

    def _walk(self, root: Any) -> int:
        waiting = [root]
        while waiting:
            node = waiting[-1]
            behind = [] if node in self.of_node else [edge for edge, _ in node.next_functions]
            if unvisited := [edge for edge in behind if edge not in self.of_node]:
                waiting += unvisited
                continue
            waiting.pop()
            if node not in self.of_node:
                bits = self._bits.get(id(getattr(node, "variable", None)), 0)
                for edge in behind:
                    bits |= self.of_node[edge]
                self.of_node[touched(node)] = bits
        return self.of_node[root]


def read_first_pass(watcher: Watcher, weights: list[Weight]) -> dict[Weight, Facts]:
    """What the watched pass shows about parameters that it left with no gradient at all."""
    reach, facts = Reach(weights), {weight: Facts() for weight in weights}
    for roots in watcher.outputs:
        for weight in reach.weights(reach.bits(roots)):
            facts[weight]["in_output"] = _shares_a_graph(roots, watcher.loss_roots)
    # The later entry wins, so a cut whose values reach the loss outranks one made for logging.
    cuts = [cut for cut in watcher.flow.cuts if cut.left_torch or cut in watcher.cuts_in_loss]
    for cut in sorted(cuts, key=lambda cut: cut in watcher.cuts_in_loss):
        for weight in reach.weights(reach.bits(cut.roots)):
            facts[weight]["cut"] = Detach(
                layer=cut.layer,
                location=cut.location,
                operation=cut.operation,
                producer=cut.producer,
                reaches_loss=cut in watcher.cuts_in_loss or cut.is_loss_term,
            )
    return facts


def _shares_a_graph(outputs: list[Any], losses: list[Any]) -> bool:
    """Whether the loss reads any part of the graph that these outputs hang on."""
    first, second = Reach([]), Reach([])
    first.bits(outputs), second.bits(losses)
    return len(first.of_node.keys() & second.of_node.keys()) > 1


class GradientSearch:
    """Tries what gives a healthy model's idle parameters a gradient: time, data and chance."""

    def __init__(self, subject: Subject, replay: Replay, facts: dict[Weight, Facts]) -> None:
        self._subject, self._replay, self._facts = subject, replay, facts
        self._idle = [w for w, known in facts.items() if not _is_settled(known)]

    def run(self) -> None:
        if self._idle:
            with blaming(self._subject.layout):
                self._keep_stepping()
        for seed in range(1, FRESH_BATCHES + 1):
            self._wake("another batch", self._woken_by("train", seed, fresh=True))
        # Layer drop spares no layer in eval mode, so only those that wake there merit more draws.
        dropped = set(self._woken_by("no_dropout", 0))
        for seed in range(FRESH_BATCHES + 1, MOST_DRAWS):
            if dropped.isdisjoint(self._idle):
                break
            self._wake("another random draw", self._woken_by("train", seed))

    def _wake(self, reason: str, weights: list[Weight]) -> None:
        for weight in weights:
            self._facts[weight]["woken_by"] = reason
        self._idle = [weight for weight in self._idle if "woken_by" not in self._facts[weight]]

    def _with_gradient(self) -> list[Weight]:
        return [weight for weight in self._idle if _is_nonzero(weight.tensor.grad)]

    def _keep_stepping(self) -> None:
        """Move values off zero, as further steps would, for as long as that opens new paths."""
        with self._subject.trial("train") as trial:
            self._find_blockers(trial)
            for _ in range(MOST_NUDGES):
                self._wake("further steps", self._with_gradient())
                if not self._idle or not self._nudge_zeros():
                    break
                self._subject.layout.model.zero_grad()
                _backward(self._replay())

    def _nudge_zeros(self) -> bool:
        moved = False
        for weight in self._subject.layout.trainable():
            data, gradient = weight.tensor.data, weight.tensor.grad
            if gradient is not None:
                step = torch.where(data == 0, gradient.to_dense().sgn() * -0.01, 0)
                if step.any():
                    weight.tensor.data, moved = data + step, True
        return moved

    def _find_blockers(self, trial: Trial) -> None:
        """A weight's blocker is the nearest call that gets a gradient and passes on only zeros."""
        trace, reach = Tracer(trial.stack), Reach(self._idle)
        with trace.tracing():
            loss = self._replay()
        reach.bits([loss.grad_fn])

        def watch(node: Any) -> None:
            def passed(sent: Any, received: Any) -> None:
                if any(map(_is_nonzero, received)) and (event := trace.maker_of(node)):
                    for (edge, _), gradient in zip(node.next_functions, sent, strict=False):
                        if not _is_nonzero(gradient):
                            for weight in reach.weights(reach.of_node[edge]):
                                self._facts[weight]["blocker"] = Site(**event.site())

            handles.append(node.register_hook(passed))

        handles: list[Any] = []
        for node, bits in reach.of_node.items():
            if bits and not hasattr(node, "variable"):
                watch(node)
        _backward(loss)
        for handle in handles:
            handle.remove()

    def _woken_by(self, mode: Mode, seed: int, *, fresh: bool = False) -> list[Weight]:
        if not self._idle:
            return []
        with self._subject.trial(mode) as trial:

            def on_fresh_data(call: Call) -> Call:
                def substituted(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                    if (
                        fresh
                        and not trial.stack.frames
                        and id(module) in self._subject.layout.layers
                    ):
                        args, kwargs = fresh_sample((args, kwargs))
                    return call(module, *args, **kwargs)

                return substituted

            reseed(self._subject.seed + seed)
            try:
                with listening(on_fresh_data), blaming(self._subject.layout):
                    _backward(self._replay.loss())
            except ModelRaised:
                return []  # this model takes no such batch or mode, so it wakes nothing
            return self._with_gradient()


def _is_settled(facts: Facts) -> bool:
    return bool(facts.get("in_output"))


def _backward(loss: torch.Tensor) -> None:
    if loss.requires_grad:
        loss.backward()


def _is_nonzero(gradient: torch.Tensor | None) -> bool:
    if gradient is None:
        return False
    values = private.sparse_values(gradient) if gradient.is_sparse else gradient
    return bool((values.abs() > 0).any())
