import re

import numpy as np
import pytest
import torch
from thinc import api as t

from pytest_modelhealth import (
    DumpAnalyzer,
    ModelHealthError,
    TensorTooLargeWatchpoint,
    examine,
    synthetic,
)

X = np.random.default_rng(0).normal(size=(16, 8)).astype("f")
LABELS = np.arange(16) % 4


def classifier(*middle):
    return t.chain(t.Relu(32), *middle, t.Softmax(4))


def layer(name, forward, backward=lambda dY: dY):
    return t.Model(name, lambda model, X, is_train: (forward(X), backward))


def constant(value):
    return lambda ops, shape: ops.alloc(shape) + np.float32(value)


HEALTHY = {
    "relu": lambda: t.chain(t.Relu(32, 8, dropout=0.2), t.Relu(32), t.Softmax(4)),
    "open dimensions": lambda: t.chain(t.Gelu(16), t.Swish(16), t.Mish(16), t.Softmax()),
    "regression": lambda: t.chain(t.Maxout(16, 8, normalize=True), t.Linear(1)),
    "sigmoid": lambda: t.chain(t.ReluK(32, 8), t.HardTanh(16), t.Sigmoid(3)),
    "deep": lambda: t.chain(t.Linear(16, 8), t.clone(t.residual(t.Relu(16, 16)), 6), t.Softmax(3)),
    "embedding": lambda: t.chain(t.Embed(16, 50, column=0), t.Relu(32), t.Softmax(4)),
    "tagger": lambda: t.with_array(t.chain(t.HashEmbed(16, 99, column=0), t.Softmax(5))),
    "window": lambda: t.chain(t.Linear(8, 8), t.expand_window(1), t.Relu(32), t.Softmax(3)),
    "pooling": lambda: t.chain(
        t.list2ragged(), t.ParametricAttention(8), t.reduce_mean(), t.Relu(32), t.Softmax(2)
    ),
    "lstm": lambda: t.chain(t.with_padded(t.LSTM(8, 8)), t.with_array(t.Softmax(3, 8))),
    "branches": lambda: t.chain(t.concatenate(t.Relu(32, 8), t.Linear(4, 8)), t.Softmax(3)),
    "wrapped torch": lambda: t.chain(t.PyTorchWrapper(torch.nn.Linear(8, 8)), t.Softmax(3, 8)),
}


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_models_raise_no_alarm_on_inferred_inputs(name, steps):
    health = examine(HEALTHY[name], steps=steps)
    assert health.findings == ()
    assert not any("raised" in reason for reason in health.skipped.values())


def forgetful_forward(model, X, is_train):
    return X * model.get_param("g"), lambda dY: dY * model.get_param("g")


def hidden():
    inner = t.Linear(32, 32).initialize()
    return t.Model("holder", lambda model, X, is_train: inner(X, is_train))


def detaching_forward(model, X, is_train):
    return X + model.layers[0](X, is_train)[0], lambda dY: dY


def counter():
    def forward(model, X, is_train):
        model.attrs["calls"] += 1
        return X + np.float32(model.attrs["calls"] % 2), lambda dY: dY

    return t.Model("counter", forward, attrs={"calls": 0})


BUGS = [
    ("nonfinite", "log", lambda: classifier(layer("log", lambda X: np.log(X - 1)))),
    ("nonfinite", "root", lambda: classifier(layer("root", np.sqrt, lambda dY: dY / 0))),
    ("no-gradient", "stop", lambda: classifier(layer("stop", lambda X: X, np.zeros_like))),
    (
        "no-gradient",
        "gain",
        lambda: classifier(t.Model("gain", forgetful_forward, params={"g": np.ones(32, "f")})),
    ),
    (
        "no-gradient",
        "skip",
        lambda: classifier(
            t.Model("skip", detaching_forward, layers=[t.Linear(32, 32).initialize()])
        ),
    ),
    ("unregistered", "holder", lambda: classifier(hidden())),
    (
        "vanishing-gradient",
        "tiny",
        lambda: classifier(layer("tiny", lambda X: X, lambda dY: dY * np.float32(1e-9))),
    ),
    (
        "exploding",
        "linear",
        lambda: classifier(t.Linear(32, init_W=t.configure_normal_init(mean=900))),
    ),
    ("dead-units", "relu_1", lambda: classifier(t.Relu(32, init_b=constant(-20)))),
    (
        "saturated-units",
        "sigmoid",
        lambda: classifier(t.Sigmoid(32, init_W=t.glorot_uniform_init, init_b=constant(8))),
    ),
    ("symmetric-init", "linear", lambda: classifier(t.Linear(32, init_W=constant(0.01)))),
    ("batch-mixing", "centre", lambda: classifier(layer("centre", lambda X: X - X.mean(0)))),
    ("collapsed-output", "ones", lambda: classifier(layer("ones", np.ones_like))),
    (
        "eval-nondeterminism",
        "drop",
        lambda: classifier(layer("drop", lambda X: X * (np.random.rand(*X.shape) > 0.5))),
    ),
    ("eval-nondeterminism", "counter", lambda: classifier(counter())),
    ("loss-misuse", "loss", lambda: t.chain(classifier(), t.softmax_activation())),
]


@pytest.mark.parametrize(("kind", "path", "factory"), BUGS, ids=[f"{k}-{p}" for k, p, _ in BUGS])
def test_a_planted_bug_is_the_one_finding(kind, path, factory):
    findings = examine(factory, inputs=X).findings
    assert [(one.kind, one.layer) for one in findings] == [(kind, path)]
    assert not re.search(r"nn\.|requires_grad|self\.training", findings[0].hint)


