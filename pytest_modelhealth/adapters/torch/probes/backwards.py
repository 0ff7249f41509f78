"""Whether custom autograd Functions and checkpoints give the gradient of what they computed."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction, FunctionCtx
from torch.utils import checkpoint

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.devices import reseed
from pytest_modelhealth.adapters.listeners import Call, Listeners
from pytest_modelhealth.adapters.tensors.unpacking import is_strided, to_array
from pytest_modelhealth.adapters.torch.probes.subject import Replay, Subject, blaming
from pytest_modelhealth.adapters.torch.probes.unread import Graph
from pytest_modelhealth.adapters.torch.trees import copied, tensors_in
from pytest_modelhealth.checks.kinds.mismatch.backward import APPROXIMATE, WrongGradient
from pytest_modelhealth.compare.adapter import CannotProbe, ModelRaised
from pytest_modelhealth.compare.distances import MASK, apart
from pytest_modelhealth.compare.traces import Array

MOST_CALLS = 4  # of one Function, each with other shapes or from another line
_QUICK, _CLOSE = 3, 12  # directions to look along
_STEP, _LONG_STEP = 1e-3, 3e-2  # as a share of the values' size
_JUMPS = 0.3  # how far the slopes over those two steps are apart where a function has steps
_checkpoints = Listeners(checkpoint, (private.STARTS_CHECKPOINT,))  # type: ignore[arg-type]
Place = tuple[str, str | None]  # a layer and a line


class Backwards:
    def __init__(self) -> None:
        self._has_checkpoints = False

    def listening(self) -> AbstractContextManager[None]:
        """Around the first pass. A checkpoint that is not reentrant leaves no node in the graph."""

        def listener(call: Call) -> Call:
            def noted(*args: Any, **kwargs: Any) -> Any:
                self._has_checkpoints = True
                return call(*args, **kwargs)

            return noted

        return _checkpoints.listening(listener)

    def faults(self, subject: Subject, replay: Replay, graph: Graph) -> Iterator[WrongGradient]:
        nodes: list[Any] = [node for node in graph.nodes if isinstance(node, BackwardCFunction)]
        classes = {private.function_class(node) for node in nodes}
        if self._has_checkpoints or checkpoint.CheckpointFunction in classes:
            yield from _wrong_checkpoints(subject, replay)
        # torch's own are right, and one that is registered for a custom operator is the user's.
        if classes := {c for c in classes if not c.__module__.startswith(("torch.nn", "torch.ut"))}:
            if subject.header.run.world_size > 1:
                raise CannotProbe("a custom autograd Function may need every rank")
            yield from _wrong_functions(subject, replay, classes)


def _wrong_checkpoints(subject: Subject, replay: Replay) -> Iterator[WrongGradient]:
    places: dict[Place, None] = {}

    def gradients(is_on: Callable[[Place], bool]) -> dict[str, Array]:
        def switched(original: Call, plain: Call) -> Call:
            def call(*args: Any, **kwargs: Any) -> Any:
                places[place := (trial.stack.path, trial.stack.location())] = None
                return (original if is_on(place) else plain)(*args, **kwargs)

            return call

        reentrant, start = (
            checkpoint.CheckpointFunction,
            getattr(checkpoint, private.STARTS_CHECKPOINT),
        )
        apply = switched(reentrant.apply, lambda function, _, *args: function(*args))
        start = switched(start, lambda *args, **kwargs: (step for step in [None]))
        with (
            subject.trial("train") as trial,
            patch.object(reentrant, "apply", apply),
            patch.object(checkpoint, private.STARTS_CHECKPOINT, start),
            blaming(subject.layout),
        ):
            if (loss := replay()).requires_grad:
                loss.backward()
            found = ((weight.name, weight.tensor.grad) for weight in subject.layout.trainable())
            return {name: to_array(gradient) for name, gradient in found if gradient is not None}

    def distance(is_on: Callable[[Place], bool]) -> float:
        others = gradients(is_on)
        return max((apart(plain[n], others[n]) or 0.0 for n in clear if n in others), default=0.0)

    plain = gradients(lambda place: False)
    sizes = {name: np.abs(gradient).max(initial=0) for name, gradient in plain.items()}
    faint = 1e-3 * np.median([*sizes.values(), 0])  # a cancelled bias has only rounding
    clear = [name for name, size in sizes.items() if size > faint and plain[name].ndim > 1]
    if distance(lambda place: True) > APPROXIMATE:
        rounding = distance(lambda place: False)
        for place in list(places):
            if (size := distance(place.__eq__)) > APPROXIMATE:
                yield WrongGradient(
                    layer=place[0], location=place[1], distance=size, rounding=rounding
                )


def _wrong_functions(
    subject: Subject, replay: Replay, classes: set[Any]
) -> Iterator[WrongGradient]:
    calls: dict[Any, tuple[Any, Place, list[Any], set[int]]] = {}
    counts: Counter[Any] = Counter()

    def keeping(cls: Any) -> Any:
        original = cls.forward

        @wraps(original)
        def forward(*args: Any, **kwargs: Any) -> Any:
            given = list(args[1:] if isinstance(args[0], FunctionCtx) else args)
            place = trial.stack.path, trial.stack.location()
            key = cls, place[1], *(t.shape for t in tensors_in(given) if is_strided(t))
            if key not in calls and counts[cls] < MOST_CALLS:
                counts[cls] += 1
                weights = {i for i, one in enumerate(given) if isinstance(one, nn.Parameter)}
                calls[key] = cls, place, [copied(one) for one in given], weights
            return original(*args, **kwargs)

        return staticmethod(forward)

    with subject.trial("train") as trial:
        with ExitStack() as patches, blaming(subject.layout):
            for cls in classes:
                patches.enter_context(patch.object(cls, "forward", keeping(cls)))
            replay()
        for cls, (layer, location), args, weights in calls.values():
            for index, distance, rounding in _errors(subject, cls, args, weights)[:1]:
                yield WrongGradient(
                    layer=layer,
                    location=location,
                    operation=cls.__name__,
                    argument=index,
                    distance=distance,
                    rounding=rounding,
                )


def _errors(
    subject: Subject, cls: Any, args: list[Any], weights: set[int]
) -> list[tuple[int, float, float]]:
    """Each wrong argument with its distance and rounding, in the widest dtype that will run."""
    for dtype in (torch.float64, torch.float32, None):
        with suppress(ModelRaised), blaming(subject.layout):
            slopes = _Slopes(cls, [_cast(one, dtype) for one in args], weights)
            return slopes.errors()
    raise CannotProbe(f"{cls.__name__} cannot be called by itself")


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and is_strided(value) and value.is_floating_point()


def _cast(value: Any, dtype: torch.dtype | None) -> Any:
    return (
        value.detach().to(dtype).requires_grad_(value.requires_grad) if _is_real(value) else value
    )


class _Slopes:
    """Those of one call along random directions: by its `backward`, and by finite differences."""

    def __init__(self, cls: Any, args: list[Any], weights: set[int]) -> None:
        self._cls, self._args = cls, args
        self._learned = [i for i, one in enumerate(args) if _is_real(one) and one.requires_grad]
        for index in weights.intersection(self._learned):  # a gain of 1 hides a missing factor
            args[index] = (args[index] + 0.2 * self._direction(index, -1)).detach().requires_grad_()
        # Where values pass through as they are, another slope is the Function's very purpose.
        outputs = self._outputs({})
        self._pushes = {
            slot: torch.randn_like(output)
            for slot, output in enumerate(outputs)
            if _is_real(output)
            and output.requires_grad
            and not any(_passes_through(args[index], output) for index in self._learned)
        }
        if self._pushes:
            torch.autograd.backward([outputs[s] for s in self._pushes], [*self._pushes.values()])

    def errors(self) -> list[tuple[int, float, float]]:
        found = []
        for index in (one for one in self._learned if self._args[one].grad is not None):
            given, measured = partial(self._given, index), partial(self._measured, index)
            if (apart(given(_QUICK), measured(_QUICK, _STEP)) or 0.0) < APPROXIMATE / 2:
                continue
            near, nearby, far = (measured(_CLOSE, s) for s in (_STEP, 2 * _STEP, _LONG_STEP))
            if not near.any() or not np.isfinite(near).all() or (apart(near, far) or 0) > _JUMPS:
                return []  # a function that is flat or has steps needs a surrogate gradient
            found.append((index, apart(given(_CLOSE), near) or 0.0, apart(near, nearby) or 0.0))
        return sorted(found, key=lambda error: error[2] - error[1])

    def _outputs(self, moved: dict[int, Tensor]) -> list[Tensor]:
        reseed(0)
        args = (moved.get(index, one) for index, one in enumerate(self._args))
        return tensors_in(self._cls.apply(*(a.clone() if _is_real(a) else a for a in args)))

    def _direction(self, index: int, number: int) -> Tensor:
        """It keeps positive values positive, and a symmetric matrix symmetric."""
        values: Tensor = self._args[index].detach()
        generator = torch.Generator().manual_seed(1000 * index + number + 2)
        noise = torch.randn(values.shape, generator=generator).clamp(-3, 3).to(values)
        if values.ndim > 1 and values.shape == values.mT.shape and values.allclose(values.mT):
            noise = (noise + noise.mT) / 2
        if (values > 0).all():
            return noise * values
        ordinary = values.abs() < MASK
        return noise * ordinary * max(float(values[ordinary].square().mean().sqrt()), 0.1)

    def _given(self, index: int, count: int) -> Array:
        gradient = self._args[index].grad
        return np.array([_dot(gradient, self._direction(index, n)) for n in range(count)])

    def _measured(self, index: int, count: int, step: float) -> Array:
        slopes = []
        for number in range(count):
            move = step * self._direction(index, number)
            up, down = (self._outputs({index: self._args[index] + s * move}) for s in (1, -1))
            gaps = (_dot(push, up[slot] - down[slot]) for slot, push in self._pushes.items())
            slopes.append(math.fsum(gaps) / (2 * step))
        return np.array(slopes)


def _dot(first: Tensor, second: Tensor) -> float:
    return float((first.detach().to_dense() * second.detach()).nansum())


def _passes_through(given: Tensor, output: Tensor) -> bool:
    if given.numel() != output.numel():
        return False
    is_same = (given.flatten() == output.flatten()) & (output.flatten() != 0)
    return bool(is_same.float().mean() > 0.2)
