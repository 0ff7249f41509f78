"""Copied to a folder on PYTHONPATH as sitecustomize.py, so that every Python of the base runs it.

However the project is installed, an import that would load HEAD's file loads the base's instead.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

FOLDER = os.path.dirname(os.path.abspath(__file__))
PLUGIN = "pytest_modelhealth"


def redirected(path: str, redirects: Sequence[Sequence[str]]) -> str:
    real = os.path.realpath(path)
    for here, there in redirects:
        if here == real or real.startswith(here + os.sep):
            return path if here == there else there + real[len(here) :]
    return path


class Finder:
    """Asks the other finders, such as that of an editable install, and corrects their answer."""

    def __init__(self, redirects: Sequence[Sequence[str]], plugin: str) -> None:
        self._redirects, self._plugin = redirects, plugin
        self._asking: set[str] = set()  # another finder may ask all others too

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] == PLUGIN:  # both sides are measured by the same code
            return PathFinder.find_spec(name, path or [self._plugin])
        if name in self._asking:
            return None
        self._asking.add(name)
        try:
            finders = [one for one in sys.meta_path if hasattr(one, "find_spec")]
            spec = next(filter(None, (one.find_spec(name, path, target) for one in finders)), None)
        finally:
            self._asking.discard(name)
        return spec and self._corrected(spec)

    def _corrected(self, spec: ModuleSpec) -> ModuleSpec | None:
        if not (spec.has_location and spec.origin):
            folders = list(spec.submodule_search_locations or ())
            if (moved := [redirected(one, self._redirects) for one in folders]) != folders:
                spec.submodule_search_locations = moved
            return spec
        origin = redirected(spec.origin, self._redirects)
        if origin != spec.origin and os.path.exists(origin):
            return spec_from_file_location(spec.name, origin)
        if origin != spec.origin and origin.endswith(".py"):
            raise ModuleNotFoundError(f"No module named {spec.name!r}", name=spec.name)
        return spec


def start() -> None:
    with open(os.path.join(FOLDER, "settings.json")) as file:
        finder = Finder(**(settings := json.load(file)))
    sys.path[:] = [redirected(entry, settings["redirects"]) for entry in sys.path]
    sys.meta_path.insert(0, finder)
    # This file hides the environment's own.
    spec = PathFinder.find_spec("sitecustomize", sys.path[sys.path.index(FOLDER) + 1 :])
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    start()
