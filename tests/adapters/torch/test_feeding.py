import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pytest_modelhealth import ModelHealthError, examine, synthetic
from tests.support.feeds import fed, module

X = torch.arange(12.0).reshape(4, 3)


def scaled():
    return module(lambda self, x, scale: self.linear(x) * scale, linear=nn.Linear(3, 2))


@pytest.mark.parametrize("inputs", [(X, 2), [X, 2], {"scale": 2, "x": X}])
def test_inputs_are_spread_over_the_arguments(inputs):
    model = scaled()
    assert torch.equal(fed(model, inputs=inputs).output, model(X, 2))


def test_any_other_object_is_the_one_argument():
    def forward(self, texts):
        return self.linear(torch.tensor([[float(len(text))] for text in texts]))

    run = fed(module(forward, linear=nn.Linear(1, 2)), inputs=synthetic.docs(3), seed=5)
    assert run.batch.args == (synthetic.docs(3).draw(seed=5),)


def test_inputs_that_do_not_fit_forward_are_explained():
    with pytest.raises(ModelHealthError, match=r"do not fit Net.forward\(x, scale\)"):
        fed(scaled(), inputs={"features": X})


def test_drawn_floats_take_the_models_dtype():
    recipe = synthetic.normal(4, 3)
    run = fed(nn.Linear(3, 2).bfloat16(), inputs=recipe, seed=3)
    assert torch.equal(run.batch.inputs, recipe.draw(seed=3).bfloat16())
    assert run.loss.dtype == torch.float32


def test_a_model_cannot_spoil_the_users_tensors():
    given = X.clone()
    model = module(lambda self, x: self.linear(x.zero_()), linear=nn.Linear(3, 2))
    assert torch.equal(fed(model, inputs=given).feed.batch(1).inputs, X)
    assert torch.equal(given, X)
    run = fed(nn.Linear(3, 2), inputs=given.requires_grad_())
    run.loss.backward()
    assert run.batch.inputs.grad is not None and given.grad is None


@pytest.mark.parametrize("form", [lambda x: (x, 2), lambda x: {"x": x, "scale": 2}])
def test_with_arguments_keeps_the_inputs_in_step(form):
    batch = fed(scaled(), inputs=form(X)).batch
    args, kwargs = (("new", 2), {}) if batch.args else ((), form("new"))
    assert batch.with_arguments(args, kwargs).inputs == form("new")


def test_nothing_touches_the_global_random_state():
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    def forward(self, x):
        if not torch.is_grad_enabled():  # the trial pass
            torch.rand(1), np.random.rand(), random.random()
        return self.conv(x)

    model = module(forward, conv=nn.Conv2d(1, 2, 3))
    before = states()
    fed(model), fed(model, loss=F.cross_entropy)
    assert states() == before


def test_a_loader_gives_pairs_and_cycles():
    loader = DataLoader(TensorDataset(X, torch.tensor([0, 1, 1, 0])), batch_size=3)
    feed = fed(nn.Linear(3, 2), inputs=loader).feed
    assert not feed.same_batch
    assert [feed.batch(i).targets.tolist() for i in (0, 1, 2, 1)] == [[0, 1, 1], [0]] * 2
    assert torch.equal(feed.batch(1).inputs, X[3:])


def test_a_loader_shuffles_as_in_a_plain_loop():
    model, loader = nn.Linear(3, 2), DataLoader(TensorDataset(X), batch_size=4, shuffle=True)
    torch.manual_seed(0)
    (expected,) = next(iter(loader))
    torch.manual_seed(0)
    assert torch.equal(fed(model, inputs=loader).batch.inputs, expected)


@pytest.mark.parametrize("item", [((X[0], X[0, :1]), 1), (X[0], X[0, :1], 1)])
def test_a_loader_may_give_several_inputs(item):
    batch = fed(scaled(), inputs=DataLoader([item] * 2, batch_size=2)).batch
    assert (len(batch.args), batch.targets.tolist()) == (2, [1, 1])


def test_an_empty_loader_is_an_error():
    with pytest.raises(ModelHealthError, match="gives no batch"):
        fed(nn.Linear(3, 2), inputs=DataLoader(TensorDataset(X), batch_size=8, drop_last=True))


def test_next_token_targets_are_shifted_for_a_plain_model():
    recipe = synthetic.tokens(2, 6, vocab=9, labels="next")
    run = fed(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)), inputs=recipe)
    assert torch.equal(run.batch.targets[:, :-1], run.batch.inputs[:, 1:])
    assert run.loss == F.cross_entropy(run.output.flatten(0, 1), recipe.draw().targets.flatten())


