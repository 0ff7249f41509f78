"""The measurements of the step in progress, until they are closed into a chunk."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pytest_modelhealth.backends.torch.layout import Layer, dtype_name
from pytest_modelhealth.backends.torch.meter import Meter, local
from pytest_modelhealth.dump.records import Header, Tensor
from pytest_modelhealth.dump.statistics import Rows, pool, unscale

_NUMPY_LACKS = {torch.bfloat16: torch.float32, torch.complex32: torch.complex64}


class Ledger:
    """Pairs tensor ids with the meter's rows. Repeated entries for one tensor are pooled."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.meter = Meter()
        self.ids: list[int] = []
        self.rows: list[int] = []
        self._values: list[tuple[int, int, NDArray[Any]]] = []  # entry, tensor id, value
        self._gradients: set[int] = set()
        self._earlier: list[Rows] = []  # they follow the meter's rows, and count from the end

    def register(self, owner: str, role: str, slot: int, tensor: torch.Tensor) -> int:
        """The id of a tensor that is seen for the first time."""
        tensors = self.header.tensors
        shape = () if tensor.is_nested else tuple(tensor.shape)
        if role in ("grad", "output_grad"):
            self._gradients.add(len(tensors))
        tensors.append(Tensor(owner, role, slot, shape, dtype_name(tensor)))
        self.header.revision += 1
        return len(tensors) - 1

    def enter_tensor(
        self, layer: Layer, role: str, slot: int, tensor: torch.Tensor, row: int
    ) -> None:
        """Enter an activation, with its values if the layer keeps them."""
        if row >= 0:
            tensor_id = layer.tensor_ids.get((role, slot))
            if tensor_id is None:
                tensor_id = self.register(layer.node.name, role, slot, tensor)
                layer.tensor_ids[role, slot] = tensor_id
            if layer.keep:
                self._values.append((len(self.ids), tensor_id, to_array(tensor)))
            self.ids.append(tensor_id)
            self.rows.append(row)

    def enter(self, tensor_id: int, row: int, value: NDArray[Any] | None = None) -> None:
        if row >= 0:
            if value is not None:
                self._values.append((len(self.ids), tensor_id, value))
            self.ids.append(tensor_id)
            self.rows.append(row)

    def enter_earlier(self, tensor_id: int, row: Rows, value: NDArray[Any] | None) -> None:
        """Enter a row that the meter gave at an earlier read."""
        self._earlier.append(row)
        self.enter(tensor_id, 0, value)
        self.rows[-1] = -len(self._earlier)

    def drop_since(self, mark: int) -> None:
        """Forget the entries made since `len(self.ids)` was `mark`."""
        del self.ids[mark:], self.rows[mark:]
        self._values = [kept for kept in self._values if kept[0] < mark]

    def close(
        self, table: Rows, loss_scale: float
    ) -> tuple[NDArray[np.int64], Rows, dict[int, NDArray[Any]]]:
        """The ids, rows and kept values of the step, given what the meter read."""
        if self._earlier:
            table, self._earlier = np.vstack([table, *reversed(self._earlier)]), []
        ids, groups = np.unique(np.array(self.ids, dtype=np.int64), return_inverse=True)
        rows = pool(table[self.rows], groups, len(ids))
        parts: dict[int, list[NDArray[Any]]] = {}
        for _, tensor_id, value in self._values:
            parts.setdefault(tensor_id, []).append(value)
        values = {tensor_id: _joined(arrays) for tensor_id, arrays in parts.items()}
        if loss_scale != 1:
            scaled = np.isin(ids, list(self._gradients))
            rows[scaled] = unscale(rows[scaled], loss_scale)
            for tensor_id in self._gradients & values.keys():
                values[tensor_id] = values[tensor_id] / np.array([loss_scale], dtype=np.float32)[0]
        self.drop_since(0)
        return ids, rows, values


def to_array(tensor: torch.Tensor) -> NDArray[Any]:
    """A dense copy on the host. `.numpy()` on the tensor itself would lock its storage."""
    tensor = local(tensor).detach()
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    dtype = torch.float32 if is_float8 else _NUMPY_LACKS.get(tensor.dtype, tensor.dtype)
    return tensor.to("cpu", dtype, copy=True).resolve_conj().resolve_neg().numpy()


def _joined(arrays: list[NDArray[Any]]) -> NDArray[Any]:
    """The values of several calls as one array, which the pooled statistics describe."""
    if len(arrays) == 1:
        return arrays[0]
    stackable = len({array.shape[1:] for array in arrays}) == 1 and all(a.ndim for a in arrays)
    return np.concatenate(arrays if stackable else [array.ravel() for array in arrays])
