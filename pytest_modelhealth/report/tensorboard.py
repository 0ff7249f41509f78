"""A dump as TensorBoard scalars."""

from __future__ import annotations

import io
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_modelhealth.dump.ranks import whole
from pytest_modelhealth.dump.records import Record, Step
from pytest_modelhealth.dump.statistics import COUNT, statistic
from pytest_modelhealth.errors import import_extra
from pytest_modelhealth.files import write_atomically

if TYPE_CHECKING:
    from pytest_modelhealth.dump.analyzer import DumpAnalyzer

# A fixed name, so that a new run replaces the last one's curves and does not tangle with them.
_FILE_NAME = "events.out.tfevents.0.modelhealth"
_CURVES = {
    "weight": ("weight_norm", "norm"),
    "grad": ("grad_norm", "norm"),
    "update": ("update_ratio", "norm"),
    "output": ("activation_rms", "rms"),
    "output_grad": ("output_grad_rms", "rms"),
}


def write_tensorboard(dump: DumpAnalyzer, folder: str | os.PathLike[str]) -> None:
    """Write the loss, the learning rates and each layer's curves, with the ranks merged."""
    events = import_extra("tensorboard.compat.proto.event_pb2", "tensorboard")
    records = import_extra("tensorboard.summary.writer.record_writer", "tensorboard")
    record, now, content = whole(dump), time.time(), io.BytesIO()
    writer = records.RecordWriter(content)
    writer.write(events.Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
    for index in record.store.steps():
        event, step = events.Event(wall_time=now, step=index), record.step(index)
        for tag, value in (*_run_scalars(step), *_layer_scalars(record, step)):
            event.summary.value.add(tag=tag, simple_value=value)
        writer.write(event.SerializeToString())
    write_atomically(Path(folder, _FILE_NAME), content.getvalue())


def _run_scalars(step: Step) -> Iterator[tuple[str, float]]:
    for optimizer, loss in step.losses.items():
        yield f"loss/{optimizer}" if optimizer else "loss", loss
    for optimizer, rates in step.rates.items():
        for group, rate in enumerate(rates):
            yield f"learning_rate/{optimizer}.{group}", rate


def _layer_scalars(record: Record, step: Step) -> Iterator[tuple[str, float]]:
    numbers = {name: statistic(name, step.rows).tolist() for name in ("norm", "rms")}
    for index, tensor in enumerate(record.header.tensors):
        if tensor.role not in _CURVES or tensor.slot or not step.rows[index, COUNT]:
            continue
        node = record.header.nodes.get(tensor.owner)
        if node and node.is_call:
            continue
        curve, name = _CURVES[tensor.role]
        value = numbers[name][index]
        if tensor.role == "update":
            weight = record.tensor_id(tensor.owner, "weight")
            if weight is None or not numbers["norm"][weight]:
                continue
            value /= numbers["norm"][weight]
        yield f"{curve}/{tensor.owner or '(root)'}", value
