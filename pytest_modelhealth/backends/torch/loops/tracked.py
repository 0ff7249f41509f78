"""One model of a user's loop: its recorder, its prober and the passes of the step in progress."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch import nn
from torch._C import DisableTorchFunction, _current_graph_task_id
from torch.optim import Optimizer

from pytest_modelhealth.backends.listeners import Call
from pytest_modelhealth.backends.torch.capture.recorder import Recorder
from pytest_modelhealth.backends.torch.intercept import listening
from pytest_modelhealth.backends.torch.layout import Layer, Layout, Weight
from pytest_modelhealth.backends.torch.loops.passes import Autocast, Passes
from pytest_modelhealth.backends.torch.loops.ranks import collectives_refused
from pytest_modelhealth.backends.torch.loops.roster import Member, holds_a_gradient
from pytest_modelhealth.backends.torch.loops.taps import probing
from pytest_modelhealth.backends.torch.probes.prober import Prober
from pytest_modelhealth.backends.torch.probes.subject import Promises
from pytest_modelhealth.dump.records import Chunk, Record
from pytest_modelhealth.spec.options import Options

WAITING = -1  # in `Parameter.optimizer`: held by one that has not stepped yet
MOST_EVAL_PASSES = 8  # of one layer with no backward pass, before they are taken for validation
_PRECISIONS: dict[torch.dtype | None, str] = {torch.bfloat16: "bf16", torch.float16: "fp16"}


class Tracked:
    """`before_pass` is told of each training call, and answers whether all models were reset."""

    def __init__(
        self, layout: Layout, record: Record, options: Options, before_pass: Callable[[], bool]
    ) -> None:
        self.layout = layout
        self.recorder = Recorder(layout, record, options.keep)
        promises = Promises(options.causal, options.padding_mask, options.batch_dim, options.output)
        self.prober = Prober(self.recorder, promises, self._as_first_called)
        self.holders: list[Member] = []
        self.passes = Passes()
        self.foreign_steps = 0  # of other models' optimizers, since the first of these passes
        self.with_gradient: set[Weight] = set()  # of those whose optimizer has not stepped
        self.is_updating = False
        self.was_recorded = False
        self.cleared: dict[int, str | None] = {}  # optimizers that never met a gradient, and where
        self._seen_updating: set[int] = set()
        self._before_pass = before_pass
        self._trainable = set(layout.trainable())
        self._autocast: Autocast | None = None
        self._listening: ExitStack | None = None
        self._watching = ExitStack()
        self._watched: Callable[[torch.Tensor], None] | None = None
        self.is_inside = False
        self._eval_mark: tuple[int, int] | None = None  # ledger entries and passes before eval mode
        self._eval_calls: Counter[Layer] = Counter()
        self._updated_by: set[int] = set()  # optimizers, since graphs were last let go
        self._last_passes = Passes()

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

    def listen(self, wanted: bool) -> None:
        if wanted and self._listening is None:
            self._listening = ExitStack()
            self._listening.enter_context(listening(self._listener))
        elif not wanted and self._listening is not None:
            self._watching.close()
            self._listening.close()
            self._listening = None
            self.discard()

    def refresh(self) -> None:
        """A GAN freezes each half in turn, so what was once trainable stays so."""
        self.layout.refresh()
        self._trainable.update(self.layout.trainable())
        for weight in self._trainable:
            weight.info.trainable = True

    def backward_done(self, losses: list[torch.Tensor]) -> None:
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
        self._watched, self.is_updating = None, True
        with DisableTorchFunction():
            if not self.recorder.weights.has_gradients:
                self.recorder.weights.note_gradients()
            self.recorder.before_update(optimizer, index)
            if index in self.cleared or index not in self._seen_updating:
                self._seen_updating.add(index)
                self.cleared.pop(index, None)
                if self.prober.is_active and not holds_a_gradient(optimizer):
                    self.cleared[index] = self.layout.locator.here()

    def after_update(self, index: int, step: int, loss: torch.Tensor | None, scale: float) -> Chunk:
        # Another optimizer of this model may yet send gradients through the same graph.
        is_last = index in self._updated_by or len(self._updated_by) + 1 >= len(self.holders)
        self._updated_by = set() if is_last else self._updated_by | {index}
        with DisableTorchFunction():
            if loss is not None:
                self.recorder.note_loss(loss)
            chunk = self.recorder.after_update(step, scale, is_last=is_last)
        self.was_recorded = True
        if self.passes.count:
            self._last_passes = self.passes
        self._next_step()
        if self.prober.is_active:
            with probing(), collectives_refused():
                self.prober.after_step(chunk, self._last_passes.replay(scale))
        return chunk

    def discard(self) -> None:
        self.recorder.discard_step()
        self._next_step()

    def after_training(self) -> Any:
        """Run the last probes on the live model, and return its prediction."""
        with probing(), collectives_refused():
            if not self.prober.is_active:
                if self.recorder.first_calls:
                    with suppress(Exception):
                        self.prober.trace_flow()
                with suppress(Exception):
                    return self.prober.predict()
                return None
            if self._last_passes.has_silent_part():
                reason = "the model's parts are called one by one, and one passes back only zeros"
                self.layout.header.skipped.setdefault("no-gradient", reason)
            return self.prober.after_training()

    def _next_step(self) -> None:
        self.passes, self.foreign_steps = Passes(), 0
        self.is_updating, self._eval_mark = False, None

    def _as_first_called(self) -> AbstractContextManager[Any]:
        return self._autocast() if self._autocast else nullcontext()

    def _listener(self, call: Call) -> Call:
        recorded, layers = self.recorder.activations.listener(call), self.layout.layers

        def gated_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if id(module) not in layers or self.is_updating:
                return call(module, *args, **kwargs)
            if self.is_inside or _current_graph_task_id() != -1:
                return recorded(module, *args, **kwargs)
            if _is_redirected(module):
                return call(module, *args, **kwargs)
            is_training = torch.is_grad_enabled()
            if is_training and (self._before_pass() or self._prepare()):
                return nn.Module.__call__(module, *args, **kwargs)  # through the new listeners
            self.is_inside = True
            try:
                if not is_training:
                    return recorded(module, *args, **kwargs)
                return self._pass(recorded, layers[id(module)], args, kwargs)
            finally:
                self.is_inside = False

        return gated_call

    def _prepare(self) -> bool:
        """Drop what is not this step's. Returns whether watching has just begun."""
        if self.has_left_validation and self._eval_mark:
            entries, passes = self._eval_mark
            self._eval_mark = None
            self.recorder.ledger.drop_since(entries)
            self.passes.drop_since(passes)
            if not passes and not self.recorder.weights.has_gradients:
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
        self._watched = self._watching.enter_context(self.prober.watching())
        return True

    def _pass(self, recorded: Call, layer: Layer, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        passes, kept = self.passes, None
        if self._eval_mark is None and not self.layout.model.training:
            self._eval_mark = self.recorder.ledger.mark, passes.count
            self._eval_calls.clear()
        self._eval_calls[layer] += 1
        if self.prober.is_active:
            autocast = Autocast(torch.device(self.layout.header.run.device).type)
            with DisableTorchFunction():
                kept = passes.begin(layer, args, kwargs, autocast)
        output = recorded(layer.module, *args, **kwargs)
        with DisableTorchFunction():
            passes.end(kept, output)
        return output


def _is_redirected(module: nn.Module) -> bool:
    """Under DDP, Lightning swaps `forward` for `training_step` during one call, never to recur."""
    return "ForwardRedirection" in getattr(vars(module).get("forward"), "__qualname__", "")
