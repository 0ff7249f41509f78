"""`modelhealth init`."""

from __future__ import annotations

import argparse
import os
from importlib.resources import files
from pathlib import Path

from pytest_modelhealth.files import write_atomically

HELP = "Write a first test, a GitHub Actions workflow and a VS Code launch.json."
_TEMPLATES = {
    "tests/test_model_health.py": "first_test.txt",
    ".github/workflows/modelhealth.yml": "workflow.yml",
    ".vscode/launch.json": "launch.json",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", nargs="?", default=".", help="the project's root (default: here)"
    )


def run(arguments: argparse.Namespace) -> int:
    for name, template in _TEMPLATES.items():
        path = Path(arguments.folder, name)
        if os.path.lexists(path):
            print(f"Kept {path}: it already exists.")
        else:
            write_atomically(path, (files(__package__) / "templates" / template).read_text("utf-8"))
            print(f"Wrote {path}")
    print("Next: run pytest --modelhealth, then put your own model in the test.")
    print("For the workflow, add 'pytest-modelhealth @ git+URL' to your requirements.txt.")
    return 0
