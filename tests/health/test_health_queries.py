import re

import numpy as np
import pytest

from pytest_modelhealth import Finding, ModelHealthError
from pytest_modelhealth.dump.finding import Verdict
from pytest_modelhealth.dump.names import class_id
from tests.support.handmade import Handmade, with_gradients


class Activation:
    pass


@pytest.fixture
def run():
    run = Handmade()
    run.parameter("embed.weight", aliases=["head.weight"])
    run.parameter("blocks.0.fc.weight")
    run.parameter("blocks.0.fc.bias")
    run.module("blocks.0.act", classes=["lib.Gelu", class_id(Activation)], aliases=["final_act"])
    run.module("blocks.0.softmax()", is_call=True)
    run.parameter("blocks.1.fc.weight")
    run.parameter("frozen.weight", trainable=False)
    for index, start in [(0, 0.0), (5, 2.0)]:
        tensors = {
            "embed.weight:weight": [6, 8],
            "embed.weight:grad": [12, 0],
            "embed.weight:update": [1, 0],
            "blocks.0.fc.weight:weight": [start, 0],
            "blocks.0.fc.weight:grad": [3, 0],
            "blocks.0.fc.weight:update": [1, 0],
            "blocks.0.fc.bias:weight": [0, 0],
            "blocks.0.fc.bias:grad": [0, -4],
            "blocks.1.fc.weight:weight": [1, 0],
            "frozen.weight:weight": [1, 1],
            "blocks.0.act:output": [2, -2],
            "blocks.0.softmax():output": [0.5, 0.5],
        }
        run.step(index, tensors, loss=9.0 - index)
    return run


@pytest.fixture
def health(run):
    return run.health()


def test_default_rows_own_a_trainable_parameter(health):
    assert health.grad_norm().layers == ("embed", "head", "blocks.0.fc", "blocks.1.fc")


def test_a_norm_covers_all_parameters_below_and_a_tied_one_once(health):
    assert health.grad_norm("blocks.0") == 5
    assert health.grad_norm("") == 13


def test_tied_and_shared_things_answer_to_each_name(health):
    assert health.grad_norm(["embed", "head", "head.weight"]) == 12
    assert health.activation_rms("final_act") == 2


def test_no_gradient_is_zero_and_no_parameter_is_absent(health):
    assert health.grad_norm(["frozen", "blocks.1"]) == 0
    assert health.update_ratio("frozen") == 0
    assert health.stat("abs_max", of="grad", layers="blocks.1") == 0
    assert health.grad_norm("blocks.0.*").layers == ("blocks.0.fc",)


@pytest.mark.parametrize(
    ("selector", "rows"),
    [
        ("blocks.*", ("blocks.0", "blocks.1")),
        ("**.fc", ("blocks.0.fc", "blocks.1.fc")),
        ("blocks.0.**", ("blocks.0", "blocks.0.fc")),
        ("blocks.0.fc.*", ("blocks.0.fc.weight", "blocks.0.fc.bias")),
        (re.compile("bias$"), ("blocks.0.fc.bias",)),
        ("!blocks", ("embed", "head")),
        (["!embed", "!**.1"], ("head", "blocks.0.fc")),
        (["!blocks.1", "blocks.*"], ("blocks.0",)),
        (["frozen", "blocks.1", "frozen"], ("frozen", "blocks.1")),
    ],
)
def test_selectors(health, selector, rows):
    assert health.grad_norm(selector).layers == rows


def test_a_class_selects_its_subclasses(health):
    assert "blocks.0.act" in health.activation_rms(Activation)


def test_a_plain_call_is_a_layer_only_when_spelled_out(health):
    assert health.activation_rms("!blocks.1").layers == ("blocks.0.act",)
    assert health.activation_rms("blocks.0.*").layers == ("blocks.0.act",)
    assert health.activation_rms("**.softmax()") == 0.5


