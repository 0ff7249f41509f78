import json
import re
import subprocess
import sys

import pytest
import yaml

from pytest_modelhealth.cli import main
from tests.support import buggy
from tests.support.paths import ROOT

STACKS = ROOT / "examples" / "stacks"


@pytest.fixture
def debug(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")
    buggy.write(tmp_path)

    def run(*arguments):
        status = main(["debug", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


def stage(output, number):
    return re.search(rf"(?s)STEP {number} .*?\n\n", output)[0]


@pytest.mark.parametrize(
    ("library", "config", "more"),
    [
        ("hydra", "hydra/conf/config.yaml", []),
        (
            "lightning",
            "lightning/config.yaml",
            ["--inputs", "synthetic.normal(8, 16)", "--targets", "synthetic.labels(8, classes=10)"],
        ),
        (
            "transformers",
            "huggingface/llama",
            [
                "hidden_size=32",
                "intermediate_size=64",
                "num_hidden_layers=1",
                "vocab_size=99",
                "num_attention_heads=2",
                "num_key_value_heads=2",
            ],
        ),
        ("basicts", "basicts/old_style_config.py", []),
        ("spacy", "spacy/config.cfg", ["ner", "--components.tok2vec.model.encode.depth", "1"]),
    ],
)
def test_every_kind_of_config_shows_all_stages(debug, library, config, more):
    pytest.importorskip(library)
    flags = "-DIM", "-PAR", "-GRAD", "-ATTR", "-P0", "-P1", "-P2", "-P3"
    user_dir = STACKS / config.partition("/")[0]
    status, output = debug(STACKS / config, *flags, *more, "--user-dir", user_dir)
    assert status == 0, output
    assert re.findall(r"STEP (\d)", output) == ["0", "1", "2", "3"]
    assert re.search(r"grad \w+: \(.*norm (?!0\n)", stage(output, 2))
    assert output.endswith("No findings.\n")
    assert max(map(len, output.splitlines())) <= 80


def test_weights_really_move_and_only_chosen_layers_show(debug):
    arguments = "net.yaml", "model.breaks=false", "--layers", "4,blocks.2.parts.0", "--parameters"
    status, output = debug(*arguments, "--print-step1", "--print-step2", "-s", "3", "-g", "-1")
    before, after = (re.findall(r"param weight: .*", stage(output, number)) for number in (1, 2))
    assert status == 0
    assert re.findall(r"Layer \d+: (\S+)", stage(output, 1)) == [
        "blocks.0.parts.0",
        "blocks.2.parts.0",
    ]
    assert len(before) == 2
    assert not set(before) & set(after)
    assert "seed 3" in output


def test_thinc_parameters_are_unset_before_initialisation(debug):
    pytest.importorskip("spacy")
    config = STACKS / "spacy" / "config.cfg"
    _, output = debug(config, "--component=tagger", "-l", "softmax", "-DIM", "-PAR", "-P0", "-P1")
    assert "dim nO: None\n  dim nI: 96\n  param W: None" in stage(output, 0)
    assert "param W: (3, 96) [0 0 0 0 0]" in stage(output, 1)


def test_findings_end_the_output_and_set_the_status(debug):
    status, output = debug("net.yaml")
    assert status == 1
    assert "nonfinite in blocks.1" in output


def test_options_are_spelled_as_in_the_marker(debug):
    status, output = debug(
        "net.yaml",
        *("--inputs", "synthetic.normal(5, 8)", "--steps", "2", "--clip_norm", "1", "-P3"),
        *("--optimizer", "{_target_: torch.optim.SGD, lr: 0.1}", "--checks", "nonfinite"),
        *("--allow", "Allow('nonfinite', reason='known')"),
        *("--loss", "torch.nn.functional.l1_loss", "--targets", "synthetic.normal(5, 8)"),
    )
    assert status == 0, output
    assert "prediction: (5, 8)" in output
    assert "2 steps" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.yaml"], "does not exist"),
        (["net.yaml", "--layers", "99"], "Positions run from 0 to 16"),
        (["net.yaml", "--layers", "block"], "Did you mean 'blocks'"),
        (["net.yaml", "--steps", "0"], "steps must be"),
        (["net.yaml", "--inputs", "print(1)"], "not one of the plugin's public names"),
        (["net.yaml", "--break-at", "nothing"], "matches no layer"),
        (["net.yaml", "--inputs", "synthetic.normal(2, 3)"], "x = part(x)"),
    ],
)
def test_bad_input_exits_with_2(debug, arguments, message):
    status, output = debug(*arguments)
    assert status == 2
    assert message in output
    assert "pytest_modelhealth/" not in output


def test_help_imports_no_framework():
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "pytest_modelhealth.cli",
        "debug",
        "--help",
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--print-step3" in result.stdout
    assert not re.search(r"\| +(torch|numpy|thinc)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize("conftests", [[], ["tests/conftest"], ["conftest", "tests/conftest"]])
def test_the_first_test_imports_from_the_root_and_from_src(pytester, conftests):
    pytester.makepyfile(**dict.fromkeys(["flat_model", "src/nested/model", *conftests], ""))
    assert main(["init"]) == 0
    test = pytester.path / "tests/test_model_health.py"
    imports = "import flat_model, nested.model\nfrom torch"
    test.write_text(test.read_text().replace("from torch", imports))
    pytester.runpytest_inprocess().assert_outcomes(passed=1)


def test_init_writes_a_project_that_passes_and_overwrites_nothing(pytester, capsys):
    assert main(["init"]) == 0
    pytester.runpytest("--modelhealth", "-m", "model_health").assert_outcomes(passed=1)
    launch = pytester.path / ".vscode" / "launch.json"
    assert [one["justMyCode"] for one in json.loads(launch.read_text())["configurations"]] == [
        False,
        False,
    ]
    workflow = pytester.path / ".github" / "workflows" / "modelhealth.yml"
    steps = yaml.safe_load(workflow.read_text())["jobs"]["modelhealth"]["steps"]
    assert "pytest --modelhealth" in steps[-1]["run"]
    assert "install pytest-modelhealth" not in workflow.read_text()  # that name is not ours on PyPI
    launch.write_text("mine")
    workflow.unlink()
    assert main(["init"]) == 0
    assert (launch.read_text(), workflow.exists()) == ("mine", True)
    assert "launch.json: it already exists" in capsys.readouterr().out
