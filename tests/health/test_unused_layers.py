import pytest
import torch
from torch import nn

from pytest_modelhealth import Allow, examine, synthetic
from pytest_modelhealth.dump.names import covers, selects
from tests.support.feeds import module

X = synthetic.normal(8, 6, 4)


def with_spare(spare):
    return module(lambda self, x: self.used(x), used=nn.Linear(4, 4), spare=spare)


def allowed(layers, kind="no-gradient"):
    return Allow(kind, layers, reason="intended")


@pytest.mark.parametrize("spare", [nn.Linear(4, 4), nn.ReLU()])
def test_a_module_that_is_never_called_has_no_activation(spare):
    health = examine(with_spare(spare), inputs=X, checks=())
    with pytest.raises(AssertionError, match="Never called, so counted as 0: spare"):
        assert health.activation_rms() > 0
    assert health.activation_rms("!spare") > 0


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        lambda: with_spare(nn.Dropout()),
        lambda: nn.Sequential(torch.jit.script(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))).append(
            nn.Linear(4, 4)
        ),
    ],
)
def test_a_module_whose_work_is_done_out_of_sight_is_passed_over(build):
    assert examine(build, inputs=X, checks=()).activation_rms() > 0


@pytest.mark.parametrize("layers", ["spare", "spare.*", "**", nn.Linear])
def test_an_allowed_layer_fails_no_assertion(layers):
    health = examine(with_spare(nn.Linear(4, 4)), inputs=X, allow=allowed(layers))
    assert health.grad_norm() > 0
    assert health.grad_norm(nn.Linear).layers == ("used",)
    assert health.update_ratio() > 0
    assert health.activation_rms() > 0
    assert health.stat("abs_max", of="output_grad") > 0
    assert health.grad_norm(["used", "spare"]).min() == 0
    assert health.grad_norm("spare.*") == 0
    assert "spare" in health.weight_norm()


def test_an_allow_excuses_its_own_layers_and_kind_only():
    for allow in (allowed("used"), allowed("spare", "not-updated")):
        health = examine(with_spare(nn.Linear(4, 4)), inputs=X, allow=allow)
        assert health.grad_norm().min() == 0


def test_the_layers_that_an_allowed_cut_starves_are_excused():
    cut = module(lambda self, x: x.detach())
    model = nn.Sequential(nn.Linear(4, 4), cut, nn.Linear(4, 4))
    (finding,) = examine(model, inputs=X).findings
    assert examine(model, inputs=X, allow=allowed(finding.layer)).grad_norm().layers == ("2",)


def test_an_exclusion_holds_below_its_layer_and_against_layers_above():
    assert selects("!head", "body.0") and not selects("!head", "head.0")
    assert not selects(["body.*", "!body.1"], "head")
    assert covers(["body", "!body.1"], "body.0") and not covers(["body", "!body.1"], "body.1.fc")
