import gc
import tracemalloc

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from pytest_modelhealth import (
    Allow,
    DumpAnalyzer,
    ModelHealthError,
    TensorTooLargeWatchpoint,
    record,
    set_dump,
)
from pytest_modelhealth.cli import main
from tests.support.loops import (
    batch,
    gradient_norm,
    loss_of,
    mlp,
    named,
    patched_places,
    train,
    values,
)


def test_recording_changes_no_number_and_no_random_draw():
    def finish(model):
        train(model, 4)
        return [*model.state_dict().values(), torch.rand(1)]

    def build():
        return nn.Sequential(mlp(outputs=16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 4))

    plain, model = finish(build()), build()
    with record(model) as run:
        recorded = finish(model)
    assert all(map(torch.equal, plain, recorded))
    assert all(map(torch.equal, plain, model.state_dict().values()))
    assert model.training
    run.health.assert_healthy()
    assert run.health.prediction.shape == (32, 4)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (None, range(8)),
        (2, [0, 1]),
        ([6, 1], [1, 6]),
        ("0|5-7", [0, 5, 6, 7]),
        (range(0, 8, 4), [0, 4]),
    ],
)
def test_steps_picks_what_is_recorded(steps, expected):
    with record(model := mlp()) as everything:
        train(model, 8)
    with record(model := mlp(), steps=steps) as run:
        train(model, 8)
    assert run.dump.get_iterations() == list(expected)
    for measure in ("grad_norm", "activation_rms", "update_ratio"):
        reference = getattr(everything.health, measure)(step=list(expected))
        assert values(getattr(run.health, measure)()) == values(reference)


@pytest.mark.parametrize("steps", [0, -1, True, 1.5, [], [-1], "", "5-2", "1,2", "a"])
def test_bad_steps_are_refused(steps):
    with pytest.raises(ModelHealthError, match="steps="):
        record(mlp(), steps=steps)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": mlp}, "torch.nn.Module"),
        ({"model": {"a.b": mlp()}}, "cannot name"),
        ({"to": 3}, "path of a folder"),
        ({"inputs": 1}, "the loop is yours"),
        ({"kep": "0"}, "Did you mean 'keep'"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ModelHealthError, match=message):
        record(**arguments)


def test_outside_the_wanted_steps_modules_run_unwatched():
    plain_call = nn.Module.__call__
    with record(model := mlp(), steps=[0, 5]):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        is_watched = []
        for _ in range(7):
            is_watched.append(nn.Module.__call__ is not plain_call)
            train(model, 1, optimizer)
    assert is_watched == [True, False, False, False, False, True, False]


def test_gradients_are_summed_over_micro_batches_and_taken_before_clipping():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with record(model) as run:
        losses = [loss_of(model, seed) / 2 for seed in range(2)]
        for loss in losses:
            loss.backward()
        expected = gradient_norm(model[0])
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()
    assert values(run.health.grad_norm("0")) == pytest.approx([expected])
    assert values(run.health.loss) == pytest.approx([sum(losses).item()])


def scaled_loop(model, scale, iterations, **adam):
    optimizer = torch.optim.Adam(model.parameters(), **adam)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    for _ in range(iterations):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return int(next(iter(optimizer.state.values()), {}).get("step", 0))


@pytest.mark.parametrize("fused", [False, True])
def test_the_loss_scale_is_removed_and_skipped_steps_do_not_count(fused):
    loss = loss_of(reference := mlp())
    loss.backward()
    with record(model := mlp()) as run:
        made = scaled_loop(model, 2.0**24, 12, fused=fused)
    assert 0 < made < 12
    assert run.dump.get_iterations() == list(range(made))
    assert values(run.health.grad_norm("0", 0)) == pytest.approx(
        [gradient_norm(reference[0])], 0.01
    )
    assert values(run.health.loss)[0] == pytest.approx(loss.item(), 0.01)
    run.health.assert_healthy()


class Rooted(nn.Module):
    def forward(self, x):
        return torch.sqrt(x - x)


def test_an_overflow_at_every_scale_is_a_finding():
    with record(model := nn.Sequential(mlp(), Rooted(), nn.Linear(4, 4))) as run:
        scaled_loop(model, 4.0, 10)
    assert named(run.health)[0] == ("nonfinite", "1")


def test_a_loop_whose_steps_were_all_skipped_says_so():
    with record(model := mlp()) as run:
        scaled_loop(model, 2.0**40, 3)
    with pytest.raises(ModelHealthError, match="scaler skipped all 3 steps"):
        run.health  # noqa: B018


@pytest.mark.parametrize("gradients", [False, True])
def test_validation_passes_are_left_out(gradients):
    with record(model := mlp()) as plain:
        train(model)
    with record(model := mlp()) as run:
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(3):
            with torch.set_grad_enabled(gradients):
                for _ in range(20):
                    model.eval()(torch.full((2, 8), 1e6)).exp()
            optimizer.zero_grad()
            loss_of(model.train(), step).backward()
            optimizer.step()
    assert values(run.health.activation_rms()) == values(plain.health.activation_rms())
    assert run.dump._records[0].header.tensors == plain.dump._records[0].header.tensors
    run.health.assert_healthy()


def test_training_in_eval_mode_is_still_training():
    with record(model := mlp().eval()) as run:
        train(model)
    assert run.health.activation_rms() > 0
    assert not model.training


