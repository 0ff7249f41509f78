"""How far watching reaches: direct calls and deep models, and what is skipped or refused."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_modelhealth import Allow, ModelHealthError, examine, record
from tests.support.parts import Apply, chain, classifier, dense


def kinds(health):
    return [finding.kind for finding in health.findings]


def dead():
    return chain(linear=dense(bias=-50.0), relu=nn.ReLU())


def by_forward(x, m):
    for layer in m.inner:
        x = layer.forward(x)
    return x


def test_layers_called_through_forward_are_seen_and_their_hooks_do_not_run():
    inner = dead()
    inner.relu.register_forward_hook(lambda *_: 1 / 0)
    health = examine(**classifier(block=Apply(by_forward, inner=inner)))
    assert "dead-units" in kinds(health)
    assert health.activation_rms("block.inner.relu") == 0


@pytest.mark.parametrize("is_named", [True, False])
def test_a_loop_that_calls_each_layers_forward(is_named):
    options = classifier(block=dead())
    model = options["model"]
    optimizer = torch.optim.Adam(model.parameters())
    with record(model if is_named else None) as recording:
        for _ in range(3):
            optimizer.zero_grad()
            output = options["inputs"]
            for layer in (model.stem, *model.block, model.head):
                output = layer.forward(output)
            F.cross_entropy(output, options["targets"]).backward()
            optimizer.step()
    assert "dead-units" in kinds(recording.health)


def test_a_base_classes_forward_is_no_second_call():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    health = examine(**classifier(doubled=Doubled(32, 32)))
    assert health._record.header.nodes["doubled"].calls == 1


def swish(x):
    return x * x.sigmoid()


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    "block",
    [
        lambda: torch.jit.script(chain(linear=dense(), relu=nn.ReLU())),
        lambda: torch.jit.trace(chain(linear=dense(), relu=nn.ReLU()), torch.ones(2, 32)),
        lambda: Apply(torch.jit.script(swish)),
        lambda: Apply(partial(lambda scripted, x: scripted(x) + 1, torch.jit.script(swish))),
        lambda: Apply(lambda x, m: m.linear(torch.vmap(swish)(x)), linear=dense()),
    ],
    ids=["scripted", "traced", "function", "function, then more", "vmap, then a layer"],
)
def test_units_that_cannot_be_seen_are_listed_as_skipped(block):
    health = examine(**classifier(block=block()))
    assert "layer block" in health.skipped["dead-units"]
    assert "layer block" in health.skipped["saturated-units"]


def test_custom_functions_and_hooks_hide_nothing():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.view_as(x))
        backward = staticmethod(lambda _, gradient: -gradient)

    hooked = dense()
    hooked.register_full_backward_hook(lambda *_: None)
    health = examine(**classifier(reverse=Apply(Reversed.apply), hooked=hooked))
    assert "dead-units" not in health.skipped


def test_a_keras_model_is_refused(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    keras = pytest.importorskip("keras")
    layers = keras.layers.Dense(16, activation="relu"), keras.layers.Dense(4)
    model, x = keras.Sequential([keras.Input((8,)), *layers]), torch.randn(16, 8)
    with pytest.raises(ModelHealthError, match="Sequential is a Keras model"):
        examine(model, inputs=x)
    model.compile("adam", "mse")
    with pytest.raises(ModelHealthError, match="Keras"), record(model):
        model.fit(x, x[:, :4], verbose=0)


@pytest.mark.parametrize("given", [("inputs", "targets", "loss"), ()])
def test_two_hundred_nested_modules(given):
    options = classifier(relu=nn.ReLU())
    model = options["model"]
    for _ in range(200):
        model = nn.Sequential(model)
    health = examine(model, **{name: options[name] for name in given})
    assert health.findings == ()
    assert health.grad_norm() > 0


def test_a_long_recurrence_is_freed_without_overflowing_the_stack():
    states = []

    def unrolled(x, m):
        state = x
        for _ in range(1500):
            state = m.squash(x + m.carry(state))
        states.append(state)
        return state

    block = Apply(unrolled, carry=dense(), squash=nn.Tanh())
    assert examine(**classifier(block=block), steps=1, checks=()).grad_norm() > 0
    gc.collect()
    usual = threading.stack_size(256 << 10)  # on a small stack, this recurrence is a long one
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(states.clear).result()
    finally:
        threading.stack_size(usual)
    assert states == []


def test_allowing_an_unregistered_layer_swallows_no_crash():
    hidden, calls = [dense()], []

    def forward(x):
        calls.append(x)
        if len(calls) > 1:
            raise RuntimeError("the second step")
        return hidden[0](x)

    with pytest.raises(RuntimeError, match="the second step"):
        examine(**classifier(block=Apply(forward)), allow=[Allow("unregistered", reason="fixed")])
