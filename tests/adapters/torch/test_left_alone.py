"""A recorded loop ends bit for bit as the plain one, whatever the model and its threads keep."""

import copy
import itertools
import random
import sys
import threading
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from queue import Queue
from random import random as imported_random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_modelhealth import examine, record
from pytest_modelhealth.adapters.tensors import state
from tests.support.parts import Apply, chain

X = torch.randn(16, 8, generator=torch.Generator().manual_seed(1))
Y = torch.arange(16) % 4
CALLS = 0


def mlp(middle=None):
    return chain(a=nn.Linear(8, 16), b=middle or nn.GELU(), c=nn.Linear(16, 4))


def train(model, steps=3):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(X), Y).backward()
        optimizer.step()


def outcome(build, loop=train, *, watched):
    global CALLS
    CALLS = 0
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    model = build()
    with record(model) if watched else nullcontext():
        loop(model)
    train(model, 2)
    return [tensor.tolist() for tensor in model.state_dict().values()]


def assert_unchanged(build, loop=train):
    assert outcome(build, loop, watched=True) == outcome(build, loop, watched=False)


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0

    def advance(self):
        self.count += 1
        return self.count


def frozen(*shape):
    return nn.Parameter(torch.ones(shape), requires_grad=False)


def rotated(cache):
    cache.move_to_end(next(iter(cache)))
    return next(iter(cache))


def rebound(tensor):
    tensor.data = tensor.data * 0.5
    return tensor.mean()


# What a model keeps, and how each of its passes moves that and draws a number from it.
KEPT = {
    "frozen weight": (lambda: frozen(200, 200), lambda w: w.mul_(0.9).mean()),
    "through .data": (lambda: frozen(200, 200), lambda w: w.data[3:].mul_(0.9).mean()),
    "foreach": (lambda: frozen(200, 200), lambda w: torch._foreach_mul_([w], 0.9)[0].mean()),
    "out=": (lambda: frozen(200, 200), lambda w: torch.mul(w, 0.9, out=w.data).mean()),
    "trainable weight": (lambda: nn.Parameter(torch.ones(3)), lambda w: w.data.mul_(0.9).sum()),
    "rebound data": (lambda: torch.ones(3), rebound),
    "torch generator": (torch.Generator, lambda g: torch.rand((), generator=g)),
    "numpy generator": (lambda: np.random.default_rng(0), lambda g: g.random()),
    "legacy generator": (lambda: np.random.RandomState(0), lambda g: g.rand()),
    "python generator": (lambda: random.Random(0), lambda g: g.random()),
    "array": (lambda: np.ones(3), lambda a: float(np.multiply(a, 0.9, out=a)[0])),
    "deque": (lambda: deque(maxlen=99), lambda d: d.append(0) or len(d)),
    "nested": (lambda: {"a": ([],)}, lambda d: d["a"][0].append(0) or len(d["a"][0])),
    "order": (lambda: OrderedDict.fromkeys(range(97)), rotated),
    "helper": (lambda: SimpleNamespace(bank=[torch.ones(2)]), lambda h: h.bank[0].mul_(0.9).sum()),
    "slots": (Slotted, Slotted.advance),
    "bound method": (lambda: Slotted().advance, lambda advance: advance()),
    "counter": (itertools.count, next),
    "generator function": (lambda: (n * n for n in range(999)), next),
}


class Keeper(nn.Module):
    def __init__(self, make, move):
        super().__init__()
        self.net, self.kept, self.move = mlp(), make(), move

    def forward(self, x):
        return self.net(x + 0.01 * self.move(self.kept))


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(state, "COPIED_AT_ONCE", 1000)


@pytest.mark.parametrize("kind", KEPT)
def test_what_a_probe_moves_is_put_back(kind, size):
    assert_unchanged(partial(Keeper, *KEPT[kind]))


@pytest.mark.parametrize("kind", KEPT)
def test_an_examined_instance_goes_on_as_an_untouched_one(kind, size):
    def build(examined):
        model = Keeper(*KEPT[kind])
        if examined:
            examine(model, inputs=X, targets=Y, loss=F.cross_entropy)
        return model

    assert outcome(partial(build, True), watched=False) == outcome(
        partial(build, False), watched=False
    )


