"""How DTensor, FSDP and DDP spread a tensor over the ranks, learnt without any collective."""

from __future__ import annotations

import gc
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.tensors.unpacking import local
from pytest_modelhealth.dump.records import Parameter

Groups = tuple[tuple[int, ...], ...]  # for each axis of a mesh, the ranks in line with this one


def addend(tensor: Tensor) -> Tensor | None:
    """For a partial DTensor, what this rank adds to the whole."""
    if not _axes(getattr(tensor, "_spec", None), "partial"):
        return None
    return local(tensor).detach() / _ranks_reduced(tensor, "avg")


def local_loss(loss: Tensor) -> Tensor:
    """This rank's loss, such that the mean over the ranks is the whole."""
    ranks = _ranks_reduced(loss, "sum")
    return local(loss) if ranks == 1 else local(loss).detach() * ranks


def _ranks_reduced(tensor: Tensor, operation: str) -> int:
    spec: Any = getattr(tensor, "_spec", None)
    axes = (axis for axis in _axes(spec, "partial") if spec.placements[axis].reduce_op == operation)
    return math.prod(spec.mesh.size(axis) for axis in axes)


def groups_of(tensor: Tensor) -> tuple[Groups, Groups]:
    """The ranks that hold the other shards of a DTensor, and those that hold its other addends."""
    spec = getattr(tensor, "_spec", None)
    return _groups(spec, "shard"), _groups(spec, "partial")


def _axes(spec: Any, kind: str) -> list[int]:
    placements = getattr(spec, "placements", ())
    kinds = [
        "partial" if p.is_partial() else "" if p.is_replicate() else "shard" for p in placements
    ]
    return [axis for axis, one in enumerate(kinds) if one == kind]


def _groups(spec: Any, kind: str) -> Groups:
    axes = _axes(spec, kind)
    if not axes or (here := spec.mesh.get_coordinate()) is None:
        return ()
    lines = ((*here[:axis], slice(None), *here[axis + 1 :]) for axis in axes)
    return tuple(tuple(spec.mesh.mesh[line].tolist()) for line in lines)


@dataclass(frozen=True)
class Shard:
    """What this rank holds of a parameter."""

    split_over: Groups = ()
    shape: tuple[int, ...] | None = None  # of the whole, where DTensor or FSDP manages it
    index: int | None = None  # among the parameters that FSDP has flattened into one tensor
    window: slice | None = None  # its values in that tensor
    is_averaged: bool = False  # its gradient is final when backward() returns
    is_replicated: bool = False  # DDP is meant to keep it equal on all ranks

    @property
    def is_managed(self) -> bool:
        """Whether a pass through it needs the other ranks."""
        return self.shape is not None

    def of(self, tensor: Tensor) -> Tensor:
        """The parameter's part of its tensor, or of that tensor's gradient."""
        return tensor if self.window is None else tensor.detach()[self.window]

    def describe(self, info: Parameter, tensor: Tensor) -> None:
        info.shape = list(tensor.shape if self.shape is None else self.shape)
        info.sharded, info.replicated = bool(self.split_over), self.is_replicated
        info.flattened = self.index is not None


WHOLE = Shard()
_Held = tuple[str, nn.Parameter, Shard]


class Sharding:
    """The wrappers that are alive. They lie around a model, so it cannot lead to them."""

    def __init__(self) -> None:
        self._flattened: dict[int, list[_Held]] = defaultdict(list)
        self._flat: set[int] = set()
        self._under_ddp: dict[int, Shard] = {}
        if not (dist.is_available() and dist.is_initialized()):
            return
        fsdp = sys.modules.get("torch.distributed.fsdp._flat_param")
        bases = [nn.parallel.DistributedDataParallel, *([fsdp.FlatParamHandle] if fsdp else [])]
        classes = {cls for base in bases for cls in (base, *base.__subclasses__())}
        for found in gc.get_referrers(*classes):
            if type(found) in classes and "reducer" in vars(found):
                self._note_ddp(found)
            elif type(found) in classes and "flat_param" in vars(found):
                self._note_fsdp(found)

    def held(self, module: nn.Module, own: Iterable[tuple[str, nn.Parameter]]) -> Iterator[_Held]:
        """A module's own parameters as they were before FSDP flattened them, with their shards."""
        flattened = self._flattened.get(id(module), [])
        yield from flattened
        for name, tensor in own:
            if id(tensor) in self._flat or any(name == one[0] for one in flattened):
                continue
            if local(tensor) is tensor:
                yield name, tensor, self._under_ddp.get(id(tensor), WHOLE)
            else:
                spans_all = tensor.device_mesh.size() == dist.get_world_size()  # type: ignore[attr-defined]
                shard = Shard(groups_of(tensor)[0], tuple(tensor.shape), is_averaged=spans_all)
                yield name, tensor, shard

    def _note_ddp(self, wrapper: Any) -> None:
        spans_all = wrapper.process_group.size() == dist.get_world_size()
        for name, tensor in wrapper.module.named_parameters():
            if name not in wrapper.parameters_to_ignore:
                self._under_ddp[id(tensor)] = Shard(is_averaged=True, is_replicated=spans_all)

    def _note_fsdp(self, handle: Any) -> None:
        flat, held = handle.flat_param, {}
        ranks = tuple(dist.get_process_group_ranks(handle.process_group))
        self._flat.add(id(flat))
        for index, (info, spec, shape, place, original) in enumerate(private.flat_parts(flat)):
            name, module, _ = info
            groups = ((ranks,) if handle.uses_sharded_strategy else ()) + _groups(spec, "shard")
            shape, start = tuple(getattr(spec, "shape", shape)), place.offset_in_shard or 0
            tensor, window = original, None
            if original is None:
                tensor, window = flat, slice(start, start + (place.numel_in_shard or 0))
            held[id(module), name] = tensor, Shard(groups, shape, index, window, is_averaged=True)
        for name, module, _, first_name, first_module, _ in private.flat_aliases(flat):
            held[id(module), name] = held[id(first_module), first_name]
        for (module, name), (tensor, shard) in held.items():
            self._flattened[module].append((name, tensor, shard))
