"""Where a batch has its positions and its padding, and whether its labels are the next tokens."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pytest_modelhealth.adapters.tensors.unpacking import is_strided
from pytest_modelhealth.adapters.torch.capture.recorder import ModelCall
from pytest_modelhealth.adapters.torch.trees import tensors_in
from pytest_modelhealth.compare.adapter import CannotProbe
from pytest_modelhealth.errors import ModelHealthError, did_you_mean

# Values alone cannot tell padding from a second segment, so an argument's name may settle it.
_OF_PADDING = re.compile(r"mask|pad|valid|keep|real")
_OF_LENGTHS = re.compile(r"(^|_)len|sizes?$|counts?$")
_OF_SOMETHING_ELSE = re.compile(
    r"type|segment|loss|label|target|tgt|decoder|pre(fix|d)|prompt|special|global|answer|span"
    r"|completion|response|action|entity|image|observed|future"
)
_TRUE_AT_PADDING = re.compile(r"key_padding|is_pad|padded|ignore")
_FEWEST_LABELS = 16  # or three distinct ones: fewer could be the next inputs by chance


@dataclass(frozen=True)
class Sequences:
    tensor: Tensor  # the input that holds them
    axes: tuple[int, int]  # of its samples and of its positions
    real: Tensor  # sample by position, on the host: what is not padding
    name: str = ""  # of the input that this was inferred from, if it was
    marker: Any = None  # the mask, or the lengths


def dense_inputs(call: ModelCall) -> list[Tensor]:
    return [t for t in tensors_in((call.args, call.kwargs)) if is_strided(t) and t.ndim]


def main_input(call: ModelCall, axis: int) -> Tensor:
    """The first input that has the axis, passing over masks where something else has it too."""
    tensors = [tensor for tensor in dense_inputs(call) if tensor.ndim > axis]
    if not tensors:
        raise CannotProbe(f"no input is a tensor with an axis {axis}")
    if len(tensors) == 1:
        return tensors[0]
    return min(tensors, key=lambda one: (is_mask(one), one.ndim == 1 and _is_whole(one)))


def is_mask(tensor: Tensor) -> bool:
    if tensor.is_complex() or (tensor.is_floating_point() and tensor.squeeze().ndim > 2):
        return False
    is_off = tensor < -1e3 if tensor.is_floating_point() else False
    return bool(((tensor == 0) | (tensor == 1) | is_off).all())


def unpadded(call: ModelCall, batch_axis: int, prediction: Sequence[int]) -> Sequences:
    main = main_input(call, max(1, batch_axis))
    axes = [axis for axis in range(main.ndim) if axis != batch_axis]
    # Channels may come first, and then only the last axis is found again in the output.
    kept = [axis for axis in (axes[0], axes[-1]) if main.shape[axis] in prediction[1:]]
    axis = kept[0] if kept and not batch_axis else axes[0]
    real = torch.ones(main.shape[batch_axis], main.shape[axis], dtype=torch.bool)
    return Sequences(main, (batch_axis, axis), real)


def padding(call: ModelCall, batch_axis: int, key: str | int | None) -> Sequences | None:
    """As the option `padding_mask` says."""
    if key is None:
        return inferred_padding(call, batch_axis)
    return None if key is False else promised_padding(call, batch_axis, key)


def _candidates(call: ModelCall, axis: int) -> list[Tensor]:
    """What a mask may be about: the main input, or else another, as a prompt beside an image."""
    main = main_input(call, axis)
    others = (t for t in dense_inputs(call) if t is not main and t.ndim > axis and not is_mask(t))
    return [main, *others]


def promised_padding(call: ModelCall, batch_axis: int, key: str | int) -> Sequences:
    given = _arguments(call)
    mask = (dict(enumerate(call.args)) | given).get(key)
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise ModelHealthError(
            f"padding_mask={key!r} must name an input with a batch and a position axis."
            f"{did_you_mean(key, given)} The inputs are {', '.join(given) or 'unnamed'}."
        )
    for tensor in _candidates(call, 1):
        if found := next(_fitted(tensor, batch_axis, (mask != 0).cpu()), None):
            return replace(found, marker=mask)
    raise CannotProbe(f"the padding mask's shape {tuple(mask.shape)} fits no input")


def inferred_padding(call: ModelCall, batch_axis: int) -> Sequences | None:
    """From a mask of either polarity or from lengths, wherever it stands among the inputs."""
    if len(given := _arguments(call)) < 2 or not any(t.ndim > 1 for t in dense_inputs(call)):
        return None
    markers = {name: one for name, one in given.items() if not _OF_SOMETHING_ELSE.search(name)}
    for index, main in enumerate(_candidates(call, max(1, batch_axis))):
        found = []
        for name, value in markers.items():
            # Beside a further input only a mask will do, which fits it by shape and not by size.
            if value is not main and (not index or getattr(value, "ndim", 0) > 1):
                for sequences, is_named in _readings(main, batch_axis, name, value):
                    is_filled = _is_filled(sequences)
                    if is_filled or is_named:
                        # The longest sample has no padding, and none is all padding.
                        score = bool(sequences.real.any(1).all()), is_filled
                        found.append((score, replace(sequences, name=name, marker=value)))
        if found:
            return max(found, key=lambda pair: pair[0])[1]
    return None


def _readings(main: Tensor, axis: int, name: str, value: Any) -> Iterator[tuple[Sequences, bool]]:
    """What the value says if it marks padding, likeliest first, and whether its name agrees."""
    is_listed = isinstance(value, list | tuple) and all(type(one) is int for one in value)
    if not is_listed and not (isinstance(value, Tensor) and is_strided(value)):
        return
    tensor = torch.as_tensor(value).detach().cpu()
    if tensor.shape == (main.shape[axis],) and _is_whole(tensor) and tensor.min() >= 0:
        others = [one for one in range(main.ndim) if one != axis]
        fitting = [one for one in others if main.shape[one] >= tensor.max()]
        for other in sorted(fitting, key=lambda one: bool(main.shape[one] != tensor.max()))[:1]:
            real = torch.arange(main.shape[other]) < tensor[:, None]
            sequences = Sequences(main, (axis, other), real)
            yield sequences, bool(_OF_LENGTHS.search(name))
    elif tensor.squeeze().ndim == 2 and is_mask(tensor):
        flags = tensor.squeeze() != 0
        is_inverse = _TRUE_AT_PADDING.search(name) or bool((tensor.float() < 0).any())
        is_named = bool(_OF_PADDING.search(name))
        for real in (~flags, flags) if is_inverse else (flags, ~flags):
            for sequences in _fitted(main, axis, real):
                rows = sequences.real
                if ((rows[:, 1:] != rows[:, :-1]).sum(1) <= 1).all():
                    has_full_row = bool(rows.all(1).any())
                    yield sequences, is_named or (has_full_row and tensor.dtype == torch.bool)


def _fitted(main: Tensor, batch_axis: int, mask: Tensor) -> Iterator[Sequences]:
    for real in (mask.T, mask) if batch_axis else (mask,):
        for axis in range(main.ndim):
            if axis != batch_axis and (main.shape[batch_axis], main.shape[axis]) == real.shape:
                yield Sequences(main, (batch_axis, axis), real)


def _is_filled(sequences: Sequences) -> bool:
    """Whether one value, such as a pad id or 0, stands at all padded positions and few others."""
    values = sequences.tensor.detach().cpu().movedim(sequences.axes, (0, 1))
    padding, real = values[~sequences.real], values[sequences.real]
    if len(padding) < 2 or not len(real) or not (padding == padding.flatten()[0]).all():
        return False
    return bool((real == padding.flatten()[0]).float().mean() < 0.3)


def shifted_input(
    call: ModelCall, batch_axis: int, targets: Sequence[tuple[Tensor, int | None]]
) -> Sequences | None:
    """The input whose next positions the loss takes as targets, each given with its ignored value.

    Only positions with a target count as real, so a prefix may be read in both directions.
    """
    for tensor in dense_inputs(call):
        if tensor.ndim < 2 or batch_axis > 1 or tensor.shape[1 - batch_axis] < 2:
            continue
        values = tensor.detach().movedim(batch_axis, 0)
        samples, length, *rest = values.shape
        for target, ignored in targets:
            if target.is_floating_point() != tensor.is_floating_point():
                continue
            for size in (length, length - 1):
                if target.numel() != values[:, :size].numel():
                    continue
                by_time = target.reshape(size, samples, *rest).transpose(0, 1)
                for labels in (target.reshape(samples, size, *rest), by_time):
                    if (real := _predicted(values, labels.to(values.device), ignored)) is not None:
                        name = next(
                            (k for k, v in _arguments(call).items() if v is tensor), "input"
                        )
                        return Sequences(tensor, (batch_axis, 1 - batch_axis), real, name)
    return None


def is_time_first(call: ModelCall, targets: Sequence[tuple[Tensor, int | None]]) -> bool:
    """Whether the targets follow an input along axis 0 alone, so that samples lie on axis 1."""
    return bool(shifted_input(call, 1, targets)) and not shifted_input(call, 0, targets)


def _predicted(values: Tensor, labels: Tensor, ignored: int | None) -> Tensor | None:
    """The positions that predict or are predicted, if each label is the next position's value."""
    labels = labels[:, : values.shape[1] - 1]
    counts = torch.ones(labels.shape[:2], dtype=torch.bool, device=labels.device)
    if ignored is not None and labels.ndim == 2:
        counts = labels != ignored
    wanted = labels[counts]
    if not (wanted == values[:, 1:][counts]).all() or (wanted == values[:, :-1][counts]).all():
        return None
    if len(wanted) < _FEWEST_LABELS and wanted.unique().numel() < 3:
        return None
    none = torch.zeros_like(counts[:, :1])
    return (torch.cat([counts, none], 1) | torch.cat([none, counts], 1)).cpu()


def _arguments(call: ModelCall) -> dict[str, Any]:
    """By name, with the entries of a mapping, and the items of a tuple, as inputs of their own."""
    try:
        names = list(inspect.signature(call.layer.module.forward).parameters)
    except (TypeError, ValueError):
        names = []
    names += [f"input {index}" for index in range(len(names), len(call.args))]
    given = dict(zip(names, call.args, strict=False)) | call.kwargs
    inner: dict[str, Any] = {}
    for name, value in given.items():
        if isinstance(value, Mapping):
            inner |= {key: item for key, item in value.items() if isinstance(key, str)}
        elif isinstance(value, tuple | list) and tensors_in(value):
            fields = getattr(value, "_fields", [f"{name}[{i}]" for i in range(len(value))])
            inner |= dict(zip(fields, value, strict=True))
        elif not isinstance(value, Tensor) and tensors_in(value):
            inner |= getattr(value, "__dict__", {})
    return inner | given


def _is_whole(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() and not tensor.is_complex() and tensor.dtype != torch.bool
