"""Turns any kind of tensor into plain, strided pieces that are safe to compute with."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from math import isfinite
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.private import FakeTensor, functorch

PLAIN = (Tensor, torch.nn.Parameter)  # exactly these classes: a subclass may do anything
_WIDE = frozenset({torch.float32, torch.float64, torch.complex64, torch.complex128})
_REAL = frozenset({torch.float32, torch.float64})
_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
form_of = attrgetter("shape", "dtype", "device")
_NUMPY_LACKS = {torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


class Contents(NamedTuple):
    """What a tensor holds: plain strided tensors, and the zeros that a sparse one leaves out."""

    parts: list[Tensor]
    implicit_zeros: int = 0


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor. Any other tensor is returned as it is."""
    return getattr(tensor, private.LOCAL_TENSOR, tensor)


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_values(tensor: Tensor) -> bool:
    return not (
        private.is_tracing()  # under torch.jit.trace, even sizes are traced tensors
        or isinstance(tensor, FakeTensor)
        or torch.nn.parameter.is_lazy(tensor)
        or functorch.is_functorch_wrapped_tensor(tensor)
        or functorch.is_legacy_batchedtensor(tensor)
        or tensor.is_meta
        or tensor.numel() == 0
        or _is_freed(tensor)
    )


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _is_freed(tensor: Tensor) -> bool:
    """Sharded training frees a weight by shrinking its storage, and leaves its shape."""
    if tensor.layout != torch.strided or _is_wrapper(tensor) or private.is_zero_tensor(tensor):
        return False
    return tensor.untyped_storage().nbytes() == 0


def is_strided(tensor: Tensor) -> bool:
    """Whether it has an ordinary shape, which sparse and nested tensors lack."""
    return tensor.layout == torch.strided and not tensor.is_nested


def is_sparse(tensor: Tensor) -> bool:
    return not (tensor.layout == torch.strided or tensor.is_nested or tensor.is_mkldnn)


def unpack(tensor: Tensor) -> Contents:
    """The contents of a tensor that `has_values`, outside the autograd graph."""
    if tensor.is_nested:
        return Contents([part.detach() for part in tensor.detach().unbind()])
    if _is_wrapper(tensor):
        return Contents(_unwrap(tensor))
    with private.DisableTorchFunctionSubclass():
        tensor = tensor.detach()
    if is_sparse(tensor):
        stored = (tensor.coalesce() if tensor.is_sparse else tensor).values()
        return Contents([stored], tensor.numel() - stored.numel())
    if private.is_zero_tensor(tensor):
        return Contents([torch.zeros((), device=tensor.device).expand(tensor.shape)])
    if tensor.is_quantized:
        return Contents([tensor.dequantize()])
    return Contents([tensor.to_dense() if tensor.is_mkldnn else tensor])


def _unwrap(tensor: Tensor) -> list[Tensor]:
    """A subclass that defines its own operations has to produce its values itself."""
    try:
        if type(tensor).dequantize is not Tensor.dequantize:
            plain = tensor.dequantize()
        else:
            plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            plain.copy_(tensor)
    except (RuntimeError, TypeError, ValueError, AssertionError):
        return []  # each such class refuses an operation in its own way
    return [] if _is_wrapper(plain) else [plain.detach()]


def to_array(tensor: Tensor) -> NDArray[Any]:
    """A dense copy on the host. `.numpy()` on the tensor itself would lock its storage."""
    if type(tensor) in PLAIN and tensor.is_cpu and tensor.dtype in _REAL and is_strided(tensor):
        return tensor.detach().clone().numpy()  # the same as below, in half the time
    tensor = local(tensor).detach()
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    dtype = torch.float32 if is_float8 else _NUMPY_LACKS.get(tensor.dtype, tensor.dtype)
    return tensor.to("cpu", dtype, copy=True).resolve_conj().resolve_neg().numpy()


def in_memory_order(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Permute tensors of one shape alike, so that the first is contiguous if it has no gaps."""
    if tensors[0].is_contiguous():
        return tensors
    order = sorted(range(tensors[0].dim()), key=tensors[0].stride().__getitem__, reverse=True)
    return tuple(tensor.permute(order) for tensor in tensors)


def dense_floats(*tensors: Tensor) -> tuple[Tensor, ...] | None:
    """Contiguous views, if these are plain floats that lie alike in memory, with no gaps."""
    first = tensors[0]
    for tensor in tensors:
        if type(tensor) not in PLAIN or not is_strided(tensor) or tensor.dtype not in _FLOATS:
            return None
        if tensor.is_neg() or private.is_zero_tensor(tensor) or form_of(tensor) != form_of(first):
            return None
    views = in_memory_order(*map(Tensor.detach, tensors))
    return views if all(map(Tensor.is_contiguous, views)) else None


def pieces(limit: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cut tensors of one shape alike, into views of at most `limit` values."""
    count = tensors[0].numel()
    if count <= limit:
        yield tensors
    elif (rows := limit * len(tensors[0]) // count) > 0:
        yield from zip(*(tensor.split(rows) for tensor in tensors), strict=True)
    else:
        for row in zip(*tensors, strict=True):
            yield from pieces(limit, *row)


def widened(piece: Tensor) -> Tensor:
    """The same values in a type that can be summed and subtracted."""
    if piece.dtype in _WIDE:
        return piece
    if piece.is_complex():
        return piece.to(torch.complex64)
    narrow = piece.is_floating_point() or piece.itemsize < 4 or piece.is_mps  # MPS has no float64
    return piece.to(torch.float32 if narrow else torch.float64)


def flat_reals(piece: Tensor) -> Tensor:
    """A contiguous vector of float32 or float64. Complex values count by their magnitude."""
    piece = widened(piece)
    return (piece.abs() if piece.is_complex() else piece.resolve_neg()).ravel()


def change(now: Tensor, before: Tensor, *, on_host: bool) -> Tensor:
    """`now - before`, where an infinity that stays as it was has not changed."""
    now, before = widened(now), widened(before.to(now.device))
    difference = now - before
    if on_host and isfinite(abs(difference.sum().item())):  # comparing is the slow part
        return difference
    return difference.masked_fill_(now == before, 0)
