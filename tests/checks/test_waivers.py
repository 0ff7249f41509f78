"""A waiver hides its own cause with what follows from it, and nothing else."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_modelhealth import Allow, examine
from tests.support.parts import WIDTH, Apply, chain, classifier, dense, residual


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def standing(options, kind, layers):
    """What fails beside the waiver, which must itself have been needed."""
    health = examine(**options, allow=[Allow(kind, layers, reason="ok")])
    assert any(note.kind == kind and "allowed" in note.message for note in health.notes)
    return [(finding.kind, finding.layer.partition(".")[0]) for finding in health.findings]


def towers(left, right):
    parts = {"left": left, "right": right, "head": dense()}
    both = Apply(lambda x, m: m.head(x + m.left(x) + m.right(x)), **parts)
    return classifier() | {"model": both, "inputs": torch.randn(16, WIDTH)}


def constant():
    return chain(up=dense(weight=0.05, bias=0), act=nn.Tanh(), down=dense(weight=0.05, bias=0))


def dead():
    return chain(up=dense(bias=-9), act=nn.ReLU(), down=dense())


def exploding():
    return chain(up=dense(std=1e3), norm=nn.LayerNorm(WIDTH), down=dense())


def fading():
    return nn.Sequential(*(chain(inner=dense(), act=nn.Sigmoid()) for _ in range(12)))


FAULTS = {
    "symmetric-init": constant,
    "dead-units": dead,
    "exploding": exploding,
    "vanishing-gradient": fading,
    "batch-mixing": lambda: chain(up=dense(), mix=Apply(lambda x: x - x.mean(0))),
}


@pytest.mark.parametrize("other", FAULTS)
@pytest.mark.parametrize("allowed", FAULTS)
def test_a_fault_in_the_other_tower_stands(allowed, other):
    options = towers(FAULTS[allowed](), FAULTS[other]())
    assert standing(options, allowed, "left") == [(other, "right")]


@pytest.mark.parametrize(
    ("allowed", "other"),
    [
        ("symmetric-init", "dead-units"),
        ("exploding", "dead-units"),
        ("exploding", "exploding"),
        ("batch-mixing", "batch-mixing"),
    ],
)
def test_a_fault_further_on_stands(allowed, other):
    options = classifier(first=FAULTS[allowed](), between=dense(), second=residual(FAULTS[other]()))
    assert standing(options, allowed, "first") == [(other, "second")]


def test_a_leak_that_is_allowed_is_not_found_again_further_on():
    options = classifier(first=FAULTS["batch-mixing"](), second=chain(up=dense(), act=nn.GELU()))
    assert standing(options, "batch-mixing", "first") == []


def test_an_allowed_jump_of_the_loss_does_not_cover_a_later_nan():
    options = classifier(a=dense(), b=dense()) | {"steps": 8}
    options |= {"loss": lambda y, t: F.mse_loss(y, F.one_hot(t, 4).float(), reduction="sum")}
    options["optimizer"] = lambda model: torch.optim.SGD(model.parameters(), lr=10)
    assert [finding.kind for finding in examine(**options).findings] == ["unstable-step"]
    assert [kind for kind, _ in standing(options, "unstable-step", "**")] == ["nonfinite"]


def test_a_waiver_can_leave_layers_out():
    assert standing(towers(dead(), dead()), "dead-units", "!right") == [("dead-units", "right")]


def test_an_allowed_unregistered_layer_is_not_found_again_as_unsaved():
    def build():
        return chain(stem=dense(12), fixed=Apply(lambda x, m: m.table[0](x), table=[dense()]))

    assert standing(classifier() | {"model": build}, "unregistered", "**") == []
