"""The measurements of the step in progress, until they are closed into a chunk."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from pytest_modelhealth.adapters.tensors.meter import NOTHING, Meter
from pytest_modelhealth.adapters.tensors.sharding import WHOLE, Groups, Shard, groups_of
from pytest_modelhealth.adapters.tensors.unpacking import PLAIN, dtype_name, to_array
from pytest_modelhealth.dump.records import Header, Tensor
from pytest_modelhealth.dump.statistics import Rows, pool, unscale

Key = tuple[str, int]  # a role and a slot
_SCALED = ("grad", "output_grad")


class Owner(Protocol):
    """A layer or a weight."""

    name: str
    tensor_ids: dict[Key, int]
    keep: bool


class StepBuffer:
    """Pairs tensor ids with the meter's rows. Repeated entries for one tensor are pooled."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.meter = Meter()
        self._ids: list[int] = []
        self._rows: list[int] = []
        self._values: list[tuple[int, int, NDArray[Any]]] = []  # entry, tensor id, value
        self.unscaled: set[int] = set()  # gradients of this step that no longer have the loss scale

    @property
    def mark(self) -> int:
        """The present, for `drop_since`."""
        return len(self._ids)

    def enter(self, owner: Owner, key: Key, tensor: torch.Tensor, row: int) -> None:
        """Enter a tensor that has just been measured, with its values if the owner keeps them."""
        if row != NOTHING:
            tensor_id = owner.tensor_ids.get(key)
            if tensor_id is None:
                tensor_id = self.register(owner, key, tensor)
            if owner.keep:
                self._values.append((len(self._ids), tensor_id, to_array(tensor)))
            self._ids.append(tensor_id)
            self._rows.append(row)

    def enter_weights(
        self, role: str, rows: Mapping[Any, int], kept: Mapping[Any, NDArray[Any]]
    ) -> None:
        """Enter earlier rows of weights, with the values kept then."""
        key, mark = (role, 0), self.mark
        for weight in [one for one in rows if key not in one.tensor_ids]:
            self.register(weight, key, weight.tensor, weight.shard)
        self._ids += [weight.tensor_ids[key] for weight in rows]
        self._rows += rows.values()
        self._values += [(mark, w.tensor_ids[key], value) for w, value in kept.items() if w in rows]

    def drop_since(self, mark: int) -> None:
        del self._ids[mark:], self._rows[mark:]
        self._values = [kept for kept in self._values if kept[0] < mark]

    def close(
        self, table: Rows, loss_scale: float
    ) -> tuple[NDArray[np.int64], Rows, dict[int, NDArray[Any]]]:
        """The ids, rows and kept values of the step, given what the meter read."""
        ids, indices = np.array(self._ids, np.int64), np.array(self._rows, np.int64)
        order = ids.argsort()
        order = order[indices[order] != NOTHING]
        ids, rows = ids[order], table[indices[order]]
        if (ids[1:] == ids[:-1]).any():
            ids, groups = np.unique(ids, return_inverse=True)
            rows = pool(rows, groups, len(ids))
        parts: dict[int, list[NDArray[Any]]] = {}
        for _, tensor_id, value in self._values:
            parts.setdefault(tensor_id, []).append(value)
        values = {tensor_id: _joined(arrays) for tensor_id, arrays in parts.items()}
        if loss_scale != 1:
            scaled = np.array([self.header.tensors[one].role in _SCALED for one in ids], bool)
            scaled &= ~np.isin(ids, list(self.unscaled))
            rows[scaled] = unscale(rows[scaled], loss_scale)
            for tensor_id in values.keys() & set(ids[scaled].tolist()):
                values[tensor_id] = values[tensor_id] / np.float32(loss_scale)
        self.drop_since(0)
        return ids, rows, values

    def register(self, owner: Owner, key: Key, tensor: torch.Tensor, shard: Shard = WHOLE) -> int:
        """Describe a tensor in the header. `shard` tells what a plain tensor cannot."""
        header, shape = self.header, () if tensor.is_nested else tuple(tensor.shape)
        groups: Iterable[tuple[int, ...]] = ()
        if shard.index is not None:
            groups, shape = (
                map(self._numbered, (shard.split_over, groups_of(tensor)[1])),
                shard.shape or (),
            )
        elif type(tensor) not in PLAIN:
            groups = map(self._numbered, groups_of(tensor))
        tensor_id = owner.tensor_ids[key] = len(header.tensors)
        header.tensors.append(Tensor(owner.name, *key, shape, dtype_name(tensor.dtype), *groups))
        header.revision += 1
        return tensor_id

    def _numbered(self, groups: Groups) -> tuple[int, ...]:
        known = self.header.groups
        known += [group for group in groups if group not in known]
        return tuple(map(known.index, groups))


def _joined(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    """The values of several calls as one array, which the pooled statistics describe."""
    if len(arrays) == 1:
        return arrays[0]
    stackable = len({array.shape[1:] for array in arrays}) == 1 and all(a.ndim for a in arrays)
    return np.concatenate(arrays if stackable else [array.ravel() for array in arrays])
