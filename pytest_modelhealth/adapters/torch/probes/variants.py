"""Other batches made from the real one, and the parts of a result that must not notice."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np
import torch

from pytest_modelhealth.adapters.torch.capture.recorder import ModelCall
from pytest_modelhealth.adapters.torch.probes.sequences import (
    Sequences,
    dense_inputs,
    is_mask,
    main_input,
)
from pytest_modelhealth.adapters.torch.trees import map_tensors, tensors_in
from pytest_modelhealth.compare.adapter import CannotProbe, Variant
from pytest_modelhealth.compare.distances import Region
from pytest_modelhealth.compare.traces import Array

Parts = Iterator[tuple[Hashable, Array]]
# Where each sample's future starts, as a share of its length. Leaks hide from some cuts.
_CUTS = (0.5, 0.0, 1.0, 0.27, 0.77, 0.4, 0.65, 0.15)


@dataclass(frozen=True)
class OtherVectors(ModelCall):
    """The padding keeps its ids, by which a model may find its end, but gets others' vectors."""

    ids: torch.Tensor
    other_ids: torch.Tensor


def with_inputs(call: ModelCall, new: Mapping[int, torch.Tensor]) -> ModelCall:
    """The call with some tensors, given by their ids, replaced."""
    return ModelCall(
        call.layer, *map_tensors(lambda t: new.get(id(t), t), (call.args, call.kwargs))
    )


def fresh_sample(arguments: Any) -> Any:
    """The arguments with their first tensor of data drawn anew, over its own range."""
    tensors = [t for t in tensors_in(arguments) if t.layout == torch.strided and t.numel()]
    main = next((tensor for tensor in tensors if not is_mask(tensor)), None)
    if main is None:
        return arguments
    new = _other_values(main, torch.default_generator)
    return map_tensors(lambda tensor: new if tensor is main else tensor, arguments)


def per_sample(call: ModelCall, axis: int) -> list[torch.Tensor]:
    """The inputs that have one entry a sample along the axis."""
    main = main_input(call, axis)
    size = main.shape[axis]
    if size < 2:
        raise CannotProbe("the batch has one sample")
    if (main == main.narrow(axis, 0, 1)).all():
        raise CannotProbe("the samples of the batch are all the same")
    if main.shape.count(size) > 1:
        return [main]  # a mask or a table of positions could pass for one too
    return [t for t in dense_inputs(call) if t.ndim > axis and t.shape[axis] == size]


def rolled(call: ModelCall, axis: int) -> ModelCall:
    return with_inputs(call, {id(t): t.roll(1, axis) for t in per_sample(call, axis)})


