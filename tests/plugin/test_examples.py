import shutil

import pytest

from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def examples(pytester):
    tested_elsewhere = shutil.ignore_patterns("search", "stacks")
    shutil.copytree(EXAMPLES, pytester.path / "examples", ignore=tested_elsewhere)
    pytester.makeini("[pytest]")
    return pytester


def test_the_examples_pass(examples):
    result = examples.runpytest("--modelhealth", "examples")
    assert result.ret == pytest.ExitCode.OK
    result.stdout.fnmatch_lines(["PASSED examples/tagger.*", "PASSED examples/test_gpt.py*"])


def test_the_broken_example_shows_which_blocks_lost_their_gradient(examples):
    result = examples.runpytest("examples/broken_gpt.py")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E*- blocks.0 *", "E*- blocks.1 *", "E* no-gradient in *"])


def test_the_examples_own_check_and_watchpoint_can_fail(examples):
    (examples.path / "examples/test_loud.py").write_text(
        "import torch\n"
        "from pytest_modelhealth import model_health\n"
        "def loud():\n"
        "    model = torch.nn.Sequential(torch.nn.Linear(8, 1000))\n"
        "    model[0].bias.data[0] = 2e4\n"
        "    return model\n"
        "@model_health(model=loud)\n"
        "def test_loud(): ..."
    )
    output = examples.runpytest("examples/test_loud.py").stdout
    output.fnmatch_lines(["E*its output reaches 20,00*"])
    output.fnmatch_lines(["E*watchpoint in *"])
