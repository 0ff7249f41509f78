"""Changes what an output must not depend on (other samples, the future, padding) and looks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from pytest_modelhealth.backends.listeners import Call
from pytest_modelhealth.backends.probing import ROUNDING, CannotProbe
from pytest_modelhealth.backends.tensors.differences import relative_change
from pytest_modelhealth.backends.torch.capture.recorder import ModelCall
from pytest_modelhealth.backends.torch.intercept import listening
from pytest_modelhealth.backends.torch.probes.predicting import Predictor
from pytest_modelhealth.backends.torch.probes.subject import Promises
from pytest_modelhealth.backends.torch.probes.trace import Comparison
from pytest_modelhealth.backends.torch.probes.variants import (
    Variant,
    main_input,
    one_sample_kept,
    positions_replaced,
    real_positions,
    spread_over,
)

KINDS = ("batch-mixing", "causal-leak", "padding-leak")
# Where each sample's future starts, as a share of its length. Leaks hide from some cuts.
_CUTS = (0.5, 0.0, 1.0, 0.27, 0.77, 0.4, 0.65, 0.15)


def unpromised(promises: Promises) -> dict[str, str]:
    """The kinds that do not apply, each with the option that would make it apply."""
    missing = (
        promises.batch_dim is None,
        not promises.causal,
        promises.padding_mask is None or promises.padding_mask is False,
    )
    options = "batch_dim", "causal=True", "padding_mask"
    return {kind: name for kind, name, off in zip(KINDS, options, missing, strict=True) if off}


class Leaks:
    """The three promises, for one call whose undisturbed prediction is known."""

    def __init__(
        self,
        predict: Predictor,
        call: ModelCall,
        prediction: torch.Tensor,
        promises: Promises,
        *,
        draws: bool,
    ) -> None:
        self._predict, self._call, self._prediction = predict, call, prediction
        self._promises, self._draws = promises, draws
        self._subject = predict.trial.subject
        self.passes = 0
        self.doubts: dict[str, tuple[Variant, float]] = {}

    def look(self) -> None:
        probes = self._other_samples, self._future, self._padding
        for kind, probe in zip(KINDS, probes, strict=True):
            if kind not in unpromised(self._promises) and self._subject.wants(kind):
                with self._subject.measuring(kind):
                    if doubt := next((one for one in probe() if one[1] > ROUNDING), None):
                        self.doubts[kind] = doubt

    def locate(self) -> None:
        """Trace both batches, to name the first call that lets the change through."""
        for kind, (variant, change) in self.doubts.items():
            with self._subject.measuring(kind):
                first, result = self._predict.traced(self._call)
                second, _ = self._predict.traced(variant.call)
                # Other shapes or rows mean other kernels, which round differently.
                is_moved = variant.change is variant.moved
                rounding = (
                    self._resolution() if is_moved or first.forms() != second.forms() else 0.0
                )
                least = min(max(ROUNDING, 4 * rounding), change / 2)
                origin = Comparison(first, second).origin(result, variant.change, least)
                facts = {"change": change, "rounding": rounding, "moved": is_moved, **origin.site()}
                self._subject.note("leaks", kind=kind, **facts)

    def _resolution(self) -> float:
        with self._subject.autocast():
            device = self._prediction.device.type
            dtypes = (
                {torch.get_autocast_dtype(device)} if torch.is_autocast_enabled(device) else set()
            )
        dtypes |= {weight.tensor.dtype for weight in self._subject.layout.weights.values()}
        return max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)

    def _run(self, variant: Variant) -> torch.Tensor:
        self.passes += 1
        return self._predict(variant.call)

    def _measured(
        self, variant: Variant, prediction: torch.Tensor, missing: str
    ) -> tuple[Variant, float]:
        change = variant.change(self._prediction, prediction)
        if change is None:
            raise CannotProbe(f"the prediction has no {missing}; pass output=")
        return variant, change

    def _other_samples(self) -> Iterator[tuple[Variant, float]]:
        variant = one_sample_kept(self._call, self._promises.batch_dim or 0)
        prediction = self._run(variant)
        yield self._measured(variant, prediction, "batch axis")
        # Copies of one sample must also agree with each other, unless each draws its own noise.
        if variant.moved and not self._draws:
            yield (
                replace(variant, change=variant.moved),
                variant.moved(self._prediction, prediction) or 0,
            )

    def _real(self) -> tuple[tuple[int, int], torch.Tensor]:
        """The main input's batch and position axes, and which of its positions are not padding."""
        batch = self._promises.batch_dim or 0
        main, key = main_input(self._call, 1), self._promises.padding_mask
        axes = [axis for axis in range(main.ndim) if axis != batch]
        if key is None or key is False:
            # Channels may come first, and then only the last axis is found again in the output.
            kept = [a for a in (axes[0], axes[-1]) if main.shape[a] in self._prediction.shape[1:]]
            axis = kept[0] if kept and not batch else axes[0]
            return (batch, axis), torch.ones(main.shape[batch], main.shape[axis], dtype=torch.bool)
        mask = real_positions(self._call, key)
        for real in (mask.T, mask) if batch else (mask,):
            for axis in axes:
                if (main.shape[batch], main.shape[axis]) == real.shape:
                    return (batch, axis), real
        raise CannotProbe(f"the padding mask's shape {tuple(mask.shape)} fits no input")

    def _future(self) -> Iterator[tuple[Variant, float]]:
        axes, real = self._real()
        lengths, rank = real.sum(1, keepdim=True), real.cumsum(1)
        if lengths.max() < 2:
            raise CannotProbe("the sequences have one position")
        for first in range(0, 3, len(real)):
            shares = [_CUTS[(first + row) % len(_CUTS)] for row in range(len(real))]
            past = rank <= 1 + (torch.tensor(shares)[:, None] * (lengths - 2)).round()
            variant = positions_replaced(self._call, axes, real & ~past, real & past)
            yield self._measured(variant, self._run(variant), "axis of positions")

    def _padding(self) -> Iterator[tuple[Variant, float]]:
        axes, real = self._real()
        if real.all() or not real.any():
            raise CannotProbe(f"the batch {'has no' if real.all() else 'is all'} padding")
        variant = positions_replaced(self._call, axes, ~real, real)

        def change_of(prediction: torch.Tensor) -> float:
            change = variant.change(self._prediction, prediction)
            return _pooled_change(self._prediction, prediction, real) if change is None else change

        try:
            change = change_of(self._run(variant))
        except Exception:
            if (prediction := self._with_padding_embedded_anew(variant, axes)) is None:
                raise
            change = change_of(prediction)
        if change > ROUNDING:
            prediction = self._with_padding_embedded_anew(variant, axes)
            change = change if prediction is None else min(change, change_of(prediction))
        yield variant, change

    def _with_padding_embedded_anew(
        self, variant: Variant, axes: tuple[int, int]
    ) -> torch.Tensor | None:
        """Change the padding's vectors but not its ids, by which a model may find its end."""
        ids, replaced, embedded = main_input(self._call, 1), variant.replaced, False
        other_ids = main_input(variant.call, 1)
        assert replaced is not None

        def embedding_others(call: Call) -> Call:
            def substituted(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
                nonlocal embedded
                output = call(module, *args, **kwargs)
                is_lookup = isinstance(module, nn.Embedding) and args and torch.is_tensor(args[0])
                if is_lookup and not embedded and ids.ndim == 2 and torch.equal(args[0], ids):
                    embedded = True
                    other = call(module, other_ids, *args[1:], **kwargs)
                    return torch.where(spread_over(replaced, output, axes), other, output)
                return output

            return substituted

        with listening(embedding_others):
            prediction = self._run(replace(variant, call=self._call))
        return prediction if embedded else None


def _pooled_change(first: torch.Tensor, second: torch.Tensor, real: torch.Tensor) -> float:
    """For a prediction whose positions are not the input's: none at all, fewer, or a decoder's."""
    if len(first) == len(real):
        rows = real.any(1).to(first.device)
        first, second = first[rows], second[rows]
    parts = [(first, second)]
    if first.ndim > 2:  # one end of a subsampled sequence is real, wherever the padding lies
        parts = [(first.select(a, i), second.select(a, i)) for a in (1, -1) for i in (0, -1)]
    return min(relative_change(*pair) or 0.0 for pair in parts)
