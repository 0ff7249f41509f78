"""A `Health` over arrays that the test supplies, with no model and no training."""

import numpy as np

from pytest_modelhealth.dump.analyzer import DumpAnalyzer
from pytest_modelhealth.dump.finding import Verdict
from pytest_modelhealth.dump.names import lineage, parent_of
from pytest_modelhealth.dump.records import Chunk, Node, Parameter, Record, Tensor
from pytest_modelhealth.dump.statistics import WIDTH, measure_array
from pytest_modelhealth.health.health import Health


class Handmade:
    def __init__(self):
        self.record = Record()
        self.header = self.record.header

    def module(self, path, **fields):
        for ancestor in reversed(list(lineage(path))[1:]):
            self.header.nodes.setdefault(ancestor, Node(ancestor)).is_leaf = False
        self.header.nodes.setdefault(path, Node(path, **fields))

    def parameter(self, name, trainable=True, **fields):
        for path in (name, *fields.get("aliases", ())):
            self.module(parent_of(path))
        self.header.parameters[name] = Parameter(name, [2], "float32", trainable, **fields)

    def step(self, index, tensors, loss=None, optimizer=0):
        """`tensors` maps "owner:role" to values."""
        ids = np.array([self._id(*name.split(":")) for name in tensors], dtype=np.int64)
        rows = np.array([measure_array(np.array(values)) for values in tensors.values()])
        chunk = Chunk(index, optimizer, ids, rows.reshape(-1, WIDTH), loss, (1e-3,))
        self.record.store.append(self.header, chunk, {})

    def health(self, verdict=None, predict=None):
        return Health(DumpAnalyzer._of([self.record]), verdict or Verdict(), predict)

    def _id(self, owner, role):
        if self.record.tensor_id(owner, role) is None:
            self.header.tensors.append(Tensor(owner, role, 0, (2,), "float32"))
        return self.record.tensor_id(owner, role)


def with_gradients(norms, verdict=None):
    """`norms` maps each layer to its gradient norm at each step."""
    run = Handmade()
    for layer in norms:
        run.parameter(f"{layer}.weight")
    for index, column in enumerate(zip(*norms.values(), strict=True)):
        run.step(
            index, {f"{layer}.weight:grad": [x] for layer, x in zip(norms, column, strict=True)}
        )
    return run.health(verdict)
