"""Models that break ordinary hooks. Each is recorded right, and trains exactly as without us."""

import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

from pytest_modelhealth import examine
from tests.support.parts import Apply, chain
from tests.support.plain_loop import same_as_plain_loop, squared

X = torch.randn(6, 5, 8, generator=torch.Generator().manual_seed(1))


def values(health, name, of, layer):
    return health.stat(name, of=of, layers=layer).to_numpy().ravel()


def mlp(middle=None):
    return chain(a=nn.Linear(8, 16), b=middle or nn.Tanh(), c=nn.Dropout(0.2), d=nn.Linear(16, 3))


def test_every_role_equals_a_direct_measurement():
    health = same_as_plain_loop(mlp, X)
    torch.manual_seed(0)
    model = mlp()
    hidden = model.a(X)
    hidden.retain_grad()
    squared(model[1:](hidden), None).backward()
    before = model.a.weight.detach().clone()
    torch.optim.Adam(model.parameters(), 1e-3).step()
    for of, layer, tensor in [
        ("input", "a", X),
        ("output", "a", hidden),
        ("output_grad", "a", hidden.grad),
        ("weight", "a.weight", before),
        ("grad", "a.weight", model.a.weight.grad),
        ("update", "a.weight", model.a.weight - before),
    ]:
        expected = tensor.detach().double()
        assert values(health, "norm", of, layer)[0] == pytest.approx(expected.norm().item())
        assert values(health, "min", of, layer)[0] == pytest.approx(expected.min().item())


@pytest.mark.parametrize("inputs", [X[0], X], ids=["on a tensor", "on a view"])
def test_in_place_relu(inputs):
    in_place = same_as_plain_loop(lambda: mlp(nn.ReLU(inplace=True)), inputs)
    plain = same_as_plain_loop(lambda: mlp(nn.ReLU()), inputs)
    for of, layer in [("output", "a"), ("output_grad", "a"), ("input", "b"), ("output_grad", "b")]:
        assert values(in_place, "norm", of, layer) == pytest.approx(
            values(plain, "norm", of, layer)
        )
    assert values(in_place, "min", "input", "b").max() < 0


def test_in_place_on_part_of_a_tensor():
    def build(change):
        return lambda: chain(
            part=Apply(lambda x, m: m.inner(x)[..., 4:].mT, inner=nn.Linear(8, 12)), b=Apply(change)
        )

    in_place, plain = build(lambda x: x.mul_(3)), build(lambda x: x * 3)
    norms = [
        values(same_as_plain_loop(b, X), "norm", "output_grad", "part") for b in (in_place, plain)
    ]
    assert norms[0] == pytest.approx(norms[1])


def test_storages_stay_resizable():
    outputs = []
    model = mlp(Apply(lambda x: outputs.append(x) or x))
    examine(model, inputs=X, keep="**")
    for tensor in (model.a.weight, outputs[0]):
        assert tensor.untyped_storage().resizable()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("mask", ["bias", "padding"])
def test_a_frozen_encoder_keeps_its_fast_path(mask):
    masks = {
        "bias": {
            "mask": torch.randn(5, 5, generator=torch.Generator().manual_seed(0)).relu().triu(1)
        },
        "padding": {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]] * 3)},
    }

    def forward(x, m):
        with torch.no_grad():
            features = m.encoder.eval()(x, **masks[mask])
        return m.head(features)

    def build():
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
        return Apply(forward, encoder=encoder.requires_grad_(False), head=nn.Linear(8, 3))

    health = same_as_plain_loop(build, X)
    assert health.activation_rms("encoder.layers.*") > 0.5


def test_attention_uses_a_projection_that_it_never_calls():
    def build():
        return Apply(
            lambda x, m: m.att(x, x, x)[0], att=nn.MultiheadAttention(8, 2, batch_first=True)
        )

    health = same_as_plain_loop(build, X)
    assert health.findings == ()
    assert health.grad_norm("att.out_proj") > 0


def test_repeated_module_and_tied_weights():
    def build():
        model = Apply(lambda x, m: m.b(m.a(m.a(x).tanh())), a=nn.Linear(8, 8), b=nn.Linear(8, 8))
        model.b.weight = model.a.weight
        return model

    health = same_as_plain_loop(build, X)
    assert health.stat("count", of="output", layers="a") == 2 * X.numel()
    assert (
        values(health, "norm", "grad", "b.weight") == values(health, "norm", "grad", "a.weight")
    ).all()


def test_an_output_that_is_a_parameter():
    model = Apply(
        lambda x, m: x + m.token(), token=Apply(lambda m: m.w, w=nn.Parameter(torch.ones(8)))
    )
    health = examine(model, inputs=X)
    assert health.stat("count", of="output_grad", layers="token") == 8
    assert not model.token.w._backward_hooks


def test_outputs_with_no_gradient_or_with_two():
    def build():
        return Apply(lambda x, m: m.rnn(x)[0], rnn=nn.LSTM(8, 4, batch_first=True))

    assert same_as_plain_loop(build, X).stat("count", of="output_grad", layers="rnn") == 6 * 5 * 4

    def penalised(model, x, _):
        score = model(x.requires_grad_()).sum()
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        return score / 100 + slope.square().mean()

    health = examine(mlp, inputs=X, compute_loss=penalised)
    assert health.findings == ()
    assert health.stat("count", of="output_grad", layers="a") == 2 * 6 * 5 * 16


@dataclass
class Boxed:
    label: str
    values: torch.Tensor


