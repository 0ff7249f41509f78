"""Compiled code stays compiled, and steps that tell nobody are still recorded."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.nn import functional as F

from pytest_modelhealth import examine, record
from tests.support.loops import batch, loss_of, mlp, named, patched_places, train, values


class Net(nn.Module):
    def __init__(self, bias=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.2))
        self.head = nn.Linear(32, 4)
        nn.init.constant_(self.body[0].bias, bias)

    def forward(self, x):
        return self.head(self.body(x))


class Descent(torch.optim.Optimizer):
    """It compiles with no graph break, and changes no version counter."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(0.1 * parameter.grad)


def stepper(form, model, compiled):
    """One step of training, with one part of it compiled."""
    optimizer = (Descent if form == "own optimizer" else torch.optim.Adam)(model.parameters())
    forward, criterion, update = model, F.cross_entropy, optimizer.step
    if form == "model":
        forward = compiled(model, fullgraph=True)
    elif form == "in place":
        model.compile(**compiled.keywords)
    elif form == "part":
        model.body = compiled(model.body)
    elif form == "forward":
        model.forward = compiled(model.forward)
    elif form == "loss":
        criterion = compiled(lambda output, y: F.cross_entropy(output, y))
    elif form.endswith("optimizer"):
        update = compiled(lambda: optimizer.step())

    def step(x, y):
        loss = criterion(forward(x), y)
        loss.backward()
        update()
        optimizer.zero_grad()
        return loss

    return compiled(step) if form == "step" else step


def compiled_run(form, context, model, *, warm=False):
    graphs, runs = [], []

    def backend(graph, examples):
        graphs.append(len(graph.graph.nodes))
        return lambda *inputs: (runs.append(1), graph(*inputs))[1]

    torch.compiler.reset()
    counters.clear()
    compiled = partial(torch.compile, backend=backend)
    step = warm and stepper(form, model, compiled)
    losses = [step(*batch()).item() for _ in range(2 * warm)]
    with context as run:
        step = step or stepper(form, model, compiled)
        losses = [step(*batch(seed=seed)).item() for seed in range(3)]
    step(*batch())
    compiler = graphs, len(runs), sum(counters["graph_break"].values()), dict(counters["frames"])
    return run, losses, compiler, [one.tolist() for one in model.parameters()]


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    "form", ["model", "in place", "part", "forward", "loss", "optimizer", "own optimizer", "step"]
)
def test_the_compiler_does_the_same_as_with_no_recording(form, warm):
    _, *plain = compiled_run(form, nullcontext(), Net(), warm=warm)
    before, model = patched_places(), Net()
    run, *recorded = compiled_run(form, record(model), model, warm=warm)
    assert recorded == plain
    assert patched_places() == before
    assert values(run.health.loss) == pytest.approx(plain[0])
    assert run.health.grad_norm() > 0
    assert run.health.update_ratio() > 0
    run.health.assert_healthy()


@pytest.mark.parametrize("form", ["model", "in place", "part", "forward", "loss", "optimizer"])
def test_a_fault_in_compiled_code_is_found(form):
    run, *_ = compiled_run(form, record(), Net(bias=-50.0))
    assert named(run.health)[0] == ("dead-units", "body.1")


def test_what_a_compiled_step_hides_is_skipped():
    run, *_ = compiled_run("step", record(), Net())
    assert {"dead-units", "loss-misuse", "batch-mixing"} <= set(run.health.skipped)
    run, *_ = compiled_run("loss", record(), Net())
    assert "loss-misuse" in run.health.skipped
    assert "dead-units" not in run.health.skipped


@pytest.mark.parametrize("form", ["model", "optimizer", "step"])
def test_train_stops_compiled_code_and_gives_the_eager_numbers(form):
    def main(form):
        step = stepper(form, mlp(), partial(torch.compile, backend="aot_eager"))
        while True:
            step(*batch())

    torch.compiler.reset()
    before = patched_places()
    eager, compiled = examine(train=lambda: main("")), examine(train=lambda: main(form))
    assert patched_places() == before
    compiled.assert_healthy()
    for name in ("grad_norm", "update_ratio", *["activation_rms"] * (form != "step")):
        wanted = values(getattr(eager, name)())
        assert values(getattr(compiled, name)()) == pytest.approx(wanted, rel=1e-3)


def test_an_error_in_compiled_code_leaves_nothing_installed():
    before, model = patched_places(), torch.compile(mlp(), backend="eager")
    with pytest.raises(RuntimeError), record(model):
        train(model, 1)
        model(torch.zeros(3, 5))
    assert patched_places() == before


def step_in_backward(model, steps=3):
    optimizers = {one: torch.optim.Adam([one]) for one in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)
    for seed in range(steps):
        loss_of(model, seed).backward()


def test_optimizers_that_step_inside_backward_count_as_one():
    before = patched_places()
    with record(usual := mlp()) as wanted:
        train(usual)
    with record(model := mlp()) as run:
        step_in_backward(model)
    stopped = examine(train=lambda: step_in_backward(mlp(), 1000))
    assert patched_places() == before
    assert all(map(torch.equal, model.parameters(), usual.parameters()))
    for health in (run.health, stopped):
        health.assert_healthy()
        assert set(health.skipped) - {"wrong-mode"} == set(wanted.health.skipped)
        assert values(health.loss) == values(wanted.health.loss)
        assert values(health.grad_norm()) == values(wanted.health.grad_norm())
        assert values(health.update_ratio()) == values(wanted.health.update_ratio())


def test_a_probe_steps_no_optimizer_inside_backward():
    def trained(context):
        model = Net()
        model.unused = nn.Linear(4, 4)
        with context(model) as run:
            step_in_backward(model)
        return run, [one.tolist() for one in model.parameters()]

    run, weights = trained(record)
    assert weights == trained(nullcontext)[1]
    assert named(run.health) == [("no-gradient", "unused")]