def other_samples(call: ModelCall, axis: int) -> Variant:
    """Every sample becomes a copy of the middle one, which is a valid batch for any model."""
    tensors, main = per_sample(call, axis), main_input(call, axis)
    size = main.shape[axis]
    is_table = main.ndim == 2 and main.is_floating_point() and main.shape != (size, size)
    if is_table and any(_links_rows(tensor, size) for tensor in dense_inputs(call)):
        raise CannotProbe("an input links the rows, as a graph's edges do")
    copies = {id(t): t.narrow(axis, size // 2, 1).expand_as(t).contiguous() for t in tensors}
    kept = Region(partial(_sample, size, size // 2))
    moved = [Region(kept.readings, partial(_sample, size, 0))]

    def protected(index: int, output: Array) -> list[Region]:
        if not index and not kept.fits(output):
            raise CannotProbe("the prediction has no batch axis; pass output=")
        if not index:
            return [kept, *(moved if _is_all_of_the_batch(call, tensors, size) else ())]
        # An axis may have the batch's size by chance. The batch's own now holds only copies.
        each = (Region(kept.readings, partial(_sample, size, one)) for one in range(size))
        sizes = (region.change(output, output) for region in each)
        return [kept] if all(one is not None and one < 0.05 for one in sizes) else []

    return Variant(with_inputs(call, copies), kept, protected)


def _sample(size: int, index: int, array: Array) -> Parts:
    axes = [axis for axis, length in enumerate(array.shape) if length == size]
    for axis in axes:
        yield axis, np.moveaxis(array, axis, 0)[index]
    if len(axes) > 1:  # a table of all pairs, as a contrastive model returns
        yield "pairs", np.moveaxis(array, axes[:2], (0, 1))[index, index]
    if array.ndim and len(array) > size and len(array) % size == 0:
        yield "outer", array.reshape(size, -1, *array.shape[1:])[index]
        yield "inner", array.reshape(-1, size, *array.shape[1:])[:, index]


def other_futures(call: ModelCall, sequences: Sequences, *, at_once: bool) -> Iterator[Variant]:
    """Other values after a cut, which differs from sample to sample unless it is `at_once`."""
    real = sequences.real
    lengths, rank = real.sum(1, keepdim=True), real.cumsum(1)
    if lengths.max() < 2:
        raise CannotProbe("the sequences have one position")
    if at_once:
        middle = real.nonzero()[:, 1].median().clamp(max=real.shape[1] - 2)
        yield _other_future(call, sequences, torch.arange(real.shape[1]) <= middle)
        return
    for first in range(0, 3, len(real)):
        shares = [_CUTS[(first + row) % len(_CUTS)] for row in range(len(real))]
        past = rank <= 1 + (torch.tensor(shares)[:, None] * (lengths - 2)).round()
        yield _other_future(call, sequences, past)


def _other_future(call: ModelCall, sequences: Sequences, past: torch.Tensor) -> Variant:
    kept = (sequences.real & past).numpy()
    region = Region(partial(_positions, kept))
    but_last = Region(partial(_positions, kept[:, :-1]))  # it may leave out what has no target

    def protected(index: int, output: Array) -> list[Region]:
        if index:  # a pooled output may be as wide as the sequences are long
            fits = output.ndim > 2 and output.shape[:2] in (kept.shape, kept.T.shape)
            return [region] if fits and not sequences.name else []
        if fitting := [one for one in (region, but_last) if one.fits(output)]:
            return fitting[:1]
        raise CannotProbe("the prediction has no axis of positions; pass output=")

    edited = _replaced(call, sequences, sequences.real & ~past)
    inside = Region(lambda array: (region if region.fits(array) else but_last).readings(array))
    return Variant(edited, inside, protected, is_inferred=bool(sequences.name))


def other_padding(call: ModelCall, sequences: Sequences) -> Variant:
    real = sequences.real
    if real.all() or not real.any():
        raise CannotProbe(f"the batch {'has no' if real.all() else 'is all'} padding")
    region = Region(partial(_positions, real.numpy()))
    pooled = Region(partial(_pooled, real.any(1).numpy()))

    def protected(index: int, output: Array) -> list[Region]:
        if region.fits(output):
            return [region]
        return [pooled] if not index or (output.ndim == 2 and len(output) == len(real)) else []

    edited, ids = _replaced(call, sequences, ~real), sequences.tensor
    variant, gentler = Variant(edited, region, protected, is_inferred=bool(sequences.name)), []
    if not ids.is_floating_point():
        other_ids = dense_inputs(edited)[[t is ids for t in dense_inputs(call)].index(True)]
        vectors = OtherVectors(call.layer, call.args, call.kwargs, ids, other_ids)
        gentler.append(replace(variant, batch=vectors))
    if sequences.name and real[:, 0].all():
        gentler.append(without_padding(call, sequences))
    return replace(variant, gentler=gentler)


def without_padding(call: ModelCall, sequences: Sequences, *, everywhere: bool = True) -> Variant:
    """Cut to the shortest sample. A model may count on what padding holds, such as zeros."""
    (samples, length), main = sequences.real.shape, sequences.tensor
    shortest, row = (int(one) for one in sequences.real.sum(1).min(0))
    cut = {id(main): main.narrow(sequences.axes[1], 0, shortest).contiguous()}
    for tensor in dense_inputs(call):
        axes = [axis for axis, size in enumerate(tensor.shape) if size == length]
        axes = [axis for axis in axes if axis != sequences.axes[0] or samples != length]
        is_marker = tensor is sequences.marker
        if is_marker and tensor.ndim == 1:
            cut[id(tensor)] = tensor.clamp(max=shortest)
        elif tensor is not main and tensor.ndim > 1 and axes and (everywhere or is_marker):
            cut[id(tensor)] = tensor.narrow(axes[0], 0, shortest).contiguous()
    region = Region(partial(_sample, samples, row))

    def protected(index: int, output: Array) -> list[Region]:
        if not index and not region.fits(output):
            raise CannotProbe("the prediction has no batch axis")
        return [region]

    return Variant(with_inputs(call, cut), region, protected)


def _positions(mask: Array, array: Array) -> Parts:
    for pair in permutations(range(array.ndim), 2):
        if (array.shape[pair[0]], array.shape[pair[1]]) == mask.shape:
            yield pair, np.moveaxis(array, pair, (0, 1))[mask]
    if array.ndim and len(array) == mask.size:
        yield "outer", array[mask.ravel()]
        yield "inner", array[mask.T.ravel()]


def _pooled(rows: Array, array: Array) -> Parts:
    """For a prediction whose positions are not the input's: none at all, fewer, or a decoder's."""
    array = array[rows] if len(array) == len(rows) else array
    if array.ndim <= 2:
        yield "all", array
        return
    for axis in (1, -1):  # one end of a subsampled sequence is real, wherever the padding lies
        yield from (((axis, end), array.take(end, axis)) for end in (0, -1))


def _replaced(call: ModelCall, sequences: Sequences, where: torch.Tensor) -> ModelCall:
    """Other values at these positions. With no promise to go by, in the main input alone."""
    generator, new = torch.Generator().manual_seed(0), {}
    main, axes = sequences.tensor, sequences.axes
    for tensor in dense_inputs(call):
        fits = tensor.ndim > max(axes) and tuple(tensor.shape[a] for a in axes) == where.shape
        if tensor is main or (fits and not sequences.name and _is_content(tensor, main)):
            others = _other_values(tensor, generator)
            new[id(tensor)] = torch.where(_spread_over(where, tensor, axes), others, tensor)
    if all(torch.equal(new.get(id(t), t), t) for t in dense_inputs(call)):
        raise CannotProbe("no input has other values to put at those positions")
    return with_inputs(call, new)


def _is_all_of_the_batch(call: ModelCall, tensors: list[torch.Tensor], size: int) -> bool:
    """Whether no other argument could tell one sample from the next."""
    copied = set(map(id, tensors))
    others = (t for t in tensors_in((call.args, call.kwargs)) if id(t) not in copied)
    simple = (torch.Tensor, int, float, str, type(None))
    is_simple = all(isinstance(one, simple) for one in (*call.args, *call.kwargs.values()))
    return is_simple and not any(t.is_nested or any(n % size == 0 for n in t.shape) for t in others)


def _spread_over(mask: torch.Tensor, tensor: torch.Tensor, axes: tuple[int, int]) -> torch.Tensor:
    widened = mask.reshape(*mask.shape, *[1] * (tensor.ndim - 2))
    return widened.movedim((0, 1), axes).to(tensor.device)


def _is_content(tensor: torch.Tensor, main: torch.Tensor) -> bool:
    """Features that go with the main input, as opposed to masks, labels and a second sequence."""
    if not tensor.is_floating_point():
        return False
    return tensor.unique().numel() > 2 and (tensor.ndim > 2 or main.is_floating_point())


def _links_rows(tensor: torch.Tensor, size: int) -> bool:
    is_edge_list = tensor.ndim == 2 and len(tensor) == 2 != size and not tensor.is_floating_point()
    return is_edge_list or tensor.shape == (size, size)


def _other_values(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Values within the tensor's own range, so that the model still accepts them."""
    host = tensor.detach().cpu()
    if host.is_floating_point() or host.is_complex():
        if (host == host.flatten()[0]).all():
            return (host + torch.rand(host.shape, generator=generator)).to(tensor)
        draws = host.flatten()[torch.randint(host.numel(), (2, *host.shape), generator=generator)]
        return (0.75 * draws[0] + 0.25 * draws[1]).to(tensor)
    low, high = int(host.min()), int(host.max())
    if low == high:
        return tensor
    shift = torch.randint(1, high - low + 1, host.shape, generator=generator)
    return ((host.long() - low + shift) % (high - low + 1) + low).to(tensor)
