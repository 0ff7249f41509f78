"""`modelhealth init`."""

from __future__ import annotations

import argparse
import os
from collections.abc import Container, Iterator
from importlib.resources import files
from pathlib import Path

from pytest_modelhealth.files import write_atomically
from pytest_modelhealth.spec.config.formats import parse, read_text

HELP = "Write a first test, a GitHub Actions workflow and a VS Code launch.json."
_TEST = "tests/test_model_health.py"
_WORKFLOW = ".github/workflows/modelhealth.yml"
_PIP = "python -m pip install"
_FOR_TESTS = ("test", "tests", "testing", "dev")  # the usual names of an extra or a group
_DEPENDENCIES = (
    "python -c \"import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))"
    f"['project'].get('dependencies', []), sep=chr(10))\" | {_PIP} -r /dev/stdin"
)
_TEMPLATES = {
    _TEST: "first_test.txt",
    _WORKFLOW: "workflow.yml",
    ".vscode/launch.json": "launch.json",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", nargs="?", default=".", help="the project's root (default: here)"
    )


def run(arguments: argparse.Namespace) -> int:
    root = Path(arguments.folder)
    texts = {name: _template(template) for name, template in _TEMPLATES.items()}
    commands = "".join(f"          {line}\n" for line in _installing(root))
    texts[_WORKFLOW] = texts[_WORKFLOW].replace("          # INSTALL\n", commands)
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


def _installing(root: Path) -> Iterator[str]:
    """The commands that install the project and what its tests need."""
    for name in _FOR_TESTS:
        for file in (f"requirements-{name}", f"{name}-requirements", f"requirements/{name}"):
            if (root / f"{file}.txt").is_file():
                yield f"{_PIP} -r {file}.txt"
    path = root / "pyproject.toml"
    settings = parse(read_text(path, path.name), ".toml", path.name) if path.is_file() else {}
    if group := _for_tests(settings.get("dependency-groups", ())):
        yield f"{_PIP} --upgrade pip && {_PIP} --group {group}"
    # pip refuses to guess the package of a project that is scripts side by side.
    has_scripts = any(one.name != "conftest.py" for one in root.glob("*.py"))
    is_package = "project" in settings and ((root / "src").is_dir() or not has_scripts)
    if is_package or "build-system" in settings or (root / "setup.py").is_file():
        extra = _for_tests(settings.get("project", {}).get("optional-dependencies", ()))
        yield f'{_PIP} -e ".[{extra}]"' if extra else f"{_PIP} -e ."
    elif "project" in settings:
        yield _DEPENDENCIES


def _for_tests(names: Container[str]) -> str | None:
    return next((name for name in _FOR_TESTS if name in names), None)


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
