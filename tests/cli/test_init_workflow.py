import pytest
import yaml

from pytest_modelhealth.cli import main

PROJECT = '[project]\nname = "lab"\nversion = "1"\ndependencies = ["einops"]\n'


def steps_for(root, files):
    for name, text in files.items():
        (root / name).write_text(text)
    assert main(["init", str(root)]) == 0
    workflow = yaml.safe_load((root / ".github/workflows/modelhealth.yml").read_text())
    return workflow["jobs"]["modelhealth"]["steps"]


def test_the_workflow_has_the_history_and_gates_against_the_target_branch(tmp_path):
    checkout, *_, gate = steps_for(tmp_path, {})
    assert checkout["with"] == {"fetch-depth": 0}
    assert gate["run"].endswith('--modelhealth-against="origin/$GITHUB_BASE_REF"')


@pytest.mark.parametrize(
    ("files", "endings"),
    [
        ({"pyproject.toml": "[tool.ruff]", "requirements-dev.txt": ""}, ["requirements-dev.txt"]),
        ({"setup.py": ""}, ["-e ."]),
        ({"pyproject.toml": "[build-system]\n[tool.poetry]", "train.py": ""}, ["-e ."]),
        ({"pyproject.toml": PROJECT + "optional-dependencies.test = []"}, ['-e ".[test]"']),
        ({"pyproject.toml": PROJECT + "[dependency-groups]\ndev = []"}, ["--group dev", "-e ."]),
        ({"pyproject.toml": PROJECT, "train.py": "", "model.py": ""}, ["-r /dev/stdin"]),
    ],
)
def test_the_workflow_installs_what_the_project_has(tmp_path, files, endings):
    requirements, *commands, _, _ = steps_for(tmp_path, files)[2]["run"].splitlines()
    assert "-r requirements.txt" in requirements
    assert all(line.endswith(end) for line, end in zip(commands, endings, strict=True))