def test_containers():
    def forward(x, m):
        packed = pack_padded_sequence(m.box(x).values, [5, 4, 4, 2, 1, 1], batch_first=True)
        return m.rnn(packed)[0].data

    def build():
        return Apply(forward, box=Apply(lambda x: Boxed("x", 2 * x)), rnn=nn.LSTM(8, 4))

    health = same_as_plain_loop(build, X, batch_dim=None)
    assert values(health, "max", "output", "box")[0] == 2 * X.max()
    assert health.stat("count", of="input", layers="rnn") == 17 * 8


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    def build(run):
        return lambda: Apply(
            lambda x, m: run(m.block, m.stem(x)), stem=nn.Linear(8, 8), block=mlp()
        )

    saved = same_as_plain_loop(build(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)), X)
    plain = same_as_plain_loop(build(lambda f, x: f(x)), X)
    assert saved.findings == ()
    for name, of in [("count", "output"), ("norm", "output"), ("norm", "output_grad")]:
        for layer in ("block", "block.a"):
            assert values(saved, name, of, layer) == pytest.approx(values(plain, name, of, layer))


def test_lazy_modules():
    model = chain(a=nn.LazyLinear(6), norm=nn.LazyBatchNorm1d(), b=nn.LazyLinear(2))
    health = examine(model, inputs=X[0])
    assert health.findings == ()
    assert health.update_ratio("a.weight") > 0
    assert model.a.has_uninitialized_params()


def test_sparse_gradients():
    ids = torch.tensor([[1, 1, 2], [1, 4, 4]])
    health = same_as_plain_loop(
        lambda: chain(table=nn.Embedding(10, 4, sparse=True)),
        ids,
        optimizer=lambda model: torch.optim.SparseAdam(model.parameters()),
    )
    assert health.stat("zero_count", of="grad", layers="table") == 7 * 4


def test_a_gradient_with_stride_zero():
    health = same_as_plain_loop(mlp, X, loss=lambda output, _: output.sum())
    assert health.stat("abs_mean", of="output_grad", layers="d") == 1
    assert health.stat("count", of="output_grad", layers="d") == 6 * 5 * 3


def test_function_transforms():
    def forward(x, m):
        return torch.func.vmap(m.inner)(x) + torch.func.grad(lambda y: m.inner(y).sum())(x)

    health = same_as_plain_loop(lambda: Apply(forward, inner=nn.Linear(8, 8)), X)
    assert health.findings == ()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex64])
def test_dtypes(dtype):
    inputs = torch.ones(12_501, 8, dtype=dtype)
    health = same_as_plain_loop(
        lambda: chain(a=nn.Linear(8, 2, dtype=dtype)),
        inputs,
        loss=lambda output, _: output.abs().float().mean(),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.05),
    )
    assert health.stat("mean", of="input", layers="a") == 1


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_norms_beyond_float32(scale):
    health = examine(chain(a=nn.Linear(8, 2)), inputs=X * scale, checks=(), steps=1)
    expected = (X * scale).double().norm().item()
    assert values(health, "norm", "input", "a")[0] == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("fused", [False, True])
def test_loss_scaling_is_taken_out(fused):
    options = {"inputs": X, "loss": lambda y, _: 50 * squared(y, _), "targets": 0, "dropout": 0}
    options["optimizer"] = lambda model: torch.optim.Adam(model.parameters(), fused=fused)
    half, full = examine(mlp, precision="fp16", keep="a", **options), examine(mlp, **options)
    assert half.findings == ()
    assert half.update_ratio() > 0
    for of in ("grad", "output_grad"):
        assert values(half, "norm", of, "a") == pytest.approx(
            values(full, "norm", of, "a"), rel=0.02
        )
    (kept,) = half.dump.select_tensors("a.weight:grad", iterations=0)
    assert np.linalg.norm(kept.value()) == pytest.approx(kept.stat("norm"), rel=1e-5)


def test_compiled_models_run_eagerly_under_their_own_names():
    torch.manual_seed(0)
    compiled = torch.compile(mlp(), backend="eager")
    compiled(X)
    health = examine(compiled, inputs=X)
    torch.manual_seed(0)
    plain = examine(mlp(), inputs=X)
    assert (
        health.activation_rms("b").to_numpy().tolist()
        == plain.activation_rms("b").to_numpy().tolist()
    )


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_scripted_parts_are_seen_from_outside():
    def build():
        return chain(
            part=torch.jit.script(chain(a=nn.Linear(8, 8), b=nn.Tanh())), c=nn.Linear(8, 2)
        )

    health = same_as_plain_loop(build, X)
    assert health.findings == ()
    assert health.activation_rms("part") > 0


def test_parametrizations_are_weights_not_layers():
    health = same_as_plain_loop(lambda: chain(a=parametrizations.spectral_norm(nn.Linear(8, 4))), X)
    assert health.findings == ()
    assert [node.name for node in health.dump.select_nodes("param")] == []
    assert health.activation_rms().to_numpy().shape == (1, 3)


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm")
def test_the_model_stays_copyable_and_need_not_be():
    model = mlp()

    def copying_loss(output, _):
        assert pickle.loads(pickle.dumps(copy.deepcopy(model))) is not model
        return squared(output, _)

    examine(model, inputs=X, loss=copying_loss, targets=0)
    assert examine(chain(a=nn.utils.weight_norm(nn.Linear(8, 4))), inputs=X).findings == ()


def test_updates_that_do_not_bump_the_version():
    health = same_as_plain_loop(
        mlp, X, optimizer=lambda m: torch.optim.Adam(m.parameters(), fused=True)
    )
    assert health.update_ratio() > 0
