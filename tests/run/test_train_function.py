import random
import sys
import time
from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import Adam

from pytest_modelhealth import DumpAnalyzer, ModelHealthError, examine
from tests.support import project
from tests.support.loops import batch, loss_of, mlp, named, patched_places, train, values

FOR_EVER = 10**9


def layers(health):
    return list(health.dump._records[0].header.run.models), health.grad_norm().to_numpy().shape


def test_the_function_is_stopped_through_its_own_handlers():
    seen = []

    def main():
        try:
            train(mlp(), FOR_EVER)
        except Exception:
            seen.append("caught")
        finally:
            seen.append("cleaned up")

    before = patched_places()
    health = examine(train=main, steps=4)
    assert seen == ["cleaned up"]
    assert health.dump.get_iterations() == [0, 1, 2, 3]
    assert patched_places() == before
    health.assert_healthy()


def test_a_function_that_swallows_the_stop_meets_it_again():
    def main():
        with suppress(BaseException):
            train(mlp(), FOR_EVER)
        train(mlp(), FOR_EVER)

    assert examine(train=main).dump.get_iterations() == [0, 1, 2]


def test_the_function_is_seeded_and_the_random_state_is_put_back():
    def main():
        train(nn.Sequential(nn.Linear(8, 4)), FOR_EVER)

    state = random.getstate(), torch.get_rng_state()
    first, again, other = (values(examine(train=main, seed=seed).loss) for seed in (1, 1, 2))
    assert first == again != other
    assert state[0] == random.getstate() and torch.equal(state[1], torch.get_rng_state())


class Criterion(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x, y):
        return F.cross_entropy(self.model(x), y)


def test_a_criterion_that_only_wraps_the_model_adds_no_prefix():
    def main():
        criterion = Criterion(model := mlp())
        optimizer = Adam(model.parameters())
        while True:
            optimizer.zero_grad()
            criterion(*batch()).backward()
            optimizer.step()

    health = examine(train=main)
    assert health.grad_norm(["0", "2"]) > 0
    health.assert_healthy()


def test_a_parent_that_is_never_called_is_the_model():
    def main():
        parts = nn.ModuleDict({"encoder": mlp(outputs=8), "head": nn.Linear(8, 4)})
        train(lambda x: parts["head"](parts["encoder"](x)), 9, Adam(parts["encoder"].parameters()))

    assert named(examine(train=main)) == [("not-updated", "head")]


def test_a_frozen_teacher_and_older_models_are_not_taken_for_the_model():
    older = mlp()
    train(older, 1, older_optimizer := Adam(older.parameters()))

    def main():
        teacher, student = mlp(outputs=8).requires_grad_(False), mlp()
        train(lambda x: student(teacher(x)), FOR_EVER, Adam(student.parameters()))

    health = examine(train=main)
    assert layers(health) == ([""], (2, 3))
    assert older_optimizer.state


@pytest.mark.parametrize("is_training", [True, False])
def test_a_module_beside_the_model_that_no_optimizer_holds_is_named(is_training):
    def main():
        encoder, decoder = mlp(outputs=8), mlp().train(is_training)
        train(lambda x: decoder(encoder(x)), FOR_EVER, Adam(encoder.parameters()))

    health = examine(train=main)
    (said,) = health.findings + health.notes
    assert (said.kind, said.layer) == ("not-updated", "decoder")
    assert bool(health.findings) == is_training


def test_an_optimizer_built_before_the_model_was_replaced_is_named():
    def main():
        model = mlp()
        optimizer = Adam(model.parameters())
        model = mlp()
        train(model, FOR_EVER, optimizer)

    (finding,) = examine(train=main).findings
    assert "no optimizer holds it" in finding.message


@pytest.mark.parametrize("lives_on", [False, True])
def test_a_head_replaced_after_the_optimizer_was_built_is_named(lives_on):
    def main():
        optimizer = Adam((model := mlp()).parameters())
        optimizer.old_head = model[2] if lives_on else None
        model[2] = nn.Linear(32, 4)
        train(model, FOR_EVER, optimizer)

    assert named(examine(train=main)) == [("not-updated", "2")]


