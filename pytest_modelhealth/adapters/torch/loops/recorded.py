"""One model of a user's loop: its recorder, its prober and the passes of the step in progress."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pytest_modelhealth.adapters.listeners import Call
from pytest_modelhealth.adapters.private import (
    graph_task_id,
    is_compiled,
    is_compiled_wrapper,
)
from pytest_modelhealth.adapters.tensors.modes import unobserved
from pytest_modelhealth.adapters.torch.capture.recorder import Recorder
from pytest_modelhealth.adapters.torch.intercept import announcing_forward, listening
from pytest_modelhealth.adapters.torch.layout import Layer, Layout, Weight, unwrapped
from pytest_modelhealth.adapters.torch.loops.hooks import Roots, probing
from pytest_modelhealth.adapters.torch.loops.observer import Event, OuterCall
from pytest_modelhealth.adapters.torch.loops.optimizers import OptimizerInfo, holds_a_gradient
from pytest_modelhealth.adapters.torch.loops.patching import without_our_modes
from pytest_modelhealth.adapters.torch.loops.ranks import collectives_refused
from pytest_modelhealth.adapters.torch.loops.replay import Autocast, Tape
from pytest_modelhealth.adapters.torch.probes.calls import may_take_fast_path
from pytest_modelhealth.adapters.torch.probes.prober import Prober
from pytest_modelhealth.adapters.torch.probes.subject import InputSpec, Subject
from pytest_modelhealth.adapters.torch.probes.watcher import LOSS_KINDS, UNIT_KINDS
from pytest_modelhealth.adapters.torch.trees import tensors_in
from pytest_modelhealth.checks.kinds.no_gradient import UnrepeatableStep
from pytest_modelhealth.dump.records import Chunk, Record
from pytest_modelhealth.spec.options import Options

WAITING = -1  # in `Parameter.optimizer`: held by one that has not stepped yet
MOST_EVAL_PASSES = 8  # of one layer with no backward pass, before they are taken for validation
MOST_EAGER_STEPS = 10  # in which a compiled model's layers are measured, by an eager pass
_PRECISIONS: dict[torch.dtype | None, str] = {torch.bfloat16: "bf16", torch.float16: "fp16"}
_NEED_LAYERS = (*UNIT_KINDS, "unregistered")
_NEED_THE_LOSS = (*LOSS_KINDS, "vanishing-gradient")


@dataclass
class Passes:
    """One model's outermost calls since its last update."""

    tape: Tape
    count: int = 0
    reached: bool = False  # a backward pass has come through one of them

    def arrived(self, gradient: Tensor | None) -> None:
        self.reached |= gradient is not None


