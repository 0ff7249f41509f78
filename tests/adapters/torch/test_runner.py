"""The options of the training loop, and what a run leaves behind."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pytest_modelhealth import ModelHealthError, examine, set_dump
from tests.support.parts import Apply, chain
from tests.support.plain_loop import plain_loop, squared

X = torch.randn(12, 8, generator=torch.Generator().manual_seed(1))
OPTIONS = {"inputs": X, "loss": squared, "targets": 0}


def mlp():
    return chain(a=nn.Linear(8, 16), b=nn.Tanh(), c=nn.Linear(16, 3))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def flat(series):
    return series.to_numpy().ravel()


def kept(health):
    return {t.name for t in health.dump.select_tensors("", iterations=0) if t.value() is not None}


def test_gradients_are_recorded_before_clipping():
    health = examine(mlp, **OPTIONS, optimizer=sgd, clip_norm=0.01)
    assert health.grad_norm("") > 0.5
    assert flat(health.stat("norm", of="update", layers="")) == pytest.approx(0.001, rel=1e-3)


def test_accumulation_equals_the_whole_batch():
    loader = DataLoader(TensorDataset(X, X), batch_size=4)
    parts = examine(mlp, inputs=loader, loss=squared, accumulate=3, optimizer=sgd)
    whole = examine(mlp, **OPTIONS, optimizer=sgd)
    for measure in (lambda h: h.loss, lambda h: h.grad_norm(), lambda h: h.activation_rms()):
        assert flat(measure(parts)) == pytest.approx(flat(measure(whole)), rel=1e-5)


def test_the_scheduler_steps_after_each_update():
    scheduler = {"_target_": "torch.optim.lr_scheduler.LambdaLR", "lr_lambda": lambda step: step}
    health = examine(mlp, **OPTIONS, optimizer=sgd, scheduler=scheduler)
    rates = flat(health.stat("norm", of="update", layers="") / health.grad_norm(""))
    assert rates == pytest.approx([0, 0.1, 0.2], rel=1e-4)
    assert health.findings == ()


def test_bf16_autocasts_the_forward_pass():
    health = examine(mlp, **OPTIONS, precision="bf16")
    assert health.dump.select_tensors("a:output")[0].dtype == "bfloat16"
    assert health.findings == ()


def test_an_overflow_at_every_loss_scale_is_a_finding():
    model = chain(a=nn.Linear(8, 8), b=Apply(lambda x: (x * 0).sqrt() + x))
    (finding,) = examine(model, **OPTIONS, precision="fp16").findings
    assert (finding.kind, finding.layer) == ("nonfinite", "b")


def test_dropout_sets_every_rate_for_the_run_only():
    model = chain(a=nn.Linear(8, 200), drop=nn.Dropout(0.0))
    health = examine(model, **OPTIONS, dropout=0.5)
    assert 0.4 < health.stat("zero_fraction", layers="drop") < 0.6
    assert model.drop.p == 0


def test_an_optimizer_that_needs_a_closure():
    health = examine(
        mlp, **OPTIONS, optimizer=lambda m: torch.optim.LBFGS(m.parameters(), max_iter=3)
    )
    assert flat(health.loss)[-1] < flat(health.loss)[0] / 10


def test_parameters_made_in_the_first_pass_are_trained():
    def forward(x, m):
        if m.late is None:
            m.late = nn.Linear(8, 2)
        return m.late(m.early(x))

    model = Apply(forward, early=nn.Linear(8, 8), late=None)
    health = examine(model, **OPTIONS)
    assert health.findings == ()
    assert health.update_ratio("late") > 0
    assert health.stat("count", layers="early") == X.numel()
    assert model.late is None


@pytest.mark.parametrize("checks", [None, ()])
def test_the_prediction_is_the_eval_output_after_the_last_step(checks):
    def build():
        return mlp().append(nn.Dropout(0.5))

    model = build().eval()
    model.load_state_dict(plain_loop(build, (X,))[2])
    assert torch.equal(examine(build, **OPTIONS, checks=checks).prediction, model(X))


@pytest.mark.parametrize("fails", [False, True])
def test_an_instance_is_left_as_it_was_found(fails):
    model = chain(a=nn.Linear(8, 6), norm=nn.BatchNorm1d(6), b=nn.Linear(6, 2)).eval()
    model.norm.train()
    model.a.weight.grad = gradient = torch.ones(6, 8)
    before, call, calls = copy.deepcopy(model.state_dict()), nn.Module.__call__, []

    def loss(output, _):
        calls.append(1 / (not fails or len(calls) < 2))
        return squared(output, _)

    with pytest.raises(ZeroDivisionError) if fails else torch.no_grad():
        examine(model, inputs=X, loss=loss, targets=0)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert [module.training for module in model.modules()] == [False, False, True, False]
    assert model.a.weight.grad is gradient and gradient.eq(1).all() and model.b.weight.grad is None
    assert nn.Module.__call__ is call and torch._C._len_torch_function_stack() == 0


def test_the_seed_decides_the_run_and_the_global_state_is_kept():
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seed_all():
        random.seed(5), np.random.seed(5), torch.manual_seed(5)

    seed_all()
    losses = [flat(examine(mlp, seed=seed).loss).tolist() for seed in (1, 1, 2)]
    after = draws()
    seed_all()
    assert after == draws()
    assert losses[0] == losses[1] != losses[2]


def test_an_error_in_the_model_keeps_its_traceback_and_names_the_layer():
    with pytest.raises(RuntimeError, match="cannot be multiplied") as caught:
        examine(chain(a=nn.Linear(8, 4), inner=chain(b=nn.Linear(5, 2))), inputs=X)
    assert caught.value.__notes__ == [
        "Raised in layer inner.b (Linear), with inputs of shape (12, 4) float32"
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stepz": 3}, "Unknown option 'stepz'. Did you mean 'steps'"),
        ({"steps": 0}, "steps must be a whole number, 1 or more"),
        ({"clip_norm": "0,5"}, "no comma"),
        ({"precision": "fp8"}, "'bf16', 'fp16' or None"),
        ({"device": "gpu"}, "unknown to torch"),
        ({"model": None}, "no model to examine"),
        ({"model": 3}, "is not a model"),
        ({"model": list}, "returned list"),
        ({"model": nn.Linear}, "called with no arguments"),
        ({"model": mlp().requires_grad_(False)}, "no trainable parameter"),
        ({"overrides": {"width": 3}}, "keys of a config"),
        ({"keep": "aa"}, "matches no layer. Did you mean 'a'"),
        ({"optimizer": lambda model: [sgd(model)]}, "one torch optimizer"),
        ({"compute_loss": lambda model, x, _: model(x)}, r"compute_loss.*shape \[12, 3\]"),
    ],
)
def test_bad_input_names_the_cause(options, message):
    with pytest.raises(ModelHealthError, match=message):
        examine(**{"model": mlp, "inputs": X, **options})


def test_keep_and_set_dump_are_recursive_and_the_last_call_wins():
    model = chain(body=mlp(), head=nn.Linear(3, 2))
    assert kept(examine(model, inputs=X)) == set()
    assert "head.weight:grad" in kept(examine(model, inputs=X, keep="head"))
    set_dump(model.body)
    set_dump(model.body.a, False)
    names = kept(examine(model, inputs=X))
    assert {"body.c:input", "body.c:output_grad", "body.c.bias:update"} <= names
    assert not [name for name in names if name.startswith(("body.a", "head"))]


@pytest.mark.parametrize("arguments", [("conv1",), (torch.ones(1),), (nn.ReLU(), 1)])
def test_set_dump_refuses_other_targets_and_flags(arguments):
    with pytest.raises(ValueError, match="set_dump takes"):
        set_dump(*arguments)


@pytest.mark.parametrize("checks", [None, ()])
def test_the_graph_follows_the_data_through_plain_calls_and_frozen_layers(checks):
    model = Apply(
        lambda x, m: m.head(F.relu(m.right(x)) + m.left(x)),
        head=nn.Linear(4, 2),
        left=nn.Linear(8, 4).requires_grad_(False),
        right=nn.Linear(8, 4),
    )
    dump = examine(model, inputs=X, checks=checks).dump
    (head,) = dump.select_nodes("head")
    assert {node.name for node in dump.get_input_nodes(head)} == {"left", "right"}


def test_plain_calls_are_recorded_in_the_first_step():
    model = chain(a=nn.Linear(8, 4), b=Apply(lambda x, m: m.c(F.relu(x)), c=nn.Linear(4, 2)))
    (output,) = examine(model, inputs=X).dump.select_tensors("b.relu():output", slots=0)[:1]
    assert (output.iteration, output.stat("min")) == (0, 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("precision", [None, "bf16", "fp16"])
def test_on_cuda(precision):
    torch.cuda.init()
    model, state = mlp(), torch.cuda.get_rng_state()
    on_gpu = examine(model, **OPTIONS, device="cuda", precision=precision)
    assert on_gpu.findings == () and on_gpu.prediction.is_cuda
    assert flat(on_gpu.grad_norm()) == pytest.approx(
        flat(examine(model, **OPTIONS).grad_norm()), 0.05
    )
    assert not model.a.weight.is_cuda and torch.equal(state, torch.cuda.get_rng_state())


def test_weights_that_move_to_new_memory_between_steps_are_followed():
    def optimizer(model):
        def relocate(*_):
            for parameter in model.parameters():
                parameter.data = parameter.data.clone()

        stepper = sgd(model)
        stepper.register_step_post_hook(relocate)
        return stepper

    moved, plain = (examine(mlp, **OPTIONS, optimizer=one) for one in (optimizer, sgd))
    assert flat(moved.update_ratio()).tolist() == flat(plain.update_ratio()).tolist()


def test_a_run_inside_inference_mode():
    with torch.inference_mode():
        assert examine(mlp).update_ratio() > 0


def test_inputs_with_no_tensor_get_advice_beside_the_models_own_error():
    with pytest.raises(TypeError) as raised:
        examine(lambda: nn.Linear(2, 2), inputs=torch.ones(4, 2).numpy())
    assert "inputs= is a ndarray, with no tensor" in raised.value.__notes__[-1]


def test_the_loss_can_be_sliced():
    loss = examine(lambda: nn.Linear(2, 2), checks=()).loss
    assert loss[1:].tolist() == [loss[1], loss[2]]
