"""Copied to a folder on PYTHONPATH as sitecustomize.py, so every Python of a command runs it.

That Python may be of any version, and most such processes never train. So this only guards
files until torch is imported, and keeps to syntax that old versions read.
"""

import importlib.util
import os
import runpy
import sys
from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))
IS_TOO_OLD = sys.version_info[:2] < (3, 10)


def guard_files() -> None:
    from contextlib import ExitStack
    from pathlib import Path

    from pytest_modelhealth.run.sandbox.audit import audit
    from pytest_modelhealth.run.sandbox.journal import Journal

    audit(Journal(Path(FOLDER).parent), ExitStack())


def start_recording(torch: Any) -> None:
    if IS_TOO_OLD:
        sys.exit("pytest-modelhealth can record only Python 3.10 and later.")
    from pytest_modelhealth.run.command.child import start

    start(os.path.dirname(FOLDER))


def run_hidden_sitecustomize() -> None:
    """This file hides the environment's own."""
    from importlib.machinery import PathFinder

    others = [entry for entry in sys.path if not os.path.exists(os.path.join(entry, ".injected"))]
    spec = PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if not IS_TOO_OLD:
        guard_files()
    imports = os.path.join(FOLDER, "pytest_modelhealth", "run", "sandbox", "imports.py")
    runpy.run_path(imports)["AfterImport"]("torch", start_recording).__enter__()
    run_hidden_sitecustomize()