def test_models_in_a_dict_go_by_their_keys():
    def main():
        nets = {"encoder": mlp(outputs=8), "decoder": mlp()}
        optimizer = Adam([tensor for net in nets.values() for tensor in net.parameters()])
        train(lambda x: nets["decoder"](nets["encoder"](x)), FOR_EVER, optimizer)

    assert layers(examine(train=main)) == (["encoder", "decoder"], (4, 3))


def test_an_optimizer_that_is_built_anew_goes_on_counting():
    def main():
        model = mlp()
        while True:
            train(model, 1)

    health = examine(train=main)
    assert health.loss.to_numpy().shape == (1, 3)
    assert named(health) == [("optimizer-misuse", "optimizer")]


def test_a_step_that_raised_does_not_end_the_recording():
    def main():
        optimizer = Adam((model := mlp()).parameters())
        with suppress(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        train(model, 9, optimizer)

    assert examine(train=main).dump.get_iterations() == [0, 1, 2]


def test_a_model_and_an_optimizer_made_beforehand_are_found():
    model = mlp()
    optimizer = Adam(model.parameters())
    assert layers(examine(train=lambda: train(model, FOR_EVER, optimizer))) == ([""], (2, 3))


class Student(nn.Sequential): ...


def two_models():
    big, small = mlp(), Student(nn.Linear(8, 4))
    optimizers = Adam(big.parameters()), Adam(small.parameters())
    while True:
        train(big, 5, optimizers[0])
        train(small, 1, optimizers[1])


def test_it_is_stopped_after_the_steps_of_each_optimizer():
    assert layers(examine(train=two_models)) == (["big", "small"], (3, 3))


@pytest.mark.parametrize(("component", "count"), [("big", 2), ("small", 1), ("Student", 1)])
def test_component_picks_by_variable_or_class(component, count):
    assert layers(examine(train=two_models, component=component)) == ([""], (count, 3))


def test_an_unknown_component_lists_the_models():
    with pytest.raises(ModelHealthError, match=r"Did you mean 'small'.*big \(Sequential\)"):
        examine(train=two_models, component="smal")


def test_an_endless_loop_that_never_steps_is_ended():
    def main():
        optimizer = Adam((model := nn.Linear(8, 4)).parameters())
        while optimizer:
            loss_of(model).backward()

    before = patched_places()
    with pytest.raises(ModelHealthError, match=r"never optimizer\.step"):
        examine(train=main)
    assert patched_places() == before


@pytest.mark.skipif(sys.platform == "win32", reason="the limit needs SIGALRM")
def test_a_function_that_hangs_is_interrupted(monkeypatch):
    def main():
        time.sleep(600)

    monkeypatch.setenv("MODELHEALTH_TIMEOUT", "0.2")
    with pytest.raises(ModelHealthError, match=r"(?s)MODELHEALTH_TIMEOUT.*time\.sleep\(600\)"):
        examine(train=main)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda: None, ModelHealthError, "never called backward"),
        (lambda path: None, ModelHealthError, "no arguments"),
        (lambda: sys.exit(2), ModelHealthError, "status 2"),
        (lambda: train(mlp(inputs=7)), RuntimeError, "shapes cannot be multiplied"),
    ],
)
def test_a_function_that_does_not_train_is_an_error(function, error, message):
    with pytest.raises(error, match=message):
        examine(train=function)


def test_a_loop_that_gives_up_on_a_nan_gets_the_finding_and_not_the_error():
    def main():
        optimizer = Adam((model := mlp()).parameters())
        model[2].weight.data[0, 0] = torch.nan
        loss_of(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)
        optimizer.step()

    assert named(examine(train=main)) == [("nonfinite", "2.weight")]


