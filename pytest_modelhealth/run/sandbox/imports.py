"""Acts on a module as soon as it is imported. Any Python of a command may run this, however old."""

import importlib.util
import sys
from typing import Any


class AfterImport:
    """A finder that leaves the work to the real ones, and then calls `action(module)` once."""

    def __init__(self, name: str, action: Any) -> None:
        self._name, self._action = name, action
        self._is_searching = False

    def __enter__(self) -> None:
        if sys.modules.get(self._name):
            self._action(sys.modules[self._name])
        else:
            sys.meta_path.insert(0, self)

    def __exit__(self, *error: object) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or self._is_searching:
            return None
        # Libraries ask whether a module is installed without importing it, so stay for next time.
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: Any) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            if self in sys.meta_path:
                self.__exit__()
                self._action(module)

        loader.exec_module = exec_module
