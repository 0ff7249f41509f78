"""Copied to a folder on PYTHONPATH as sitecustomize.py, so every Python of a command runs it.

That Python may be of any version, and most such processes never train. So this does nothing until
torch is imported, and keeps to syntax that old versions read.
"""

import importlib.util
import os
import sys
from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))


class AfterTorch:
    """A finder and loader that leaves the work to the real ones, and then starts the recorder."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self not in sys.meta_path:
            return None
        # Libraries ask whether torch is installed without importing it, so stay for the next time.
        sys.meta_path.remove(self)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)
        if spec is not None and spec.loader is not None:
            self.follow(spec.loader)
        return spec

    def follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: Any) -> None:
            del loader.exec_module
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                start_recording()

        loader.exec_module = exec_module


def start_recording() -> None:
    if sys.version_info[:2] < (3, 10):  # noqa: UP036
        sys.exit("pytest-modelhealth can record only Python 3.10 and later.")
    from pytest_modelhealth.exam.command.child import start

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
    sys.meta_path.insert(0, AfterTorch())
    if "torch" in sys.modules:  # a .pth file has imported it
        start_recording()
    run_hidden_sitecustomize()