class RecordedModel:
    """`before_pass` is told of each training call, and answers whether all models were reset."""

    def __init__(
        self,
        layout: Layout,
        record: Record,
        options: Options,
        before_pass: Callable[[], bool],
        observe: Callable[[Event], None],
    ) -> None:
        self.layout = layout
        self.recorder = Recorder(layout, record, options.keep)
        input_spec = InputSpec(
            options.causal, options.padding_mask, options.batch_dim, options.output
        )
        self.prober = Prober(self.recorder, input_spec, self._as_first_called)
        self.subject = Subject(layout, input_spec, self._as_first_called)
        self.holders: list[OptimizerInfo] = []
        self.passes = Passes(Tape(layout))
        self.foreign_steps = 0  # of other models' optimizers, since the first of these passes
        self.with_gradient: set[Weight] = set()  # of those whose optimizer has not stepped
        self.is_updating = False
        self.was_recorded = False
        self.cleared: dict[int, str | None] = {}  # optimizers that never met a gradient, and where
        self._seen_updating: set[int] = set()
        self._before_pass, self._observe = before_pass, observe
        self._trainable = set(layout.trainable())
        self._autocast: Autocast | None = None
        self._listening: ExitStack | None = None
        self._watching = ExitStack()
        self._watched: Callable[[Tensor], None] | None = None
        self.is_inside = False
        self._eval_mark: tuple[int, int, int] | None = (
            None  # step_buffer entries, passes, kept calls
        )
        self._eval_calls: Counter[Layer] = Counter()
        self._updated_by: set[int] = set()  # optimizers, since graphs were last let go
        self._last_tape = self.passes.tape
        self._eager_steps = 0  # that are left

    @property
    def is_listening(self) -> bool:
        return self._listening is not None

    @property
    def has_left_validation(self) -> bool:
        """Whether passes in eval mode are pending, and no backward pass is going to follow."""
        if self._eval_mark is None:
            return False
        too_many = max(self._eval_calls.values()) > MOST_EVAL_PASSES
        return self.layout.model.training or too_many

    @property
    def has_training_passes(self) -> bool:
        return bool(self.passes.count if self._eval_mark is None else self._eval_mark[1])

    def parameter_ids(self) -> set[int]:
        return {id(weight.tensor) for weight in self.layout.weights.values()}

    def layer_of(self, module: nn.Module) -> Layer | None:
        """A compiled model's own call is never seen, so its wrapper's stands for it."""
        inner = unwrapped(module) if is_compiled_wrapper(module) else module
        return self.layout.layers.get(id(inner))

    def listen(self, wanted: bool) -> None:
        if wanted and self._listening is None:
            self._listening = ExitStack()
            self._listening.enter_context(listening(self._listener))
            self._listening.enter_context(announcing_forward(self.layout.modules()))
        elif not wanted and self._listening is not None:
            self._watching.close()
            self._listening.close()
            self._listening = None
            self.discard()

    def replace_model(self, model: nn.Module) -> None:
        was_listening = self.is_listening
        self.listen(False)
        self.layout.model = model
        self.refresh()
        self._last_tape = self.passes.tape
        self.listen(was_listening)

    def refresh(self) -> None:
        """A GAN freezes each half in turn, so what was once trainable stays so."""
        self.layout.refresh()
        self._trainable.update(self.layout.trainable())
        for weight in self._trainable:
            weight.info.trainable = True

    def compiled_code_runs(self) -> AbstractContextManager[None]:
        if self._watched and self.prober.is_active and not self.passes.reached:
            kinds = _NEED_LAYERS if self.is_inside else LOSS_KINDS
            self.subject.skip("a compiled function hides its calls", *kinds)
        return self.passes.tape.paused()

    def backward_begins(self, roots: Roots) -> None:
        self.passes.tape.note_losses(roots)

    def backward_done(self, losses: list[Tensor]) -> None:
        self._eval_mark = None
        if self._watched:
            for loss in losses:
                self._watched(loss)
        self.recorder.weights.note_gradients()
        if any(not holder.steps for holder in self.holders):
            weights = self.layout.weights.values()
            self.with_gradient.update(w for w in weights if w.tensor.grad is not None)

    def before_update(self, optimizer: Optimizer, index: int) -> None:
        self._watching.close()
        self.passes.tape.listen(False)
        self._watched, self.is_updating = None, True
        if self._eager_steps and self.passes.count:
            self._measure_eagerly()
        with unobserved():
            if not self.recorder.weights.has_gradients:
                self.recorder.weights.note_gradients()
            self.recorder.before_update(optimizer, index)
            if index in self.cleared or index not in self._seen_updating:
                self._seen_updating.add(index)
                self.cleared.pop(index, None)
                if self.prober.is_active and not holds_a_gradient(optimizer):
                    self.cleared[index] = self.layout.locator.here()

    def after_update(self, index: int, step: int, loss: Tensor | None, scale: float) -> Chunk:
        # Another optimizer of this model may yet send gradients through the same graph.
        is_last = index in self._updated_by or len(self._updated_by) + 1 >= len(self.holders)
        self._updated_by = set() if is_last else self._updated_by | {index}
        with unobserved():
            if loss is not None:
                self.recorder.note_loss(loss)
            chunk = self.recorder.after_update(step, scale, is_last=is_last)
        self.was_recorded = True
        if self.passes.count:
            self._last_tape = self.passes.tape
            self._eager_steps = max(self._eager_steps - 1, 0)
        self._next_step()
        if self.prober.is_active:
            with self._probing():
                self.prober.after_step(chunk, self._last_tape.replay(scale))
        return chunk

    def discard(self) -> None:
        self.recorder.discard_step()
        self._next_step()

    def after_training(self) -> Any:
        """Run the last probes on the live model, and return its prediction."""
        with self._probing():
            if self.prober.is_active:
                self._note_unseen()
                return self.prober.after_training()
            if self.recorder.first_calls:
                with self.subject.measuring():
                    self.prober.trace_flow()
                    return self.prober.predict()
        return None

    def _note_unseen(self) -> None:
        if obstacle := self._last_tape.obstacle:
            self.subject.note(UnrepeatableStep, [UnrepeatableStep(reason=obstacle)])
        if not self.recorder.first_calls:
            kinds = (*_NEED_LAYERS, *_NEED_THE_LOSS, "symmetric-init", "no-gradient")
            self.subject.skip("no call of the model was seen, as in a compiled step", *kinds)

    @contextmanager
    def _probing(self) -> Iterator[None]:
        with probing(self.layout), collectives_refused():
            yield

    def _measure_eagerly(self) -> None:
        """Compiled code shows no layer, so the step is repeated without the compiler.

        The loss keeps its scale, which the recorder takes off every gradient.
        """
        subject, replay = self.subject, self.passes.tape.replay(1.0)
        with (
            self._probing(),
            subject.measuring(*_NEED_LAYERS, *_NEED_THE_LOSS),
            subject.trial("train"),
            listening(self.recorder.activations.listener),
            subject.measuring(*_NEED_THE_LOSS),
        ):
            with self.prober.watching() as watched:
                watched(loss := replay())
            if loss.requires_grad:
                loss.backward()

    def _next_step(self) -> None:
        self.passes.tape.listen(False)
        self.passes, self.foreign_steps = Passes(Tape(self.layout)), 0
        self.is_updating, self._eval_mark = False, None

    def _as_first_called(self) -> AbstractContextManager[Any]:
        return self._autocast() if self._autocast else nullcontext()

    def _listener(self, call: Call) -> Call:
        recorded = self.recorder.activations.listener(call)

        def gated_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if self.is_updating:
                return call(module, *args, **kwargs)
            if self.is_inside or graph_task_id() != -1:
                return (call if self._eager_steps else recorded)(module, *args, **kwargs)
            layer = self.layer_of(module)
            if layer is None or _is_redirected(module):
                with without_our_modes() if may_take_fast_path(module) else nullcontext():
                    return call(module, *args, **kwargs)
            is_training = torch.is_grad_enabled()
            if is_training and (self._before_pass() or self._prepare(module)):
                return nn.Module.__call__(module, *args, **kwargs)  # through the new listeners
            run = partial(call if self._eager_steps else recorded, module)
            outer = OuterCall(self, layer, args, kwargs, is_training)
            self._observe(lambda one: one.call_begins(outer))
            self.is_inside = True
            try:
                if is_training:
                    output = self._pass(run, layer, args, kwargs)
                else:
                    with self.passes.tape.paused():
                        output = run(*args, **kwargs)
            finally:
                self.is_inside = False
            self._observe(lambda one: one.call_done(outer, output))
            return output

        return gated_call

    def _prepare(self, called: nn.Module) -> bool:
        """Drop what is not this step's. Returns whether watching has just begun."""
        if self.has_left_validation and self._eval_mark:
            entries, self.passes.count, calls = self._eval_mark
            self._eval_mark = None
            self.recorder.step_buffer.drop_since(entries)
            del self.passes.tape.calls[calls:]
            if not self.passes.count and not self.recorder.weights.has_gradients:
                self.discard()
        # As with a discriminator's pass in the generator's step.
        if self.foreign_steps > (0 if self.passes.reached else 2):
            self.discard()
        if self.passes.reached:
            self._watching.close()
        if self._autocast is not None:
            return False
        run = self.layout.header.run
        self._autocast = Autocast(torch.device(run.device).type)
        run.precision = _PRECISIONS.get(self._autocast.dtype, run.precision)
        has_compiled = any(map(is_compiled, (called, *self.layout.model.modules())))
        if has_compiled and not self.layout.is_sharded:
            self._eager_steps = MOST_EAGER_STEPS
            return False
        self._watched = self._watching.enter_context(self.prober.watching())
        return True

    def _pass(self, run: Call, layer: Layer, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        passes, tape = self.passes, self.passes.tape
        if self._eval_mark is None and not self.layout.model.training:
            self._eval_mark = self.recorder.step_buffer.mark, passes.count, len(tape.calls)
            self._eval_calls.clear()
        self._eval_calls[layer] += 1
        if self.prober.is_active or self._eager_steps:
            output = tape.call_model(layer.module, run, args, kwargs)
        else:
            output = run(*args, **kwargs)
        passes.count += 1
        with unobserved():
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(passes.arrived)
        return output


def _is_redirected(module: nn.Module) -> bool:
    """Under DDP, Lightning swaps `forward` for `training_step` during one call, never to recur."""
    return "ForwardRedirection" in getattr(vars(module).get("forward"), "__qualname__", "")
