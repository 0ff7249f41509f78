"""Every kind of tensor that a model can produce is measured or passed over, and left unharmed."""

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from pytest_modelhealth.adapters.tensors.meter import NOTHING
from pytest_modelhealth.adapters.tensors.unpacking import local
from pytest_modelhealth.dump.statistics import COUNT, ZEROS
from tests.support.metering import assert_describes, every_route, measured, meter_for

pytestmark = [every_route, pytest.mark.filterwarnings("ignore::UserWarning")]

X = torch.tensor([[0.0, 2, -3, 0], [4, 0, 0, 8], [0, 0, 1, -1], [0, 0, 0, 0]])
Z = torch.complex(X, X.T)
RAGGED = torch.cat([X[:1], X])


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*tree_map_only(cls, lambda wrapper: wrapper.inner, args), **(kwargs or {}))


class Opaque(Wrapper):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def freed(offset):
    view = torch.ones(4096)[offset:]
    view.untyped_storage().resize_(0)
    return view


def inference_tensor():
    with torch.inference_mode():
        return X.half()


KINDS = {
    "scalar": (lambda: torch.tensor(2.5), torch.tensor(2.5)),
    "parameter": (lambda: torch.nn.Parameter(X.half()), X),
    "channels last": (lambda: X.view(1, 4, 2, 2).to(memory_format=torch.channels_last), X),
    "gradient of a sum": (lambda: torch.ones(()).expand(64, 64), torch.ones(4096)),
    "bool": (lambda: X > 0, (X > 0).float()),
    "int8": (lambda: X.to(torch.int8), X),
    "uint16": (lambda: X.abs().to(torch.uint16), X.abs()),
    "int64": (lambda: X.long() * 2**40, X * 2**40),
    "float8": (lambda: X.to(torch.float8_e4m3fn), X),
    "half ones": (lambda: torch.ones(100_000).half(), torch.ones(100_000)),
    "complex": (lambda: Z, Z),
    "complex half": (lambda: Z.to(torch.complex32), Z),
    "conjugate view": (lambda: Z.conj(), Z),
    "negative view": (lambda: Z.conj().imag, -X.T),
    "contiguous negative view": (lambda: torch._neg_view(X), -X),
    "zero tensor": (lambda: torch._efficientzerotensor((3, 5)), torch.zeros(15)),
    "inference": (inference_tensor, X),
    "coo": (X.to_sparse, X),
    "hybrid coo": (lambda: X.to_sparse(1), X),
    "empty coo": (lambda: torch.zeros(4).to_sparse(), torch.zeros(4)),
    "uncoalesced": (
        lambda: torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 3.0, 2.0], (4,)),
        torch.tensor([4.0, 0, 2, 0]),
    ),
    "csr": (X.to_sparse_csr, X),
    "bsr": (lambda: X.to_sparse_bsr((2, 2)), X),
    "nested": (lambda: torch.nested.nested_tensor([X[:1], X], requires_grad=True), RAGGED),
    "jagged": (lambda: torch.nested.nested_tensor([X[:1], X], layout=torch.jagged), RAGGED),
    "quantized": (lambda: torch.quantize_per_tensor(X, 0.5, 3, torch.qint8), X),
    "subclass": (lambda: X.as_subclass(Tagged), X),
    "wrapper subclass": (lambda: Wrapper(X), X),
}
if torch.backends.mkldnn.is_available():
    KINDS["mkldnn"] = (X.to_mkldnn, X)

