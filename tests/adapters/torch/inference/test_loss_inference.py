from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_modelhealth import ModelHealthError, synthetic
from tests.support.feeds import fed, module

X = synthetic.normal(6, 3)
LABELS = torch.tensor([0, 1, 2, 3, -100, 1])
BINARY = torch.tensor([0, 1, 1, 0, 0, 1])


def run(finish=lambda logits: logits, **options):
    model = module(lambda self, x: finish(self.linear(x)), linear=nn.Linear(3, 4))
    result = fed(model, **{"inputs": X, **options})
    result.logits = model.linear(result.batch.inputs)
    return result


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: y.mean(),
        lambda y: {"logits": y, "loss": y.mean(), "other": y.sum()},
        lambda y: SimpleNamespace(loss=y.mean()),
        lambda y: {"box": y.mean() / 2, "class": y.mean() / 2},
    ],
)
def test_the_models_own_loss_comes_first(finish):
    result = run(finish, targets=LABELS)
    assert result.loss == result.logits.mean()
    assert "targets" not in result.inferred


@pytest.mark.parametrize(
    ("finish", "scores"),
    [
        (lambda y: y, "logits"),
        (lambda y: y.softmax(-1), "probabilities"),
        (lambda y: y.log_softmax(-1), "log-probabilities"),
        (lambda y: y.sigmoid(), "sigmoid outputs"),
        (lambda y: {"loss": None, "hidden": y * 2, "logits": y}, "logits"),
    ],
)
def test_integer_targets_give_the_cross_entropy_of_the_logits(finish, scores):
    result = run(finish, targets=LABELS)
    torch.testing.assert_close(result.loss, F.cross_entropy(result.logits, LABELS))
    assert result.inferred["loss"].startswith(f"cross-entropy of {scores}")


@pytest.mark.parametrize("finish", [lambda y: y[:, :1], lambda y: y[:, :1].sigmoid().squeeze(1)])
def test_one_score_for_each_binary_label(finish):
    result = run(finish, targets=BINARY)
    expected = F.binary_cross_entropy_with_logits(result.logits[:, 0], BINARY.float())
    torch.testing.assert_close(result.loss, expected)


def mixture(finish):
    """A router, whose penalty is computed before the head."""

    def forward(self, x, targets=None):
        hidden = self.router(x)
        logits = self.head(hidden)
        loss = None if targets is None else -logits.log_softmax(-1)[:, 0].mean()
        return finish(logits, hidden.square().mean(), hidden, loss)

    return module(forward, router=nn.Linear(3, 4), head=nn.Linear(4, 4))


@pytest.mark.parametrize(
    "finish",
    [
        lambda logits, aux, *_: (logits, aux),
        lambda logits, aux, *_: (aux, logits),
        lambda logits, aux, hidden, _: (hidden, logits, aux),
        lambda logits, aux, *_: (logits, aux / 2, aux / 2, aux.detach()),
        lambda logits, aux, *_: {"logits": logits, "aux_loss": aux},
        lambda logits, aux, *_: SimpleNamespace(logits=logits, loss=aux),
    ],
)
@pytest.mark.parametrize("targets", [None, LABELS])
def test_an_auxiliary_loss_is_added_to_the_inferred_one(finish, targets):
    model = mixture(finish)
    result = fed(model, inputs=X, targets=targets)
    assert "plus the model's auxiliary loss" in result.inferred["loss"]
    result.loss.backward()
    assert model.head.weight.grad.any()


def test_the_value_is_the_sum_and_a_penalty_on_the_logits_is_auxiliary_too():
    result = run(lambda y: (y, y.logsumexp(-1).square().mean()), targets=LABELS)
    assert result.loss == F.cross_entropy(result.logits, LABELS) + result.output[1]


@pytest.mark.parametrize("after", [lambda y: y, lambda y: y.softmax(-1).view(-1), torch.detach])
def test_a_loss_that_is_computed_from_the_prediction_stands_alone(after):
    model = mixture(lambda logits, aux, hidden, loss: (after(logits), hidden, loss))
    result = fed(model, inputs=(X, LABELS), targets=LABELS)
    assert result.loss is result.output[2]