@pytest.mark.parametrize(("kind", "rate"), [("not-updated", 0.0), ("unstable-step", 30.0)])
def test_the_optimizer_is_judged(kind, rate):
    health = examine(HEALTHY["regression"], optimizer=lambda model: t.Adam(rate))
    assert [one.kind for one in health.findings] == [kind]


def test_a_first_loss_far_above_chance_is_found():
    def factory():
        return t.chain(
            t.Relu(32), t.Linear(4, init_W=t.configure_normal_init(mean=0.0), init_b=constant(9))
        )

    health = examine(factory, inputs=X, targets=synthetic.normal(16, 4))
    assert [(one.kind, one.layer) for one in health.findings] == [("initial-loss", "linear")]


def test_a_window_breaks_a_causal_promise():
    def factory(window):
        return lambda: t.with_array(t.chain(t.Linear(8, 8), window(), t.Softmax(3)), pad=1)

    assert examine(factory(t.noop), causal=True).findings == ()
    [finding] = examine(factory(t.expand_window), causal=True).findings
    assert (finding.kind, finding.layer) == ("causal-leak", "expand_window")


def test_the_numbers_are_those_of_a_plain_thinc_loop():
    def factory():
        return t.chain(t.Relu(32, dropout=0.3), t.Softmax(4)).initialize(X=X)

    health = examine(factory, inputs=X, targets=LABELS, keep="relu", seed=5)
    np.random.seed(5)
    model, optimizer = factory(), t.Adam(0.001)
    relu = model.layers[0].layers[0]
    for _ in range(3):
        weights = relu.get_param("W").copy()
        Y, backprop = model.begin_update(X)
        backprop((Y - np.eye(4, dtype="f")[LABELS]) / 16)
        gradient = relu.get_grad("W").copy()
        model.finish_update(optimizer)

    def kept(name):
        [tensor] = health.dump.select_tensors(f"^{name}$", use_regex=True, iterations=[2])
        return tensor.value()

    np.testing.assert_allclose(kept("relu.W"), weights, atol=1e-6)
    np.testing.assert_allclose(kept("relu.W:grad"), gradient, atol=1e-7)
    np.testing.assert_allclose(kept("relu.W:update"), relu.get_param("W") - weights, atol=1e-6)
    np.testing.assert_array_equal(kept("relu:input"), X)
    np.testing.assert_allclose(health.prediction, model.predict(X), atol=1e-6)
    assert health.grad_norm("relu.W", step=2).max() == pytest.approx(np.linalg.norm(gradient), 1e-4)
    assert health.grad_norm("relu", step=0) == 0  # behind the zero-initialised softmax
    assert kept("softmax.W") is None


@pytest.mark.parametrize("initialised", [False, True])
def test_an_instance_is_left_as_it_was_found(initialised):
    model, methods = HEALTHY["relu"](), dict(vars(t.Model))
    if initialised:
        model.initialize(X=X)
        model.layers[-1].set_grad("b", np.ones(4, "f"))
    before, state = model.to_bytes(), np.random.get_state()[1].copy()
    assert examine(model, inputs=X, dropout=0.5).update_ratio("relu_*", step=2) > 0
    assert model.to_bytes() == before
    assert model.layers[-1].grad_names == (("b",) if initialised else ())
    assert dict(vars(t.Model)) == methods
    assert "relu" not in vars(model.ops)
    np.testing.assert_array_equal(np.random.get_state()[1], state)


def test_wrapped_torch_weights_are_recorded_and_put_back():
    linear = torch.nn.Linear(8, 8)
    before = linear.weight.detach().clone()
    health = examine(t.chain(t.PyTorchWrapper(linear), t.Softmax(3, 8)), inputs=X)
    assert health.update_ratio("pytorch.weight", step=2) > 0
    assert torch.equal(linear.weight, before)


def test_paths_are_short_and_the_graph_follows_the_data():
    def factory():
        shared, named = t.Linear(8, 8), t.chain(t.Linear(8), t.Linear(8))
        named.name = "my encoder.v2"
        branches = t.concatenate(t.Relu(32), t.residual(shared))
        return t.chain(shared, named, branches, t.Softmax(3))

    dump: DumpAnalyzer = examine(factory, inputs=X).dump
    assert [node.name for node in dump.select_nodes("encoder")][:2] == [
        "my_encoder_v2",
        "my_encoder_v2.linear_0",
    ]
    [softmax] = dump.select_nodes("^softmax$", use_regex=True)
    feeding = {node.name for node in dump.get_input_nodes(softmax)}
    assert feeding == {"concatenate.relu", "linear", "my_encoder_v2.linear_1"}


def test_watchpoints_and_thincs_own_losses_work():
    health = examine(
        classifier,
        inputs=torch.from_numpy(X),
        targets=LABELS,
        loss=t.CategoricalCrossentropy(),
        watch=[TensorTooLargeWatchpoint("relu:output", max_gt=0.1)],
    )
    assert [(one.kind, one.layer) for one in health.findings] == [("watchpoint", "relu")]
    assert "loss-misuse" in health.skipped


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "bf16"}, "is for torch models"),
        ({"loss": lambda output, targets: 1.0}, r"returns \(gradient, loss\)"),
        ({"targets": np.zeros((3, 2))}, "do not fit the output"),
        ({"optimizer": lambda model: "adam"}, "Thinc optimizer"),
        ({"optimizer": {"@optimizers": "Adan.v1"}}, "Adan.v1"),
        ({"keep": "relo"}, "matches no layer"),
        ({"output": "relo"}, "not the path of a layer"),
        ({"padding_mask": "mask", "checks": ["padding-leak"]}, "cannot run"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(ModelHealthError, match=message):
        examine(classifier, inputs=X, **options)
