from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch import distributions, nn
from torch.nn.utils.rnn import pack_sequence

from pytest_modelhealth.adapters.torch.trees import map_tensors, tensors_in

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True, slots=True)
class Frozen:
    left: object
    right: object


def model_output(a, b):
    outputs = pytest.importorskip("transformers.modeling_outputs")
    return outputs.BaseModelOutput(last_hidden_state=a, hidden_states=(b,))


def hetero_graph(a, b):
    graph = pytest.importorskip("torch_geometric.data").HeteroData()
    graph["user"].x, graph["item"].x = a, b
    return graph


CONTAINERS = {
    "tuple": lambda a, b: (a, None, "text", [b]),
    "namedtuple": Pair,
    "structseq": lambda a, b: torch.return_types.max((a, b)),
    "dict": lambda a, b: {"z": a, "a": {"deep": b}},
    "ordered": lambda a, b: OrderedDict(z=a, a=b),
    "defaultdict": lambda a, b: defaultdict(list, z=a, a=b),
    "userdict": lambda a, b: UserDict(z=a, a=b),
    "proxy": lambda a, b: MappingProxyType({"z": a, "a": b}),
    "dataclass": Frozen,
    "namespace": lambda a, b: SimpleNamespace(z=a, a=b),
    "distribution": lambda a, b: distributions.Independent(distributions.Normal(a, b), 1),
    "model-output": model_output,
    "encoding": lambda a, b: pytest.importorskip("transformers").BatchEncoding({"z": a, "a": b}),
    "graph": lambda a, b: pytest.importorskip("torch_geometric.data").Data(x=a, pos=b),
    "hetero-graph": hetero_graph,
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)
def test_both_walks_agree_and_leave_the_original(make):
    original = make(torch.tensor([1.0]), torch.tensor([2.0]))
    visited = []
    mapped = map_tensors(lambda tensor: visited.append(tensor.item()) or tensor * 10, original)
    assert type(mapped) is type(original)
    assert [tensor.item() for tensor in tensors_in(original)] == visited == [1, 2]
    assert [tensor.item() for tensor in tensors_in(mapped)] == [10, 20]


def test_a_model_output_keeps_its_attributes_in_step():
    mapped = map_tensors(torch.neg, model_output(torch.ones(1), torch.ones(1)))
    assert mapped.last_hidden_state is mapped["last_hidden_state"]
    assert mapped.last_hidden_state.item() == -1


def test_only_the_data_of_a_packed_sequence_is_seen():
    packed = pack_sequence([torch.ones(1), torch.ones(3)], enforce_sorted=False)
    assert [id(tensor) for tensor in tensors_in(packed)] == [id(packed.data)]
    mapped = map_tensors(torch.neg, packed)
    assert mapped.batch_sizes is packed.batch_sizes
    assert mapped.data.sum() == -4


def test_modules_and_other_objects_are_opaque():
    class Cache:
        def __init__(self):
            self.keys = torch.ones(1)

    value = [nn.Linear(1, 1), nn.ParameterDict({"w": torch.ones(1)}), Cache(), Frozen]
    assert tensors_in(value) == []
    assert map_tensors(torch.neg, value) is value


def test_a_cycle_is_walked_once():
    value = {"x": torch.ones(1)}
    value["again"] = [value]
    assert len(tensors_in(value)) == len(tensors_in((value,))) == 1
    assert map_tensors(torch.neg, value)["x"].item() == -1
