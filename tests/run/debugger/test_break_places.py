"""Where the flags stop, as seen by a breakpoint hook of the test's own."""

import sys
from types import SimpleNamespace

import pytest
import torch

from pytest_modelhealth import examine, synthetic
from tests.support import buggy


@pytest.fixture
def stops(monkeypatch):
    seen = []

    def hook():
        frame = sys._getframe(1)
        stop = SimpleNamespace(function=frame.f_code.co_name, file=frame.f_code.co_filename)
        stop.locals = dict(frame.f_locals)
        seen.append(stop)

    monkeypatch.setattr(sys, "breakpointhook", hook)
    return seen


def run(pytester, flag, *arguments):
    buggy.write(pytester.path, *arguments)
    return pytester.runpytest(flag)


def test_it_stops_once_in_the_guilty_instance_at_the_failing_step(pytester, stops):
    result = run(pytester, "--modelhealth-break")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["Stopping for blocks.1 at step 1: nonfinite*"])
    [stop] = stops
    assert stop.locals["self"].number == 1
    assert (stop.locals["gap"] == -1).all()


def test_the_tensors_are_those_of_the_recorded_run(pytester, stops):
    buggy.write(pytester.path, "model=Net, inputs=synthetic.normal(4, 8), seed=7")
    pytester.runpytest("--modelhealth-break-at=blocks.1")
    health = examine("net.yaml", inputs=synthetic.normal(4, 8), seed=7, keep="blocks.1")
    [tensor] = health.dump.select_tensors("blocks.1:input", iterations=[1])
    assert torch.equal(stops[0].locals["x"], torch.from_numpy(tensor.value()))
    assert "skip" not in stops[0].locals


def test_a_stock_layer_stops_in_the_pass_of_the_loop_that_calls_it(pytester, stops):
    result = run(pytester, "--modelhealth-break-at=*.2.parts.1", "model=lambda: Net(False)")
    result.assert_outcomes(passed=1)
    [stop] = stops
    assert (stop.locals["self"].number, stop.locals["index"]) == (2, 1)


def test_a_model_of_stock_layers_stops_in_torchs_forward(pytester, stops):
    run(
        pytester,
        "--modelhealth-break-at=1",
        "model=lambda: nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2))",
    )
    [stop] = stops
    assert stop.locals["input"].shape[-1] == 6


def test_a_healthy_model_never_stops(pytester, stops):
    run(pytester, "--modelhealth-break", "model=lambda: Net(False)").assert_outcomes(passed=1)
    assert stops == []


def test_a_glob_that_matches_nothing_is_an_error(pytester, stops):
    result = run(pytester, "--modelhealth-break-at=block.1")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E*'block.1' matches no layer. Did you mean 'blocks.1'*"])


def test_xdist_is_refused(pytester):
    pytest.importorskip("xdist")
    result = pytester.runpytest("-n2", "--modelhealth-break")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*cannot stop in an xdist worker*"])


OWN = """
def build(body):
    class Local(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 2)

        @torch.enable_grad()
        def forward(self, x):
            hidden = self.first(x)
            if body == "raise":
                return self.last(hidden[:, :3])
            elif body == "drop":
                hidden = nn.functional.dropout(hidden, 0.5)
            return self.last(hidden)
    return Local()

def train():
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for _ in range(9):
        optimizer.zero_grad()
        net(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
"""


def test_a_model_that_raises_still_stops_in_the_named_layer(pytester, stops):
    options = "model=lambda: build('raise'), inputs=torch.randn(4, 8)"
    result = run(pytester, "--modelhealth-break-at=last", options, OWN)
    result.stdout.fnmatch_lines(["*RuntimeError*shapes cannot be multiplied*"])
    [stop] = stops
    assert stop.locals["hidden"].shape == (4, 8)


def test_a_fault_of_eval_mode_stops_in_eval_mode(pytester, stops, monkeypatch):
    modes = []
    monkeypatch.setattr(
        sys, "breakpointhook", lambda: modes.append(sys._getframe(1).f_locals["self"].training)
    )
    run(pytester, "--modelhealth-break", "model=lambda: build('drop')", OWN)
    assert modes == [False]


def test_a_misused_loss_stops_in_the_users_lambda(pytester, stops):
    loss = "lambda scores, wanted: nn.functional.cross_entropy(scores.softmax(-1), wanted)"
    options = f"model=lambda: Net(False), targets=synthetic.labels(8, classes=8), loss={loss}"
    run(pytester, "--modelhealth-break", options).assert_outcomes(failed=1)
    [stop] = stops
    assert set(stop.locals) == {"scores", "wanted"}


def test_a_training_function_is_repeated(pytester, stops):
    run(pytester, "--modelhealth-break", "train=train", OWN).assert_outcomes(failed=1)
    [stop] = stops
    assert (stop.locals["gap"] == -1).all()


def test_a_thinc_layer_stops_in_its_forward_function(pytester, stops):
    pytest.importorskip("thinc.api")
    more = """
from thinc.api import Model, Relu, Softmax, chain

def log_forward(model, X, is_train):
    return model.ops.xp.log(X - 1), lambda dY: dY
"""
    options = "model=lambda: chain(Relu(5, 8), Model('log', log_forward), Softmax(2))"
    run(pytester, "--modelhealth-break", options, more).assert_outcomes(failed=1)
    [stop] = stops
    assert (stop.function, stop.locals["X"].shape[1]) == ("log_forward", 5)