WITHOUT_VALUES = {
    "empty": lambda: torch.ones(0, 3),
    "empty slice": lambda: torch.ones(4, 3)[2:2],
    "meta": lambda: torch.ones(3, device="meta"),
    "fake": lambda: FakeTensorMode().from_tensor(X),
    "lazy weight": torch.nn.UninitializedParameter,
    "lazy buffer": torch.nn.UninitializedBuffer,
    "freed": lambda: freed(0),
    "freed view": lambda: freed(100),
    "opaque subclass": lambda: Opaque(X),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_measured(route, kind):
    make, expected = KINDS[kind]
    assert_describes(measured(route, make()), expected)


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"mkldnn"}))  # it has no empty_like
def test_it_does_not_differ_from_its_copy(route, kind):
    make, expected = KINDS[kind]
    meter, tensor = meter_for(route), make()
    before = torch.empty_like(tensor)
    meter.add_copy(tensor, before)
    meter.add_difference(tensor, before)
    copied, changed = meter.read()
    assert_describes(copied, expected)
    assert changed[ZEROS] == changed[COUNT] == expected.numel()
    assert not before.requires_grad


@pytest.mark.parametrize("kind", WITHOUT_VALUES)
def test_it_has_nothing_to_measure(route, kind):
    meter, tensor = meter_for(route), WITHOUT_VALUES[kind]()
    assert meter.add(tensor) == meter.add_difference(tensor, tensor) == NOTHING
    assert len(meter.read()) == 0


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap, torch.func.functionalize])
def test_inside_functorch_only_outer_tensors_are_measured(route, transform):
    meter, outer, indices = meter_for(route), X.long(), []

    def function(x):
        indices.extend([meter.add(x * 2), meter.add(outer)])
        return x.sum()

    transform(function)(X)
    assert indices == [NOTHING, 0]
    assert_describes(meter.read()[0], X)


def test_batched_gradients_are_passed_over(route):
    meter, x, indices = meter_for(route), torch.ones(3, requires_grad=True), []
    y = x * 2
    y.register_hook(lambda grad: indices.append(meter.add(grad)))
    torch.autograd.grad(y, x, torch.eye(3), is_grads_batched=True)
    assert indices == [NOTHING]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_it_stays_out_of_a_torchscript_trace(route):
    meter = meter_for(route)

    def function(x):
        meter.add(x)
        return x * 2

    graph = torch.jit.trace(function, X, check_trace=False).graph
    assert [node.kind() for node in graph.nodes()] == ["prim::Constant", "aten::mul"]


def test_autograd_saves_nothing_for_it(route):
    meter, saved = meter_for(route), []
    tensor = torch.ones(50_000, 2, requires_grad=True).sin()[:, 0]
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        meter.add(tensor)
        meter.add_difference(tensor, torch.zeros(50_000))
    assert saved == []
    assert len(meter.read()) == 2


def test_a_checkpoint_may_replay_without_it(route):
    meter, x = meter_for(route), torch.ones(8, requires_grad=True)
    first_pass = [meter.add]

    def block(x):
        hidden = x.sin()
        if first_pass:
            first_pass.pop()(hidden[::2])
        return hidden.sin()

    checkpoint(block, x, use_reentrant=False).sum().backward()
    assert_describes(meter.read()[0], torch.ones(4).sin())


def test_autocast_costs_no_precision(route):
    tensor = torch.linspace(-1, 3, 50_001)
    with torch.autocast("cpu", torch.bfloat16):
        rows = measured(route, tensor), measured(route, tensor[:99].half())
    assert_describes(rows[0], tensor)
    assert_describes(rows[1], tensor[:99].half())


def test_the_tensor_stays_resizable_and_unwritten(route):
    tensor = torch.ones(50_000)
    measured(route, tensor)
    assert tensor._version == 0
    assert tensor.untyped_storage().resizable()


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.device_mesh.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_a_dtensor_is_measured_by_its_shard(route, mesh):
    from torch.distributed.tensor import Shard, distribute_tensor

    meter, weight = meter_for(route), torch.nn.Parameter(distribute_tensor(X, mesh, [Shard(0)]))
    before = torch.empty_like(local(weight))
    assert type(before) is torch.Tensor
    meter.add(weight)
    meter.add_copy(weight, before)
    meter.add_difference(weight * 3, before)
    for row, expected in zip(meter.read(), [X, X, 2 * X], strict=True):
        assert_describes(row, expected)
