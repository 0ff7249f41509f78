"""`modelhealth init`."""

from __future__ import annotations

import argparse
import os
from importlib.resources import files
from pathlib import Path

from pytest_modelhealth.files import write_atomically

HELP = "Write a first test, a GitHub Actions workflow and a VS Code launch.json."
_TEST = "tests/test_model_health.py"
_TEMPLATES = {
    _TEST: "first_test.txt",
    ".github/workflows/modelhealth.yml": "workflow.yml",
    ".vscode/launch.json": "launch.json",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", nargs="?", default=".", help="the project's root (default: here)"
    )


def run(arguments: argparse.Namespace) -> int:
    root = Path(arguments.folder)
    texts = {name: _template(template) for name, template in _TEMPLATES.items()}
    if not os.path.lexists(root / _TEST):
        texts |= _importing_the_project(root, texts[_TEST])
    for name, text in texts.items():
        if os.path.lexists(path := root / name):
            print(f"Kept {path}: it already exists.")
        else:
            write_atomically(path, text)
            print(f"Wrote {path}")
    print("Next: run pytest --modelhealth, then put your own model in the test.")
    print("For the workflow, add 'pytest-modelhealth @ git+URL' to your requirements.txt.")
    return 0


def _importing_the_project(root: Path, test: str) -> dict[str, str]:
    """Plain `pytest` puts only the test's own folder on the path, and the model is not there."""
    setup = _template("import_path.txt")
    if os.path.lexists(root / "conftest.py"):  # a second, nearer one would take over its name
        heading, _, rest = test.partition("\n\n")
        return {_TEST: f"{heading}\n\n{setup.format(depth=1)}\n{rest}"}
    if os.path.lexists(root / "tests/conftest.py"):
        return {"conftest.py": setup.format(depth=0)}
    return {"tests/conftest.py": setup.format(depth=1)}


def _template(name: str) -> str:
    return (files(__package__) / "templates" / name).read_text("utf-8")
