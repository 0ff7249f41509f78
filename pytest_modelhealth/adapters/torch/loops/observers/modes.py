"""Whether a loop trains in training mode, and evaluates in eval mode."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from weakref import ref

from torch import Tensor
from torch.optim import Optimizer

from pytest_modelhealth.adapters.devices import RandomState
from pytest_modelhealth.adapters.private import NormBase
from pytest_modelhealth.adapters.tensors.unpacking import PLAIN, is_strided
from pytest_modelhealth.adapters.torch.layout import Layer
from pytest_modelhealth.adapters.torch.loops.discovery import parameter_ids
from pytest_modelhealth.adapters.torch.loops.observer import Loop, Observer, OuterCall
from pytest_modelhealth.adapters.torch.probes.calls import Op, TensorMap, is_loss, seeing_calls
from pytest_modelhealth.adapters.torch.trees import tensors_in
from pytest_modelhealth.checks.kinds.wrong_mode import KIND, TOO_SHORT
from pytest_modelhealth.dump.names import is_under

FAR_OFF = 20.0  # the size of an output in eval mode, over that in training mode
MOST_FOLLOWED = 16  # calls with no gradients whose results are followed


@dataclass
class _Called:
    """A layer that the program calls by itself."""

    norms: list[Layer]  # in it, with running statistics
    parameters: set[int]
    is_sensitive: bool  # to the mode
    calls: int = 0  # with gradients, in this step
    usual_calls: int = 0
    has_trained: bool = False  # in training mode
    is_validated: bool = False  # since then
    modes: dict[bool, str | None] = field(default_factory=dict)  # of this step's passes, and where
    first_size: tuple[float, str | None] | None = None  # of the output, if that was in eval mode


def _has_dropout(call: OuterCall) -> bool:
    """As a plain call, or with a rate in an attribute, as stochastic depth and its kin have too."""
    nodes = call.model.layout.header.nodes.values()
    calls = (one for one in nodes if one.is_call and one.class_name == "dropout")
    return any(is_under(one.name, call.layer.name) for one in calls) or any(
        type(value) is float and value > 0 and ("drop" in name or name == "p")
        for module in call.layer.module.modules()
        for name, value in vars(module).items()
    )


def _norms_in(call: OuterCall) -> list[Layer]:
    layers = call.model.layout.layers
    norms = (one for one in call.layer.module.modules() if isinstance(one, NormBase))
    return [layers[id(one)] for one in norms if one.running_mean is not None and id(one) in layers]


class TrainingMode(Observer):
    kinds = (KIND,)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._called: dict[Layer, _Called] = {}
        self._norms: list[Layer] = []  # norms in training mode
        self._has_validated = False
        self._before: RandomState | None = None

    def call_begins(self, call: OuterCall) -> None:
        self._before = None if call.layer in self._called else RandomState()

    def call_done(self, call: OuterCall, output: Any) -> None:
        layer, is_training = call.layer, call.layer.module.training
        if is_first := self._before:
            may_draw = not is_training or is_first.torch_differs(RandomState())
            norms = _norms_in(call)
            is_sensitive = bool(norms) or (may_draw and _has_dropout(call))
            self._called[layer] = _Called(norms, parameter_ids(layer.module), is_sensitive)
        one = self._called[layer]
        one.calls += call.has_gradients
        if not is_training and not call.has_gradients:
            self._has_validated = True
            for other in self._called.values():
                other.is_validated |= not other.parameters.isdisjoint(one.parameters)
        if call.has_gradients:
            one.modes[is_training] = None if is_training else self.loop.here()
        if is_first and not is_training and next(layer.module.buffers(), None) is not None:
            one.first_size = _size(output), self.loop.here()
        elif is_training and one.first_size:
            (size, location), one.first_size = one.first_size, None
            if size > FAR_OFF * (now := _size(output)) > 0 and not one.has_trained:
                self.report("unestimated", location, layer.name, ratio=size / now)
        for norm in one.norms if call.has_gradients and not one.has_trained else ():
            if norm.module.training and norm.is_stock and norm.node.left is not None:
                self._norms.append(norm)

    def before_update(self, optimizer: Optimizer) -> None:
        held = self.loop.optimizers.info(optimizer).held
        for layer, one in self._called.items():
            if not one.modes or held.isdisjoint(one.parameters):
                continue
            if True in one.modes:
                one.has_trained, one.is_validated = True, False
                one.usual_calls = one.usual_calls or one.calls
            elif not any(name == layer.name for _, name in self.reported):
                self._trains_in_eval(layer, one)
            one.modes, one.calls = {}, 0

    def _trains_in_eval(self, layer: Layer, one: _Called) -> None:
        is_off = not any(module.training for module in layer.module.modules())
        is_validated = one.is_validated or one.calls > one.usual_calls  # without no_grad
        if is_off and one.is_sensitive:
            what = "left in eval" if one.has_trained and is_validated else "trains in eval"
            self.report(what, one.modes[False], layer.name)

    def finish(self) -> None:
        for norm in dict.fromkeys(self._norms):
            if _is_unmoved(norm.module):
                self.report("still statistics", None, norm.name)
        if self.loop.is_cut_short() and not self._has_validated:
            self.loop.log.skip(TOO_SHORT, KIND)


def _is_unmoved(norm: Any) -> bool:
    mean, variance = norm.running_mean, norm.running_var
    return mean is not None and not (mean.any() or (variance != 1).any())


def _size(output: Any) -> float:
    plain = (one for one in tensors_in(output) if type(one) in PLAIN and is_strided(one))
    first = next((one for one in plain if one.is_floating_point()), None)
    return 0.0 if first is None else float(first.detach().float().square().mean().sqrt())


@dataclass(eq=False)
class _Prediction:
    layer: str
    location: str | None
    mistake: str  # if it turns out to be an evaluation
    is_scored: bool = False
    is_meant: bool = False


class EvaluationMode(Observer):
    """Training mode with no gradients is right for a target, a fake sample or Monte Carlo dropout.

    So it counts as an evaluation only if the result is scored, and does not go into training.
    """

    kinds = (KIND,)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._predictions: list[_Prediction] = []
        self._sources: TensorMap[frozenset[_Prediction]] = TensorMap()
        self._batches: dict[Layer, ref[Tensor]] = {}  # the first input of each one's latest call
        self._before: RandomState | None = None
        self._is_following = False

    def call_begins(self, call: OuterCall) -> None:
        self.window.close()
        if call.has_gradients:
            self._mean(tensors_in((call.args, call.kwargs)))
        is_suspect = call.layer.module.training and not call.has_gradients
        self._before = (
            RandomState() if is_suspect and len(self._predictions) < MOST_FOLLOWED else None
        )

    def call_done(self, call: OuterCall, output: Any) -> None:
        inputs = tensors_in((call.args, call.kwargs))
        sources = self._sources_of(inputs)
        if self._before and not any(one.requires_grad for one in tensors_in(output)):
            has_norms = any(one.module.training for one in _norms_in(call))
            if has_norms or (self._before.torch_differs(RandomState()) and _has_dropout(call)):
                what = "evaluates with statistics" if has_norms else "evaluates with dropout"
                one = _Prediction(call.layer.name, self.loop.here(), what)
                self._predictions.append(one)
                self._is_following, sources = True, sources | {one}
                # The same batch again: a further sample, or a look at the training batch.
                one.is_meant = any(
                    x is batch() for x in inputs[:1] for batch in self._batches.values()
                )
        self._batches.update((call.layer, ref(x)) for x in inputs[:1])
        self._pass_on(sources, tensors_in(output))
        if self._is_following:
            self.window.enter_context(seeing_calls(self._handle))

    def backward_begins(self, roots: list[Tensor]) -> None:
        self.window.close()
        self._is_following = False

    def _handle(self, op: Op, func: Any) -> Any:
        __tracebackhide__ = True
        result = func(*op.args, **op.kwargs)
        self.guarded(self._see, op, result)
        return result

    def _see(self, op: Op, result: Any) -> None:
        inputs = op.inputs()
        if not (sources := self._sources_of(inputs)):
            return
        outputs = op.outputs(result)
        self._pass_on(sources, outputs)
        if any(one.requires_grad for one in outputs):
            self._mean(inputs)
        has_labels = any(one.numel() > 1 and not self._sources.get(one) for one in inputs)
        if has_labels and (is_loss(op.name) or op.name in ("eq", "ne")):
            for one in sources:
                one.is_scored = True

    def _sources_of(self, tensors: list[Tensor]) -> frozenset[_Prediction]:
        return frozenset().union(*(self._sources.get(one) or () for one in tensors))

    def _pass_on(self, sources: frozenset[_Prediction], tensors: list[Tensor]) -> None:
        for tensor in tensors if sources else ():
            self._sources.set(tensor, sources)

    def _mean(self, tensors: list[Tensor]) -> None:
        for one in self._sources_of(tensors):
            one.is_meant = True

    def finish(self) -> None:
        meant = {one.location for one in self._predictions if one.is_meant}
        for one in self._predictions:
            if one.location not in meant:
                what = one.mistake if one.is_scored else "predicts in training"
                self.report(what, one.location, one.layer)
