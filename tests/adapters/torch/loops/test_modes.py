"""Training mode and eval mode, in loops that validate."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pytest_modelhealth import examine
from tests.support.loops import batch, loss_of, named


class PlainDropout(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.1, self.training)


def fit(middle, validate=None, prepare=nn.Module.train, resume=nn.Module.train):
    def loop():
        model = nn.Sequential(nn.Linear(8, 32), middle(), nn.GELU(), nn.Linear(32, 4))
        optimizer = torch.optim.Adam(model.parameters())
        prepare(model)
        for step in range(9):
            x, y = batch(seed=step)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            if validate:
                validate(model, *batch(seed=99))
                resume(model)

    return examine(train=loop)


def norm(**options):
    return nn.BatchNorm1d(32, **options)


def dropout():
    return nn.Dropout(0.1)


@torch.no_grad()
def score(model, x, y):
    return F.cross_entropy(model(x), y).item()


@torch.inference_mode()
def accuracy(model, x, y):
    return (model(x).argmax(1) == y).sum().item()


def in_eval(model, x, y):
    return score(model.eval(), x, y)


def notes(health):
    assert not health.findings
    return " ".join(one.message for one in health.notes if one.kind == "wrong-mode")


@pytest.mark.parametrize("validate", [in_eval, lambda model, x, y: model.eval()(x)])
@pytest.mark.parametrize("middle", [norm, dropout, PlainDropout])
def test_training_that_goes_on_in_eval_mode(middle, validate):
    health = fit(middle, validate, resume=lambda model: None)
    assert named(health) == [("wrong-mode", "")]
    assert "goes on in eval mode" in health.findings[0].message
    assert "backward()" in health.findings[0].source
    assert not notes(fit(middle, validate))


@pytest.mark.parametrize("middle", [nn.Identity, lambda: nn.Dropout(0.0)])
def test_the_mode_is_of_no_concern_where_it_changes_nothing(middle):
    assert not notes(fit(middle, in_eval, resume=lambda model: None))
    assert not notes(fit(middle, score))


@pytest.mark.parametrize("validate", [score, accuracy])
@pytest.mark.parametrize(("middle", "words"), [(norm, "running statistics"), (dropout, "dropout")])
def test_an_evaluation_in_training_mode(middle, words, validate):
    health = fit(middle, validate)
    assert named(health) == [("wrong-mode", "")]
    assert words in health.findings[0].message
    assert "model(x)" in health.findings[0].source


def test_frozen_batch_norm_and_training_in_eval_mode_may_be_meant():
    def freeze(model):
        model.train()[1].eval()

    assert not notes(fit(norm, in_eval, freeze, freeze))
    assert "trains in eval mode" in notes(fit(norm, in_eval, nn.Module.eval, nn.Module.eval))


@pytest.mark.parametrize("only_dropout", [False, True])
def test_monte_carlo_dropout(only_dropout):
    @torch.no_grad()
    def sample(model, x, y):
        model.train(not only_dropout)[1].train()
        return F.cross_entropy(torch.stack([model(x) for _ in range(4)]).mean(0), y)

    assert not notes(fit(dropout, sample))


def test_a_preview_in_training_mode_is_a_note():
    assert "no gradients" in notes(fit(norm, torch.no_grad()(lambda model, x, y: model(x).numpy())))


def test_pseudo_labels_may_be_made_in_training_mode():
    def loop():
        model = nn.Sequential(nn.Linear(8, 32), norm(), dropout(), nn.GELU(), nn.Linear(32, 4))
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(9):
            x, y = batch(seed=step + 50)
            with torch.no_grad():
                guesses = model(x).argmax(1)
                (guesses == y).sum().item()
            optimizer.zero_grad()
            (loss_of(model, step) + F.cross_entropy(model(x + 0.1), guesses)).backward()
            optimizer.step()

    assert not notes(examine(train=loop))


def test_running_statistics_that_never_move():
    assert named(fit(lambda: norm(momentum=0.0))) == [("wrong-mode", "1")]
    assert not notes(fit(lambda: norm(momentum=None)))


def test_a_spectral_norm_that_is_first_used_in_eval_mode():
    def loop():
        layers = [nn.utils.spectral_norm(nn.Linear(a, b)) for a, b in ((8, 64), (64, 64), (64, 4))]
        model = nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2])
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(9):
            optimizer.zero_grad()
            loss_of(model.train(step > 0), step).backward()
            optimizer.step()

    assert named(examine(train=loop))[0] == ("wrong-mode", "")


def test_a_run_that_reaches_no_validation_says_so():
    assert "before a validation" in fit(dropout).skipped["wrong-mode"]
    assert "wrong-mode" not in fit(dropout, in_eval).skipped
