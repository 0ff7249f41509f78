import re
import sys

import pytest

from tests.support import project
from tests.support.paths import ROOT

DOCS = ROOT / "docs" / "extending.md"
LOGGER = """
def log(*words):
    with open("events.txt", "a") as file:
        print(*words, file=file)

def pytest_modelhealth_run_start(model, options): log("run_start", options.steps)
def pytest_modelhealth_step_start(model, step): log("step_start", step)
def pytest_modelhealth_step_end(step, loss): log("step_end", step, loss > 0)
def pytest_modelhealth_evaluation_start(model): log("evaluation_start")
def pytest_modelhealth_evaluation_end(prediction): log("evaluation_end", prediction.shape[-1])
def pytest_modelhealth_run_end(health): log("run_end", len(health.findings))
"""
TEST = """
from pytest_modelhealth import model_health
from {} import *

@model_health(model=lambda: {}, steps=2, checks={})
def test_it(): ...
"""


@pytest.mark.parametrize(
    ("library", "model", "checks"),
    [
        ("torch.nn", "Linear(8, 4)", None),
        ("torch.nn", "Linear(8, 4)", []),
        ("thinc.api", "Linear(4, 8)", None),
    ],
)
def test_lifecycle_hooks_come_in_order_and_only_for_their_folder(pytester, library, model, checks):
    pytest.importorskip(library)
    test = TEST.format(library, model, checks)
    pytester.makepyfile(**{"a/conftest": LOGGER, "a/test_a": test, "b/test_b": test})
    pytester.runpytest().assert_outcomes(passed=2)
    assert (pytester.path / "events.txt").read_text().splitlines() == [
        "run_start 2",
        "step_start 0",
        "step_end 0 True",
        "step_start 1",
        "step_end 1 True",
        "evaluation_start",
        "evaluation_end 4",
        "run_end 0",
    ]


def test_a_conftest_serves_examine_and_record_inside_the_tests_of_its_folder(pytester):
    conftest = """
        from pytest_modelhealth import Finding

        def pytest_modelhealth_check(): return [Finding("mine")]
    """
    test = """
        import torch
        from hypothesis import given, settings, strategies
        from pytest_modelhealth import examine, record

        def assert_heard(health):
            assert any(one.kind == "mine" for one in health.findings) == (__name__ == "test_a")

        @settings(max_examples=2, deadline=None)
        @given(strategies.integers(4, 8))
        def test_examine(width):
            assert_heard(examine(lambda: torch.nn.Linear(width, 4)))

        def test_record():
            model = torch.nn.Linear(8, 4)
            with record(model) as recording:
                model(torch.randn(8, 8)).square().mean().backward()
                torch.optim.SGD(model.parameters(), lr=0.1).step()
            assert_heard(recording.health)
    """
    pytester.makepyfile(**{"a/conftest": conftest, "a/test_a": test, "b/test_b": test})
    pytester.runpytest().assert_outcomes(passed=4)


def documented_hooks():
    return "\n".join(re.findall(r"(?s)```python\n(.*?)```", DOCS.read_text()))


def test_the_documented_loader_and_check_work_from_a_conftest(pytester):
    pytester.makeconftest(documented_hooks())
    pytester.makefile(".widths", small="8 16 4", large="8 600 600")
    tests = """
        @model_health(model="small.widths")
        def test_small(health):
            assert health.stat("count", of="weight", layers="0.weight") == 8 * 16

        @model_health(model="large.widths")
        def test_large(): ...
    """
    result = project.run(pytester, tests, "-s")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*step 2: loss *", "E*too-large in 2.weight: it has 360,000*"])


def test_an_installed_package_extends_the_command_line(pytester):
    pytester.makepyfile(their_plugin=documented_hooks())
    metadata = pytester.mkdir("their_plugin-1.0.dist-info")
    (metadata / "METADATA").write_text("Name: their-plugin\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[pytest_modelhealth]\ntheirs = their_plugin\n")
    pytester.makefile(".widths", large="8 600 600")
    result = pytester.run(sys.executable, "-m", "pytest_modelhealth.cli", "debug", "large.widths")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*too-large in 2.weight*"])


@pytest.mark.parametrize(("arguments", "outcome"), [("model", "passed"), ("step", "failed")])
def test_a_fresh_model_is_compared_unless_a_callback_may_alter_the_trained_one(
    pytester, arguments, outcome
):
    pytester.makeconftest(f"def pytest_modelhealth_step_start({arguments}): ...")
    pytester.makepyfile(
        """
        import torch
        from pytest_modelhealth import model_health, synthetic

        class Net(torch.nn.Linear):
            def __init__(self):
                super().__init__(8, 8)
                self.unsaved = torch.randn(8, 8) / 3

            def forward(self, x):
                return super().forward(x @ self.unsaved)

        @model_health(model=Net, inputs=synthetic.normal(16, 8))
        def test_it(): ...
        """
    )
    pytester.runpytest().assert_outcomes(**{outcome: 1})