def test_the_ratio_of_zero_weights_is_absent(health):
    ratio = health.update_ratio("blocks.0.fc")
    assert ratio == 0.5
    assert ratio.to_numpy().tolist() == [[None, 0.5]]
    assert ratio.min() == ratio.max() == 0.5


def test_a_zero_bias_that_never_moves_has_the_ratio_zero(health):
    assert health.update_ratio("**.bias") == 0


def test_what_is_left_out_is_not_in_the_norm(health):
    assert health.grad_norm(["blocks.0", "!**.bias"]) == 3
    assert health.grad_norm(["head", "!embed"]) == 12


def test_steps_go_by_their_recorded_number(health):
    assert health.weight_norm("blocks.0", step=5) == 2
    assert health.weight_norm("blocks.0", step=[-1, 0]).to_numpy().tolist() == [[2, 0]]
    assert (health.loss[0], health.loss[-1]) == (9, 4)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda h: h.grad_norm("blokcs.0"), "Did you mean 'blocks.0'"),
        (lambda h: h.grad_norm(["embed", "zzz"]), "'zzz'. The top-level layers are embed"),
        (lambda h: h.grad_norm("fc"), "'**.fc'"),
        (lambda h: h.grad_norm("!blokcs.0"), "Did you mean 'blocks.0'"),
        (lambda h: h.grad_norm(["embed", "!embed"]), "no layer"),
        (lambda h: h.grad_norm(dict), "classes are"),
        (lambda h: h.grad_norm(3), "not by 3"),
        (lambda h: h.grad_norm([]), "no layer"),
        (lambda h: h.grad_norm("blocks.0.act"), "no measurement for blocks.0.act"),
        (lambda h: h.activation_rms("frozen"), "no measurement for frozen"),
        (lambda h: h.grad_norm(step=1), "The steps are 0, 5"),
        (lambda h: h.grad_norm(step=-3), "not recorded"),
        (lambda h: h.grad_norm(step="0"), "whole number"),
        (lambda h: h.grad_norm(step=[]), "No step"),
        (lambda h: h.stat("meen", of="grad"), "Did you mean 'mean'"),
        (lambda h: h.stat("mean", of="grads"), "Did you mean 'grad'"),
        (lambda h: h.prediction, "no prediction"),
    ],
)
def test_a_bad_question_names_the_fix(health, ask, message):
    with pytest.raises(ModelHealthError, match=re.escape(message)):
        ask(health)


def test_each_optimizer_has_its_own_loss_and_steps():
    run = Handmade()
    run.parameter("critic.weight", optimizer=0)
    run.parameter("generator.weight", optimizer=1)
    run.step(0, {"critic.weight:grad": [1]}, loss=1.0)
    run.step(0, {"generator.weight:grad": [1]}, loss=2.0, optimizer=1)
    run.step(1, {"critic.weight:grad": [1]}, loss=3.0)
    assert run.health().loss.to_numpy().tolist() == [[1, 3], [2, None]]
    assert run.health().grad_norm() == 1


def test_the_prediction_is_made_once_and_only_on_request(run):
    calls = []
    health = run.health(predict=lambda: calls.append(1) or "out")
    assert calls == []
    assert (health.prediction, health.prediction, calls) == ("out", "out", [1])


def test_assert_healthy_raises_for_findings_and_not_for_notes(run):
    finding = Finding("no-gradient", "blocks.1", message="it is cut off")
    run.health(Verdict(notes=(finding,))).assert_healthy()
    with pytest.raises(AssertionError, match=r"^no-gradient in blocks\.1: it is cut off"):
        run.health(Verdict((finding,))).assert_healthy()


def test_five_thousand_modules():
    health = with_gradients({f"blocks.{i}.fc": [i, i] for i in range(5000)})
    assert np.array_equal(health.grad_norm("blocks.*", 1).to_numpy()[:, 0], np.arange(5000))
    assert health.grad_norm("blocks.4999") / health.grad_norm() >= 1