def test_state_in_a_global_a_closure_and_a_class():
    def build():
        history = []

        class Counting(nn.Module):
            calls = 0

            def forward(self, x):
                global CALLS
                CALLS += 1
                Counting.calls += 1
                history.append(0)
                return x * (1 + (CALLS + Counting.calls + len(history)) / 100)

        return mlp(Counting())

    assert_unchanged(build)


@pytest.mark.filterwarnings("ignore")
def test_unusual_holdings_stop_no_probe(size):
    held = {
        "sparse": torch.eye(3).to_sparse(),
        "float8": torch.ones(3).to(torch.float8_e4m3fn),
        "nested": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
        "meta": torch.ones(3, device="meta"),
        "expanded": torch.ones(1).expand(4),
        "computed": torch.ones(3, requires_grad=True) * 2,
        "lazy": nn.LazyBatchNorm1d(),
        "lock": threading.Lock(),
        "system": random.SystemRandom(),
    }
    held["itself"] = held
    model = Keeper(lambda: held, len)
    assert examine(model, inputs=X, targets=Y, loss=F.cross_entropy).skipped == (
        examine(mlp(), inputs=X, targets=Y, loss=F.cross_entropy).skipped
    )


def test_a_dict_that_lists_keys_before_it_loads_them_is_put_back():
    class Lazy(dict):
        def __len__(self):
            return 1

        def __iter__(self):
            return iter("a")

    model = nn.Linear(2, 2)
    model.table = Lazy()
    saved = state.ModelState(model)
    assert not saved.has_changed()
    model.table["b"] = 1
    saved.restore()
    assert not model.table.items()


def test_a_large_frozen_weight_that_nothing_writes_is_not_copied(monkeypatch):
    monkeypatch.setattr(state, "COPIED_AT_ONCE", 1000)
    copied, original = set(), state._Copy

    def copy(tensors):
        copied.update(tensor.data_ptr() for tensor in tensors)
        return original(tensors)

    monkeypatch.setattr(state, "_Copy", copy)
    model = chain(wide=nn.Linear(8, 4000).requires_grad_(False), head=nn.Linear(4000, 4))
    examine(model, inputs=X, targets=Y, loss=F.cross_entropy)
    assert model.wide.bias.data_ptr() in copied
    assert model.wide.weight.data_ptr() not in copied


@pytest.mark.parametrize(
    "draw",
    [lambda: np.random.rand(), lambda: random.random(), lambda: torch.rand(()).item()],
    ids=["numpy", "python", "torch"],
)
@pytest.mark.parametrize("model_draws", [False, True])
def test_a_thread_that_draws_during_a_probe_gets_its_own_numbers(draw, model_draws):
    """Only probes run in eval mode, so the thread draws in the middle of their passes."""
    drawn = []

    class Waiting(nn.Module):
        def forward(self, x):
            if not self.training:
                requests.put(True)
                answers.get()
                if model_draws:
                    x = x + 0 * (draw() + imported_random())
            return x

    def work():
        while requests.get():
            drawn.append(draw())
            answers.put(None)

    requests, answers = Queue(), Queue()

    model, worker = mlp(Waiting()), threading.Thread(target=work, daemon=True)
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    worker.start()
    with record(model):
        train(model)
    requests.put(False)
    worker.join()
    drawn.append(draw())
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    assert len(drawn) > 2
    assert drawn == [draw() for _ in drawn]


def test_beside_another_thread_a_function_imported_by_a_helper_is_private_too():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        assert_unchanged(lambda: mlp(Apply(lambda x: x * imported_random())))


def test_beside_another_thread_a_mask_in_eval_mode_is_still_found():
    model = mlp(Apply(lambda x: F.dropout(x, 0.5)))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        health = examine(model, inputs=X, targets=Y, loss=F.cross_entropy)
    assert [finding.kind for finding in health.findings] == ["eval-nondeterminism"]