def test_a_closure_is_recorded_once_a_step():
    loss = loss_of(reference := mlp())
    loss.backward()
    with record(model := mlp()) as run:
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model)).backward()
            return loss

        optimizer.step(closure)
        optimizer.step(closure=closure)
    assert run.dump.get_iterations() == [0, 1]
    assert values(run.health.loss)[0] == pytest.approx(loss.item())
    assert values(run.health.grad_norm("0", 0)) == pytest.approx([gradient_norm(reference[0])])


def test_gradients_assigned_by_hand_are_seen():
    with record(model := mlp()) as run:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        gradients = torch.autograd.grad(loss_of(model), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
    assert values(run.health.grad_norm("2")) == pytest.approx([gradient_norm(model[2])])


def test_lazy_modules_and_a_head_replaced_in_the_block():
    model = nn.Sequential(nn.LazyLinear(32), nn.GELU(), nn.Linear(32, 9))
    with record(model) as run:
        model(batch()[0])
        model[2] = nn.Sequential(nn.Linear(32, 4))
        train(model)
    assert run.health.grad_norm(["0", "2.0"]) > 0
    run.health.assert_healthy()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_one_backward_pass(reentrant):
    class Saving(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[2], self[1](self[0](x)), use_reentrant=reentrant)

    with record(model := mlp()) as plain:
        train(model)
    with record(model := Saving(*mlp())) as run:
        train(model)
    assert values(run.health.loss) == values(plain.health.loss)
    assert values(run.health.grad_norm()) == values(plain.health.grad_norm())
    run.health.assert_healthy()


def test_a_compiled_model_keeps_its_names_and_inner_layers():
    model = torch.compile(mlp(), backend="eager")
    with record(model) as run:
        train(model)
    assert run.health.activation_rms("1") > 0


def test_a_nan_in_a_late_step_is_traced_to_its_line():
    class Logged(nn.Module):
        def forward(self, x):
            return torch.log(x + 5)

    with record(model := nn.Sequential(Logged(), mlp())) as run:
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(15):
            x, y = batch()
            optimizer.zero_grad()
            F.cross_entropy(model(x - 9 * (step == 12)), y).backward()
            optimizer.step()
    first = run.health.findings[0]
    assert (first.kind, first.layer, first.step) == ("nonfinite", "0", 12)
    assert first.source == "return torch.log(x + 5)"


def test_a_nan_that_the_loss_makes_is_not_blamed_on_the_model():
    with record(model := mlp()) as run:
        optimizer = torch.optim.Adam(model.parameters())
        model(batch()[0]).sqrt().mean().backward()
        optimizer.step()
    assert named(run.health) == [("nonfinite", "loss")]


def test_gradients_cleared_before_the_step_are_named():
    with record(model := mlp()) as run:
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            loss_of(model).backward()
            optimizer.zero_grad()
            optimizer.step()
    (finding,) = run.health.findings
    assert finding.kind == "not-updated"
    assert "zero_grad" in finding.hint


def test_options_apply_and_the_saved_dump_gives_the_same_findings(tmp_path, capsys):
    allow = [Allow("not-updated", "2", reason="a fixed head")]
    watch = [TensorTooLargeWatchpoint("0.weight", abs_mean_gt=0.01)]
    with record(model := mlp(), to=tmp_path, allow=allow, watch=watch) as run:
        train(model, optimizer=torch.optim.Adam(model[0].parameters()))
    assert [finding.kind for finding in run.health.findings] == ["watchpoint"]
    assert main(["check", str(tmp_path)]) == 0
    assert "a fixed head" in capsys.readouterr().out


def test_set_dump_takes_effect_in_the_middle_of_training():
    with record(model := mlp()) as run:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        train(model, 1, optimizer)
        set_dump(model[2])
        train(model, 1, optimizer)
    first, second = run.dump.select_tensors("2.weight:grad")
    assert first.value() is None
    assert torch.equal(torch.tensor(second.value()), model[2].weight.grad)


def test_an_error_unpatches_torch_and_leaves_a_partial_dump(tmp_path):
    before = patched_places()
    with pytest.raises(KeyError), record(model := mlp(), to=tmp_path):
        train(model, 2)
        loss_of(model)
        raise KeyError
    assert patched_places() == before
    dump = DumpAnalyzer(tmp_path)
    assert dump.get_iterations() == [0, 1]
    assert dump.partial


def test_a_folder_that_is_not_a_dump_is_left_alone(tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    before = patched_places()
    with pytest.raises(ModelHealthError, match="not a dump"), record(model := mlp(), to=tmp_path):
        train(model)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]
    assert patched_places() == before


def test_health_waits_for_the_end_and_needs_a_step():
    with record(model := mlp()) as run:
        loss_of(model).backward()
        with pytest.raises(ModelHealthError, match="not over"):
            run.health  # noqa: B018
    with pytest.raises(ModelHealthError, match=r"never optimizer\.step"):
        run.health  # noqa: B018


def test_a_long_recording_streams_in_constant_memory(tmp_path):
    def live_objects():
        gc.collect()
        return len(gc.get_objects())

    with record(model := mlp(), to=tmp_path, keep="2") as run:
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        train(model, 50, optimizer)
        before = live_objects()
        tracemalloc.start()
        train(model, 400, optimizer)
        assert live_objects() - before < 100
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < 400 * 500  # a step's statistics alone take over 2,000 bytes
    assert len(run.dump.get_iterations()) == 450
