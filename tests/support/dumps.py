"""Records built from numpy arrays, so that the dump core is tested against known values."""

import numpy as np

from pytest_modelhealth.dump.analyzer import DumpAnalyzer
from pytest_modelhealth.dump.names import ACTIVATIONS, lineage, parent_of
from pytest_modelhealth.dump.records import Chunk, Node, Parameter, Record, Tensor
from pytest_modelhealth.dump.statistics import WIDTH, measure_array
from pytest_modelhealth.dump.storage import FolderStore


def add_step(record, step, arrays, *, keep=True, optimizer=0, loss=1.0):
    """`arrays` maps tensor names, such as "fc.weight:grad", to their values."""
    values = {_register(record, name, np.asarray(v)): np.asarray(v) for name, v in arrays.items()}
    rows = np.array([measure_array(value) for value in values.values()]).reshape(-1, WIDTH)
    chunk = Chunk(step, optimizer, np.array(list(values), dtype=np.int64), rows, loss, (0.1,))
    record.store.append(record.header, chunk, values if keep else {})


def _register(record, name, value):
    header = record.header
    owner, _, role = name.partition(":")
    role = role or "weight"
    if record.tensor_id(owner, role) is None:
        header.tensors.append(Tensor(owner, role, 0, value.shape, value.dtype.name))
        if role not in ACTIVATIONS:
            header.parameters.setdefault(owner, Parameter(owner, list(value.shape), "f", True))
        for path in lineage(owner if role in ACTIVATIONS else parent_of(owner)):
            header.nodes.setdefault(path, Node(path, is_call=path.endswith("()")))
        header.revision += 1
    return record.tensor_id(owner, role)


def build(steps, *, folder=None, keep=True, rank=0, world_size=1, run_id=None, finish=True):
    record = Record(store=folder and FolderStore(folder, rank, world_size, run_id))
    record.header.run.rank, record.header.run.world_size = rank, world_size
    for step, arrays in steps.items() if isinstance(steps, dict) else enumerate(steps):
        add_step(record, step, arrays, keep=keep, loss=1.0 + rank)
    if finish:
        record.store.finish(record.header)
    return record


def analyzer(steps, *, keep=True):
    return DumpAnalyzer._of([build(steps, keep=keep)])


def contents(dump):
    """All that a dump can tell, in a form that compares with ==."""
    tensors = dump.select_tensors("")
    return [
        (t.name, t.rank, t.iteration, t.shape, t._row.tobytes(), v if v is None else v.tobytes())
        for t, v in zip(tensors, (tensor.value() for tensor in tensors), strict=True)
    ]