PADDED = synthetic.tokens(3, 8, vocab=9, padding=True)
REAL = PADDED.draw()["attention_mask"]


@pytest.mark.parametrize(
    ("parameter", "expected"),
    [
        ("mask", REAL.bool()),
        ("m", REAL.bool()),
        ("m=None", REAL.bool()),
        ("*, attention_mask=None", REAL),
        ("lengths", REAL.sum(1)),
        ("src_mask=None, src_key_padding_mask=None", REAL == 0),
    ],
)
def test_the_mask_goes_under_the_name_and_in_the_form_that_forward_has(parameter, expected):
    model = module(
        eval(f"lambda self, ids, {parameter}: self.embed(ids)"), embed=nn.Embedding(9, 2)
    )
    (first, ids), (name, mask) = fed(model, inputs=PADDED).batch.kwargs.items()
    assert first == "ids" and torch.equal(ids, PADDED.draw()["input_ids"])
    assert name == parameter.split()[-1].removesuffix("=None")
    assert mask.dtype == expected.dtype and torch.equal(mask, expected)


@pytest.mark.parametrize("promised", ["mask", "attention_mask", 1])
def test_the_padding_promise_follows_the_mask(promised):
    model = module(lambda self, ids, mask: self.embed(ids), embed=nn.Embedding(9, 2))
    assert fed(model, inputs=PADDED, padding_mask=promised).feed.padding_mask == "mask"


def attending(name, marks_padding, kind):
    def forward(self, ids, mask):
        real, x = ~mask if marks_padding else mask, self.embed(ids)
        if kind == "multiplied":
            return x * real[..., None]
        if kind == "pooled":
            return (x * real[..., None]).sum(1) / real.sum(1, keepdim=True)
        seen = real[:, None].expand(-1, 8, -1)
        x = x + F.scaled_dot_product_attention(x, x, x, seen.tril() if kind == "causal" else seen)
        return x.transpose(0, 1) if kind == "turned" else x

    named = eval(f"lambda self, ids, {name}: forward(self, ids, {name})", {"forward": forward})
    return module(named, embed=nn.Embedding(9, 2))


@pytest.mark.parametrize("kind", ["attended", "causal", "turned", "pooled", "multiplied"])
@pytest.mark.parametrize("marks_padding", [False, True])
@pytest.mark.parametrize("name", ["mask", "padding_mask"])
def test_the_model_says_which_way_it_reads_a_mask(name, marks_padding, kind):
    run = fed(attending(name, marks_padding, kind), inputs=PADDED)
    assert torch.equal(run.batch.kwargs[name], (REAL == 0) if marks_padding else REAL.bool())


def test_a_promised_mask_is_zero_at_padding_whatever_the_model_does():
    run = fed(attending("pad", True, "multiplied"), inputs=PADDED, padding_mask="pad")
    assert torch.equal(run.batch.kwargs["pad"], REAL.bool())


def test_a_mask_with_no_parameter_is_listed():
    assert (
        "no parameter" in examine(lambda: nn.Embedding(9, 4), inputs=PADDED).skipped["padding-leak"]
    )


def test_a_recurrent_state_is_not_taken_for_a_mask():
    model = module(lambda self, ids, hidden=None: self.embed(ids), embed=nn.Embedding(9, 2))
    assert fed(model, inputs=PADDED).batch.kwargs == {}


def test_a_model_that_takes_targets_gets_them_shifted():
    def forward(self, idx, targets=None):
        return self.embed(idx), F.cross_entropy(self.embed(idx).flatten(0, 1), targets.flatten())

    run = fed(
        module(forward, embed=nn.Embedding(9, 9)), inputs=synthetic.tokens(2, 5, 9, labels="next")
    )
    assert torch.equal(run.batch.kwargs["targets"][:, :-1], run.batch.kwargs["idx"][:, 1:])
    assert run.loss is run.output[1]


def test_a_series_with_a_horizon_brings_its_targets():
    model = module(lambda self, x: self.linear(x.mT).mT, linear=nn.Linear(9, 4))
    recipe = synthetic.series(2, 9, 3, horizon=4)
    run = fed(model, inputs=recipe)
    assert run.loss == F.mse_loss(run.output, recipe.draw()["future_values"])


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, nodes, edges: self.linear(nodes[edges[0]]),
        lambda self, x, adj: self.linear(adj @ x),
        lambda self, data: self.linear(data.x[data.edge_index[0]]),
    ],
)
def test_graphs_fit_the_usual_signatures(forward):
    run = fed(module(forward, linear=nn.Linear(8, 2)), inputs=synthetic.graphs())
    assert run.loss.isfinite() and run.feed.batch_dim is None
