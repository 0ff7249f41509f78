"""One call of a torch model, as the probes of every framework need it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.devices import RandomState
from pytest_modelhealth.adapters.listeners import Call
from pytest_modelhealth.adapters.tensors.unpacking import is_strided, to_array
from pytest_modelhealth.adapters.torch.capture.recorder import ModelCall
from pytest_modelhealth.adapters.torch.intercept import listening
from pytest_modelhealth.adapters.torch.layout import Weight
from pytest_modelhealth.adapters.torch.probes import sequences, variants
from pytest_modelhealth.adapters.torch.probes.calls import Frame
from pytest_modelhealth.adapters.torch.probes.gradients import switch_on
from pytest_modelhealth.adapters.torch.probes.layers import epsilon_of
from pytest_modelhealth.adapters.torch.probes.sequences import Sequences
from pytest_modelhealth.adapters.torch.probes.subject import InputSpec, Subject, Trial, blaming
from pytest_modelhealth.adapters.torch.probes.trace import Tracer
from pytest_modelhealth.adapters.torch.trees import field, tensors_in
from pytest_modelhealth.compare.adapter import (
    CannotProbe,
    Edit,
    Mode,
    Patch,
    UnitWeights,
    Variant,
    Weights,
)
from pytest_modelhealth.compare.traces import Array, Event, Trace
from pytest_modelhealth.dump.names import join
from pytest_modelhealth.errors import ModelHealthError, did_you_mean

_ROWS_ARE_UNITS = (nn.Linear, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)


class TorchAdapter(ExitStack):
    """Leaving its `with` block puts the model back."""

    def __init__(
        self,
        subject: Subject,
        call: ModelCall,
        input_spec: InputSpec,
        *,
        dormant: list[Weight],
        targets: Sequence[tuple[Tensor, int | None]],
        sums_cancel: bool = False,
    ) -> None:
        super().__init__()
        self.name, self.sums_cancel = call.layer.node.name, sums_cancel
        self.predictions: list[Any] = []  # all that the first plain pass in eval mode returned
        self._subject, self._call, self._input_spec = subject, call, input_spec
        self._dormant, self._targets = dormant, targets
        self._axis = input_spec.batch_dim or 0
        self._open: tuple[Mode, Weights, Trial] | None = None
        self._inner: Any = None  # the output of the layer that `output` names, or of the last one
        self._needs_gradients = False

    @property
    def batch_size(self) -> int:
        return sequences.main_input(self._call, self._axis).shape[self._axis]

    @property
    def uses_batch_statistics(self) -> bool:
        modules = self._call.layer.module.modules()
        return any(getattr(module, "track_running_stats", False) for module in modules)

    def forward(
        self,
        batch: ModelCall | None = None,
        *,
        mode: Mode = "eval",
        weights: Weights = "as_trained",
        seed: int = 0,
        trace: bool = False,
        patch: Patch | None = None,
    ) -> Trace:
        trial = self._trial(mode, weights)
        tracer = Tracer(trial.stack, values=True, patch=patch) if trace else None
        with _with_vectors_of(batch), tracer.tracing() if tracer else nullcontext():
            output = self._run(trial, batch or self._call, seed)
        tensors = self._outputs(output)
        result = Trace(list(map(to_array, tensors)))
        if not self.predictions and (batch, mode, weights, seed) == (None, "eval", "as_trained", 0):
            self.predictions.append(output)
            after = RandomState()
            result.draws_unseen = after.host_differs(trial.seeded)
            result.draws = result.draws_unseen or after.torch_differs(trial.seeded)
            result.keeps_state = trial.state.has_changed()
        if tracer:
            result.events = tracer.events
            for tensor, value in zip(tensors, result.outputs, strict=True):
                if (event := tracer.event_of(tensor)) is None or event.value is None:
                    # It was made by code that a trace cannot enter, such as TorchScript.
                    key, place = (self.name, "forward", len(result.results)), self._call.layer.node
                    event = Event("forward", self.name, place.definition, key, value=value)
                    result.events.append(event)
                result.results.append(event)
            tracer.draws.excuse_targets(result.events, result.results)
        return result

    def variants(self, edit: Edit, reference: Trace) -> Iterator[Variant]:
        call, input_spec = self._call, self._input_spec
        if edit == "data":
            yield Variant(ModelCall(call.layer, *variants.fresh_sample((call.args, call.kwargs))))
        elif edit == "order":
            yield Variant(variants.rolled(call, self._axis))
        elif edit == "other_samples":
            if input_spec.batch_dim is None:
                raise CannotProbe("batch_dim=None says that the rows are not independent samples")
            yield variants.other_samples(call, self._axis)
        elif edit == "padding":
            if input_spec.padding_mask is False:
                raise CannotProbe("padding_mask=None turns it off")
            if self._padded is None:
                raise CannotProbe("no input is seen to mark padding; padding_mask= can name one")
            if self._padded.name:
                self._subject.header.run.inferred["padding_mask"] = self._padded.name
            yield variants.other_padding(call, self._padded)
        else:
            causal = self._causal(reference)
            yield from variants.other_futures(call, causal, at_once=edit == "common_future")

    def unit_weights(self) -> Iterator[UnitWeights]:
        self._subject.require_whole()
        for weight in self._subject.layout.trainable():
            for axis in _unit_axes(weight):
                yield UnitWeights(weight.name, axis, partial(_columns, weight, axis))

    def pushed_gradients(self, names: Sequence[str]) -> Mapping[str, Array]:
        self._close_trial()
        with self._subject.trial("no_dropout") as trial, blaming(self._subject.layout):
            outputs = [t for t in tensors_in(trial.forward(self._call)) if t.requires_grad]
            torch.autograd.backward(outputs, [torch.randn_like(output) for output in outputs])
            gradients = {name: self._subject.layout.weights[name].tensor.grad for name in names}
            return {name: to_array(one) for name, one in gradients.items() if one is not None}

    @cached_property
    def _padded(self) -> Sequences | None:
        key = self._input_spec.padding_mask
        if key is None:
            return sequences.inferred_padding(self._call, self._axis)
        return None if key is False else sequences.promised_padding(self._call, self._axis, key)

    def _causal(self, reference: Trace) -> Sequences:
        if self._input_spec.causal is False:
            raise CannotProbe("causal=False turns it off")
        if self._input_spec.causal and self._padded:
            return replace(self._padded, name="")
        if self._input_spec.causal:
            return sequences.unpadded(self._call, self._axis, reference.prediction.shape)
        found = sequences.shifted_input(self._call, self._axis, self._targets)
        if found is None:
            raise CannotProbe("the targets are not seen to be the next inputs; causal=True runs it")
        self._subject.header.run.inferred["causal"] = f"True, as the targets follow {found.name}"
        padded = self._padded
        if padded and padded.tensor is found.tensor and padded.axes == found.axes:
            return replace(found, real=found.real & padded.real)
        return found

    def _trial(self, mode: Mode, weights: Weights) -> Trial:
        if self._open is None or self._open[:2] != (mode, weights):
            self._close_trial()
            with blaming(self._subject.layout):  # it may have a `train` of its own
                trial = self.enter_context(self._subject.trial(mode))
            trial.stack.on_leave.append(self._leave)
            self._open = mode, weights, trial
            if weights == "switched_on":
                switch_on(self._dormant)
            elif weights == "nudged":
                self._nudge()
        return self._open[2]

    def _close_trial(self) -> None:
        self._open = None
        self.close()

    def _nudge(self) -> None:
        generator = torch.Generator().manual_seed(0)
        for name, weight in self._subject.layout.weights.items():
            if (tensor := weight.tensor).is_floating_point():
                with self._subject.autocast():
                    epsilon = epsilon_of(name, tensor)
                signs = torch.randint(2, tensor.shape, generator=generator).to(tensor) * 2 - 1
                tensor.data = tensor.data * (1 + epsilon * signs)

    def _run(self, trial: Trial, call: ModelCall, seed: int) -> Any:
        self._inner = None
        with blaming(self._subject.layout):
            if not self._needs_gradients:
                with suppress(RuntimeError), torch.no_grad():
                    return trial.forward(call, seed)
            output = trial.forward(call, seed)  # a model may differentiate inside `forward`
        self._needs_gradients = True
        return output

    def _leave(self, frame: Frame, output: Any) -> None:
        selector = self._input_spec.output
        if selector is None:
            self._inner = output if _arrays_in(output) else self._inner
        elif frame.layer.node.name == join(self._subject.layout.root, str(selector)):
            self._inner = output

    def _outputs(self, output: Any) -> list[Tensor]:
        selector, inner = self._input_spec.output, self._inner
        if selector is None:
            # A model that returns only its loss has its prediction in the last layer that it ran.
            return _arrays_in(output) or _arrays_in(inner)[:1]
        part = field(output, selector)
        # A key comes before a layer of that name, and a layer before a mere attribute.
        if tensors_in(part) and (isinstance(output, Mapping | tuple | list) or inner is None):
            return _arrays_in(part)[:1]
        if inner is not None:
            return _arrays_in(inner)[:1]
        keys = list(output) if isinstance(output, Mapping) else []
        names = [*map(str, keys), *self._subject.header.nodes]
        raise ModelHealthError(
            f"output={selector!r} is no key or index of the model's output, and no layer that it "
            f"calls.{did_you_mean(selector, names)}"
        )


def _arrays_in(value: Any) -> list[Tensor]:
    tensors = {id(t): t for t in tensors_in(value) if is_strided(t) and t.numel() > 1}
    return [one for one in tensors.values() if one.is_floating_point() or one.is_complex()]


@contextmanager
def _with_vectors_of(batch: ModelCall | None) -> Iterator[None]:
    if not isinstance(batch, variants.OtherVectors):
        yield
        return
    waiting = [batch.other_ids]

    def listener(call: Call) -> Call:
        def looked_up(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            is_lookup = isinstance(module, nn.Embedding) and args and torch.is_tensor(args[0])
            if is_lookup and waiting and torch.equal(args[0], batch.ids):
                args = waiting.pop(), *args[1:]
            return call(module, *args, **kwargs)

        return looked_up

    with listening(listener):
        yield
    if waiting:
        raise CannotProbe("no embedding looks the ids up")


def _columns(weight: Weight, axis: int, columns: slice) -> Array:
    return to_array(weight.tensor.detach().movedim(axis, 0).flatten(1)[:, columns])


def _unit_axes(weight: Weight) -> tuple[int, ...]:
    module, tensor = weight.owner.module, weight.tensor
    # A lookup table's rows are entries, not units, unless it is used whole, as learned queries are.
    is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag) and weight.owner.node.calls
    if tensor.ndim < 2 or not tensor.numel() or is_table:
        return ()
    if isinstance(module, private.Convolution):
        return (1,) if module.transposed else (0,)
    return (0,) if isinstance(module, _ROWS_ARE_UNITS) or tensor.ndim > 2 else (0, 1)
