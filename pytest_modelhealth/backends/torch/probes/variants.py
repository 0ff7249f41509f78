"""Other batches made from the real one, and the part of a result that must not notice."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import torch

from pytest_modelhealth.backends.probing import CannotProbe
from pytest_modelhealth.backends.tensors.differences import relative_change
from pytest_modelhealth.backends.tensors.unpacking import is_strided
from pytest_modelhealth.backends.torch.capture.recorder import ModelCall
from pytest_modelhealth.backends.torch.probes.trace import Change
from pytest_modelhealth.backends.torch.trees import map_tensors, tensors_in
from pytest_modelhealth.errors import ModelHealthError, did_you_mean

Parts = Callable[[torch.Tensor], Iterator[tuple[Any, torch.Tensor]]]


@dataclass(frozen=True)
class Variant:
    call: ModelCall
    change: Change  # over the protected part of any tensor
    replaced: torch.Tensor | None = None  # batch by position
    moved: Change | None = None  # from the kept sample to its copy at another place


def dense_inputs(call: ModelCall) -> list[torch.Tensor]:
    tensors = tensors_in((call.args, call.kwargs))
    return [t for t in tensors if is_strided(t) and t.ndim]


def main_input(call: ModelCall, axis: int) -> torch.Tensor:
    """The first input that has the axis, passing over masks where something else has it too."""
    tensors = [tensor for tensor in dense_inputs(call) if tensor.ndim > axis]
    if not tensors:
        raise CannotProbe(f"no input is a tensor with an axis {axis}")
    return next((tensor for tensor in tensors if not _is_mask(tensor)), tensors[0])


def with_inputs(call: ModelCall, new: Mapping[int, torch.Tensor]) -> ModelCall:
    """The call with some tensors, given by their ids, replaced."""
    return ModelCall(
        call.layer, *map_tensors(lambda t: new.get(id(t), t), (call.args, call.kwargs))
    )


def fresh_sample(arguments: Any) -> Any:
    """The arguments with their first tensor of data drawn anew, over its own range."""
    tensors = [t for t in tensors_in(arguments) if t.layout == torch.strided and t.numel()]
    main = next((tensor for tensor in tensors if not _is_mask(tensor)), None)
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


def one_sample_kept(call: ModelCall, axis: int) -> Variant:
    """Every sample becomes a copy of the middle one, which is a valid batch for any model."""
    tensors = per_sample(call, axis)
    size = tensors[0].shape[axis]
    main = main_input(call, axis)
    is_table = main.ndim == 2 and main.is_floating_point() and main.shape != (size, size)
    if is_table and any(_links_rows(tensor, size) for tensor in dense_inputs(call)):
        raise CannotProbe("an input links the rows, as a graph's edges do")
    kept = size // 2
    copies = {id(t): t.narrow(axis, kept, 1).expand_as(t).contiguous() for t in tensors}

    def parts(tensor: torch.Tensor, kept: int = kept) -> Iterator[tuple[Any, torch.Tensor]]:
        axes = [index for index, length in enumerate(tensor.shape) if length == size]
        for index in axes:
            yield index, tensor.select(index, kept)
        if len(axes) > 1:  # a table of all pairs, as a contrastive model returns
            yield "pairs", tensor.select(axes[1], kept).select(axes[0], kept)
        if tensor.ndim and len(tensor) > size and len(tensor) % size == 0:
            yield ("outer", len(tensor)), tensor.unflatten(0, (size, -1))[kept]
            yield ("inner", len(tensor)), tensor.unflatten(0, (-1, size))[:, kept]

    moved = _least_change(parts, lambda tensor: parts(tensor, 0))
    is_whole = _is_all_of_the_batch(call, tensors, size)
    return Variant(
        with_inputs(call, copies), _least_change(parts), moved=moved if is_whole else None
    )


def _is_all_of_the_batch(call: ModelCall, tensors: list[torch.Tensor], size: int) -> bool:
    """Whether no other argument could tell one sample from the next."""
    copied = set(map(id, tensors))
    others = (t for t in tensors_in((call.args, call.kwargs)) if id(t) not in copied)
    simple = (torch.Tensor, int, float, str, type(None))
    is_simple = all(isinstance(one, simple) for one in (*call.args, *call.kwargs.values()))
    return is_simple and not any(t.is_nested or any(n % size == 0 for n in t.shape) for t in others)


def positions_replaced(
    call: ModelCall, axes: tuple[int, int], replaced: torch.Tensor, protected: torch.Tensor
) -> Variant:
    """Other values where `replaced` is true. Both masks are batch by position."""
    generator, new = torch.Generator().manual_seed(0), {}
    main = main_input(call, max(axes))
    for tensor in dense_inputs(call):
        fits = tensor.ndim > max(axes) and tuple(tensor.shape[a] for a in axes) == replaced.shape
        if fits and (tensor is main or _is_content(tensor, main)):
            where = spread_over(replaced, tensor, axes)
            new[id(tensor)] = torch.where(where, _other_values(tensor, generator), tensor)
    if all(torch.equal(new.get(id(t), t), t) for t in dense_inputs(call)):
        raise CannotProbe("no input has other values to put at those positions")

    def parts(tensor: torch.Tensor) -> Iterator[tuple[Any, torch.Tensor]]:
        mask = protected.to(tensor.device)
        for pair in permutations(range(tensor.ndim), 2):
            if (tensor.shape[pair[0]], tensor.shape[pair[1]]) == mask.shape:
                yield pair, tensor.movedim(pair, (0, 1))[mask]
        if tensor.ndim and len(tensor) == mask.numel():
            yield "outer", tensor[mask.flatten()]
            yield "inner", tensor[mask.T.flatten()]

    return Variant(with_inputs(call, new), _least_change(parts), replaced)


def spread_over(mask: torch.Tensor, tensor: torch.Tensor, axes: tuple[int, int]) -> torch.Tensor:
    widened = mask.reshape(*mask.shape, *[1] * (tensor.ndim - 2))
    return widened.movedim((0, 1), axes).to(tensor.device)


def real_positions(call: ModelCall, key: str | int) -> torch.Tensor:
    """Where the promised padding mask is not zero."""
    given: dict[Any, Any] = {}
    for argument in (*call.args, *call.kwargs.values()):
        given |= argument if isinstance(argument, Mapping) else {}
    try:
        names = list(inspect.signature(call.layer.module.forward).parameters)
    except (TypeError, ValueError):
        names = []
    given |= dict(enumerate(call.args)) | dict(zip(names, call.args, strict=False)) | call.kwargs
    mask = given.get(key)
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        keys = [name for name in given if isinstance(name, str)]
        raise ModelHealthError(
            f"padding_mask={key!r} must name an input with a batch and a position axis."
            f"{did_you_mean(key, keys)} The inputs are {', '.join(keys) or 'unnamed'}."
        )
    return (mask != 0).cpu()


def _least_change(parts: Parts, other_parts: Parts | None = None) -> Change:
    """A tensor's axes can be read in several ways. It is innocent if any reading finds it so."""

    def change(first: torch.Tensor, second: torch.Tensor) -> float | None:
        others = dict((other_parts or parts)(second))
        pairs = (_overlap(part, others[key]) for key, part in parts(first) if key in others)
        sizes = [size for pair in pairs if (size := relative_change(*pair)) is not None]
        return min(sizes, default=None)

    return change


def _overlap(first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """An output that is padded to the longest sample may be shorter for another batch."""
    window = tuple(slice(min(sizes)) for sizes in zip(first.shape, second.shape, strict=False))
    return first[window], second[window]


def _is_mask(tensor: torch.Tensor) -> bool:
    return not tensor.is_floating_point() and bool(((tensor == 0) | (tensor == 1)).all())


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