def test_the_marker_keeps_the_dump_and_calls_the_lifecycle_hooks(pytester):
    pytester.makeconftest(
        """
        def pytest_modelhealth_run_start(): print("EVENT run")
        def pytest_modelhealth_step_start(step): print("EVENT start", step)
        def pytest_modelhealth_step_end(step): print("EVENT end", step)
        def pytest_modelhealth_evaluation_end(prediction): print("EVENT", len(prediction))
        """
    )
    tests = """
        from tests.support.loops import train

        @model_health(train=lambda: train(mlp(), 99), steps=2)
        def test_loop(): ...
    """
    result = project.run(pytester, tests, "-s", "--modelhealth-dump=dumps")
    result.assert_outcomes(passed=1)
    events = [line.partition("EVENT ")[2] for line in result.outlines if "EVENT" in line]
    assert events == ["run", "start 0", "end 0", "start 1", "end 1", "32"]
    (folder,) = (pytester.path / "dumps").iterdir()
    assert DumpAnalyzer(folder).get_iterations() == [0, 1]


def test_a_loop_that_never_clears_its_gradients_is_named():
    def main():
        optimizer = Adam((model := mlp()).parameters())
        while True:
            F.cross_entropy(model(batch()[0]), batch()[1]).backward()
            optimizer.step()

    (finding,) = examine(train=main).findings
    assert (finding.kind, finding.layer, finding.step) == ("exploding", "optimizer", 1)
    assert "zero_grad" in finding.hint
    assert finding.source == "optimizer.step()"


@pytest.mark.parametrize(
    "clear",
    [
        lambda model: model.zero_grad(),
        lambda model: model.zero_grad(set_to_none=False),
        lambda model: [p.grad.data.zero_() for p in model.parameters()],
    ],
)
def test_every_way_of_clearing_counts_between_accumulated_passes(clear):
    def main():
        optimizer = Adam((model := mlp()).parameters())
        while True:
            for seed in range(2):
                F.cross_entropy(model(batch(seed=seed)[0]), batch(seed=seed)[1]).backward()
            optimizer.step()
            clear(model)

    examine(train=main).assert_healthy()


def test_a_loop_with_no_backward_pass_is_one_finding():
    def main():
        optimizer = Adam((model := mlp()).parameters())
        while True:
            optimizer.zero_grad()
            F.cross_entropy(model(batch()[0]), batch()[1])
            optimizer.step()

    (finding,) = examine(train=main).findings
    assert (finding.kind, finding.layer) == ("no-gradient", "loss")
    assert "loss.backward()" in finding.hint


def test_an_optimizer_that_lags_past_the_stop_is_skipped_and_a_forgotten_one_is_named():
    def lagging():
        model = mlp()
        slow, fast = (torch.optim.Adam(model[index].parameters()) for index in (0, 2))
        for step in range(1, 1000):
            fast.zero_grad()
            loss_of(model).backward()
            fast.step()
            if step % 100 == 0:
                slow.step()
                slow.zero_grad()

    def forgetful():
        model = mlp()
        slow, fast = (torch.optim.Adam(model[index].parameters()) for index in (0, 2))
        while True:
            slow.zero_grad()
            train(model, 1, fast)

    health = examine(train=lagging, steps=1)
    assert named(health) == []
    assert "not-updated" in health.skipped
    assert named(examine(train=forgetful, steps=1)) == [("not-updated", "0")]


@pytest.mark.parametrize(
    ("factor", "is_search"), [(lambda step: 1.2**step, True), (lambda step: step + 1, False)]
)
def test_a_search_for_the_learning_rate_is_not_taken_for_the_training(factor, is_search):
    def main():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-7)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        while True:
            train(model, 1, optimizer)
            scheduler.step()

    health = examine(train=main)
    health.assert_healthy()
    assert ("search" in health.skipped.get("unstable-step", "")) == is_search


def test_a_model_that_is_rebuilt_from_its_checkpoint_goes_on_under_its_names():
    def main():
        checkpoint = mlp().state_dict()
        while True:
            model = mlp(seed=1)
            model.load_state_dict(checkpoint)
            train(model, 2)
            checkpoint = model.state_dict()

    health = examine(train=main, steps=5)
    assert named(health) == [("optimizer-misuse", "optimizer")]
    assert list(health.grad_norm().layers) == ["0", "2"]
    assert list(health.activation_rms("1").steps) == [0, 1, 2, 3, 4]
    assert health.activation_rms("1") > 0
    assert health.update_ratio() > 0
