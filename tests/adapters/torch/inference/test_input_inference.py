import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_modelhealth import ModelHealthError
from pytest_modelhealth.adapters.torch.feeding import Feed
from pytest_modelhealth.spec.options import Options
from tests.support.feeds import fed, module


def chain(*layers):
    return nn.Sequential(*layers)


def lenet(self, x):
    return self.head(F.max_pool2d(self.conv(x), 2).view(-1, 2 * 12 * 12))


def attend(self, x):
    q = self.query(x)
    return (q @ q.transpose(-1, -2)).softmax(-1) @ q


def last_state(self, ids):
    return self.rnn(self.embed(ids))[0][:, -1]


def final_hidden(self, ids):
    return self.rnn(self.embed(ids))[1][-1]


def recurrent(forward):
    return module(forward, embed=nn.Embedding(9, 4), rnn=nn.GRU(4, 5))


def positioned(first, *shape):
    model = module(lambda self, x: self.first(x) + self.positions, first=first)
    model.positions = nn.Parameter(torch.zeros(shape))
    return model


MODELS = {
    "linear": (lambda: chain(nn.Linear(5, 3), nn.BatchNorm1d(3)), (8, 5), 0),
    "lazy": (lambda: chain(nn.LazyConv2d(2, 3), nn.Flatten(), nn.LazyLinear(2)), (8, 3, 32, 32), 0),
    "head defined first": (
        lambda: module(lambda s, x: s.head(s.body(x)), head=nn.Linear(7, 2), body=nn.Linear(5, 7)),
        (8, 5),
        0,
    ),
    "conv and view": (
        lambda: module(lenet, conv=nn.Conv2d(1, 2, 5), head=nn.Linear(288, 2)),
        (8, 1, 28, 28),
        0,
    ),
    "conv of an odd size": (
        lambda: chain(nn.Conv2d(2, 1, 3), nn.Flatten(), nn.Linear(45 * 45, 2)),
        (8, 2, 47, 47),
        0,
    ),
    "conv1d": (lambda: chain(nn.Conv1d(2, 1, 3), nn.Flatten(), nn.Linear(185, 2)), (8, 2, 187), 0),
    "conv3d": (lambda: nn.Conv3d(1, 2, 3), (8, 1, 16, 16, 16), 0),
    "embedding": (lambda: chain(nn.Embedding(9, 4), nn.Linear(4, 9)), (8, 16), 0),
    "fixed context": (lambda: chain(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(12, 9)), (8, 3), 0),
    "table of positions": (lambda: positioned(nn.Embedding(9, 4), 1, 21, 4), (8, 21), 0),
    "patches": (lambda: positioned(nn.Conv2d(3, 4, 5, stride=5), 4, 7, 7), (8, 3, 35, 35), 0),
    "rnn": (lambda: nn.LSTM(3, 4, batch_first=True), (8, 16, 3), 0),
    "sequence-first rnn": (lambda: nn.LSTM(3, 4), (16, 8, 3), 1),
    "sequence-first classifier": (lambda: recurrent(final_hidden), (16, 8), 1),
    "forgotten batch_first": (lambda: recurrent(last_state), (8, 16), 0),
    "attention": (lambda: nn.MultiheadAttention(4, 2), (16, 8, 4), 1),
    "transformer": (lambda: nn.Transformer(4, 2, 1, 1, 8, batch_first=True), (8, 16, 4), 0),
    "linear then attention": (
        lambda: chain(nn.Linear(3, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
        (8, 16, 3),
        0,
    ),
    "own attention": (lambda: module(attend, query=nn.Linear(4, 4)), (8, 16, 4), 0),
}


@pytest.mark.parametrize(("build", "shape", "batch_dim"), MODELS.values(), ids=MODELS)
def test_inputs_are_inferred_from_the_first_layer(build, shape, batch_dim):
    run = fed(build())
    assert (run.batch.args[0].shape, run.feed.batch_dim) == (shape, batch_dim)
    assert run.inferred["inputs"].startswith("synthetic.")


@pytest.mark.parametrize(
    ("forward", "options"),
    [
        (lambda self, ids, mask: self.embed(ids), {}),
        (lambda self, ids, mask=None: self.embed(ids), {"padding_mask": "mask"}),
    ],
)
def test_a_mask_is_made_when_it_is_required_or_promised(forward, options):
    mask = fed(module(forward, embed=nn.Embedding(9, 4)), **options).batch.kwargs["mask"]
    assert mask.any() and not mask.all()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_graph_network_gets_graphs():
    run = fed(pytest.importorskip("torch_geometric.nn").GCN(5, 4, 2))
    assert run.batch.kwargs["x"].shape[1] == 5 and run.feed.batch_dim is None


def test_trials_leave_the_model_untouched():
    model = chain(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.LazyLinear(2)).eval()
    model.lock, model.computed = threading.Lock(), model[0].weight * 2  # neither can be copied
    Feed(model, Options(), "cpu", {})
    assert model[1].num_batches_tracked == 0 and not model.training
    assert model[3].has_uninitialized_params()
    assert model(torch.ones(2, 1, 5, 5)).shape == (2, 2)


def test_an_evident_shape_needs_no_trial():
    model, calls = chain(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)), []
    model.register_forward_hook(lambda *_: calls.append(1))
    fed(model)
    assert calls == [1]


@pytest.mark.parametrize(
    "model",
    [
        module(lambda s, x: s.b(s.a(x)), a=nn.Linear(3, 4), b=nn.Linear(5, 2)),
        module(lambda s, x: s.a(x) @ torch.ones(5, 2), a=nn.Linear(3, 4)),
    ],
)
def test_a_fault_in_the_model_is_left_for_the_run_to_raise(model):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fed(model)


@pytest.mark.parametrize(
    "model",
    [
        nn.PReLU(),
        module(lambda self, x, scale: self.linear(x) * scale, linear=nn.Linear(3, 2)),
        module(lambda self, batch: self.linear(batch["x"]), linear=nn.Linear(3, 2)),
        chain(nn.Conv2d(1, 2, 3, stride=8), nn.Flatten(), nn.Linear(7, 2)),
    ],
)
def test_what_cannot_be_inferred_names_the_option(model):
    with pytest.raises(ModelHealthError, match=r"cannot be inferred.*Pass inputs="):
        fed(model)