def test_another_threads_calls_of_the_model_are_not_recorded():
    def serve():
        with torch.no_grad():
            model.a(X * 1e6)

    def middle(x):
        if threading.current_thread() is threading.main_thread():
            pool.submit(serve).result()
        return x.tanh()

    model = mlp(Apply(middle))
    with ThreadPoolExecutor(1) as pool:
        health = examine(model, inputs=X, targets=Y, loss=F.cross_entropy)
    assert health.findings == ()
    assert health.activation_rms("a") < 10


@pytest.mark.parametrize("policy", ["MUST_SAVE", "PREFER_RECOMPUTE"])
def test_selective_checkpointing(policy):
    choice = getattr(checkpoint.CheckpointPolicy, policy)
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, lambda *_, **__: choice)

    def forward(x, m):
        return checkpoint.checkpoint(m.block, x, use_reentrant=False, context_fn=contexts)

    def build():
        gate = Apply(lambda x: x.view(4, 4, -1).softmax(-1).flatten(0, 1) * x.amax(0) * x.sum(0))
        return mlp(Apply(forward, block=nn.Sequential(nn.ReLU(), nn.Linear(16, 16), gate)))

    assert_unchanged(build)


def test_a_dispatch_mode_sees_the_models_operations_and_no_others():
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen[-1].append(func)
            return func(*args, **(kwargs or {}))

    def loop(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        seen.append([])
        for _ in range(2):
            optimizer.zero_grad()
            with Listing():
                F.cross_entropy(model(X.view(4, 4, 8)).flatten(0, 1), Y).backward()
            optimizer.step()

    seen = []
    assert_unchanged(lambda: mlp(nn.ReLU(inplace=True)), loop)
    assert seen[0] == seen[1]


class Passing(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@contextmanager
def default_device():
    torch.set_default_device("cpu")
    yield
    torch.set_default_device(None)


@pytest.mark.parametrize("block", [Passing, partial(torch.device, "cpu"), default_device])
def test_a_function_mode_round_the_forward_pass_ends_with_its_block(block):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with record(model):
        with block():
            output = model(X)
        F.cross_entropy(output, Y).backward()
        optimizer.step()
    assert _get_current_function_mode_stack() == []


@pytest.mark.parametrize("transform", ["grad", "vmap", "jvp"])
def test_steps_taken_with_torch_func(transform):
    def loop(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def loss(weights, x=X, y=Y):
            return F.cross_entropy(torch.func.functional_call(model, weights, x), y)

        for _ in range(3):
            weights = {name: p.detach() for name, p in model.named_parameters()}
            if transform == "grad":
                gradients = torch.func.grad(loss)(weights)
            elif transform == "vmap":
                each = torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, X, Y)
                gradients = {name: one.mean(0) for name, one in each.items()}
            else:
                tangents = {name: torch.randn_like(p) for name, p in weights.items()}
                slope = torch.func.jvp(loss, (weights,), (tangents,))[1]
                gradients = {name: slope * one for name, one in tangents.items()}
            for name, parameter in model.named_parameters():
                parameter.grad = gradients[name]
            optimizer.step()

    assert_unchanged(mlp, loop)
    assert _get_current_function_mode_stack() == []


def patched():
    return nn.Module.__call__, nn.Linear.forward, sys.getrecursionlimit(), np.random.rand


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("run", ["examine", "record"])
def test_nothing_of_ours_outlasts_an_error(run, error):
    def fail(x):
        raise error

    before, model = patched(), mlp(Apply(fail))
    with pytest.raises(error):
        if run == "examine":
            examine(model, inputs=X, targets=Y, loss=F.cross_entropy)
        with record(model):
            train(model)
    assert patched() == before
    assert _get_current_function_mode_stack() == []


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_model_can_be_exported_while_it_is_recorded():
    def loop(model):
        train(model, 1)
        twin = copy.deepcopy(model)
        for exported in (torch.jit.script(twin), torch.fx.symbolic_trace(twin)):
            with torch.no_grad():
                assert torch.equal(exported(X), model(X))
        train(model, 1)

    assert_unchanged(mlp, loop)