def test_classes_may_be_on_axis_one():
    targets = synthetic.labels(2, 4, 4, classes=4)
    result = fed(nn.Conv2d(1, 4, 1), inputs=synthetic.images(2, 1, 4), targets=targets)
    torch.testing.assert_close(result.loss, F.cross_entropy(result.output, result.batch.targets))


def test_float_targets_never_broadcast():
    result = run(lambda y: y[:, :1], targets=BINARY.float())
    assert result.loss == F.mse_loss(result.logits[:, 0], BINARY.float())


def test_random_targets_stay_fixed_and_train_through_a_softmax():
    result = run(lambda y: y.softmax(-1))
    assert "targets" in result.inferred
    assert result.feed.loss(result.output, result.batch) == result.loss
    assert torch.autograd.grad(result.loss, result.output)[0].std() > 1e-3
    other_seed = run(lambda y: y.softmax(-1), seed=1)
    assert other_seed.feed.loss(result.output, result.batch) != result.loss


def test_masked_logits_leave_the_loss_finite():
    assert run(lambda y: y.masked_fill(torch.arange(4) == 0, -torch.inf)).loss.isfinite()


def trained_heads(**options):
    model = module(
        lambda self, x: {"a": self.a(x), "b": self.b(x), "count": torch.tensor(6)},
        a=nn.Linear(3, 2),
        b=nn.Linear(3, 4),
    )
    fed(model, inputs=X, **options).loss.backward()
    return [name for name, head in model.named_children() if head.weight.grad is not None]


def test_every_head_is_trained_unless_one_is_chosen():
    assert trained_heads() == trained_heads(targets=BINARY) == ["a", "b"]
    assert trained_heads(targets={"b": LABELS, "a": BINARY}) == ["a", "b"]
    assert trained_heads(output="b") == trained_heads(output=1, targets=LABELS) == ["b"]


@pytest.mark.parametrize(
    ("loss", "described"),
    [
        (F.cross_entropy, "class indices"),
        (nn.NLLLoss(), "class indices"),
        ({"_target_": "torch.nn.functional.cross_entropy"}, "class indices"),
        ({"_target_": "torch.nn.CrossEntropyLoss", "label_smoothing": 0.1}, "class indices"),
        (lambda y, t: F.cross_entropy(input=y, target=t), "class indices"),
        (lambda y, t: -y.log_softmax(-1).gather(1, t[:, None]).mean(), "class indices"),
        (nn.BCEWithLogitsLoss(), "zeros and ones"),
        (F.l1_loss, "random values"),
        (lambda y, t: y.square().mean(), "random values"),
    ],
)
def test_a_users_loss_gets_targets_that_suit_it(loss, described):
    result = run(loss=loss)
    assert described in result.inferred["targets"]
    assert result.feed.loss(result.output, result.batch) == result.loss


def test_a_users_loss_may_flatten_sequences():
    def loss(logits, targets):
        return F.cross_entropy(logits.view(-1, 4), targets.view(-1))

    assert run(inputs=synthetic.normal(2, 5, 3), loss=loss).loss.isfinite()


def test_targets_reach_a_users_loss_as_they_are():
    seen, marker = [], object()
    run(loss=lambda y, t: seen.append(t) or y.mean(), targets={"raw": marker, "y": X})
    (targets,) = seen
    assert targets["raw"] is marker and targets["y"].shape == (6, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": lambda y, t: y}, r"scalar tensor, but has shape \[6, 4\]"),
        ({"loss": lambda y, t: y.mean().item()}, "scalar tensor, but is a float"),
        ({"loss": lambda y, t: t["boxes"].mean()}, "Pass targets="),
        ({"loss": nn.MSELoss}, r"Pass MSELoss\(\)"),
        ({"targets": LABELS + 200}, "scores 4 classes"),
        ({"targets": torch.zeros(5)}, r"shape \[5\] fit no output \(\[6, 4\]\)"),
        ({"targets": "cat"}, "Pass loss="),
        ({"finish": lambda y: y.argmax(-1)}, "Pass loss= or compute_loss="),
        ({"finish": lambda y: {"scores": y}, "output": "score"}, "Did you mean 'scores'"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
def test_what_cannot_be_inferred_is_explained(options, message):
    with pytest.raises(ModelHealthError, match=message):
        run(**options)
