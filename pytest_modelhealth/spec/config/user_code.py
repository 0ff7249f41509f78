"""Making the user's code importable for a run, without letting it leak into the next."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.spec.config.source import shown

# Each folder's modules between runs. Importing them again would repeat their registrations.
_shelved: dict[Path, dict[str, ModuleType]] = {}


@contextmanager
def importable(user_dir: str | os.PathLike[str] | None, root: Path) -> Iterator[None]:
    """Imports look in `user_dir` first and in `root` last.

    A `user_dir` that is a package is also imported by its name, so that its registrations run.
    """
    with ExitStack() as stack:
        stack.enter_context(_on_path(root.resolve(), first=()))
        if user_dir is not None:
            folder = existing_folder(user_dir, root)
            is_package = (folder / "__init__.py").is_file() and folder.name.isidentifier()
            if is_package:
                stack.enter_context(_on_path(folder.parent, first=[folder.name]))
            stack.enter_context(_on_path(folder, first=_names_in(folder)))
            if is_package:
                import_module(folder.name)
        yield


def existing_folder(user_dir: str | os.PathLike[str], root: Path) -> Path:
    folder = root / os.path.expanduser(user_dir)
    if not os.path.isdir(folder):
        raise ModelHealthError(
            f"user_dir {shown(folder, root)!r} is not a folder. Relative paths start at {root}."
        )
    return folder.resolve()


@contextmanager
def _on_path(folder: Path, first: Iterable[str]) -> Iterator[None]:
    """Put the folder on the path: at its head if any names in it must win, else at its end."""
    entry, first = str(folder), list(first)
    sys.path_importer_cache.pop(entry, None)  # its listing may predate a file just written
    hidden = _take([name for name in first if _is_rival(name, folder)])
    position = 0 if first else len(sys.path)
    sys.path.insert(position, entry)
    before = list(sys.modules)
    _restore(folder)
    try:
        yield
    finally:
        added = () if list(sys.modules) == before else sys.modules.keys() - before
        new = [name for name in added if "." not in name]
        own = {name: _places(_spec_of(name)) for name in new if _comes_from(name, folder)}
        _remove_from_path(entry, last=not first)
        # What imports from the same place without this entry is the process's, and stays.
        leaving = [name for name in own if name in hidden or _found_at(name) != own[name]]
        _shelved.setdefault(folder, {}).update(_take(leaving))
        sys.modules.update(hidden)


def _restore(folder: Path) -> None:
    shelf = _shelved.get(folder, {})
    free = {name for name in shelf if "." not in name and name not in sys.modules}
    for name in [name for name in shelf if name.partition(".")[0] in free]:
        sys.modules[name] = shelf.pop(name)


def _remove_from_path(entry: str, *, last: bool) -> None:
    positions = [index for index, other in enumerate(sys.path) if other == entry]
    if positions:
        del sys.path[positions[-1 if last else 0]]


def _names_in(folder: Path) -> list[str]:
    names = (name.removesuffix(".py") for name in os.listdir(folder))
    return [name for name in names if name.isidentifier() and not name.startswith("__")]


def _is_rival(name: str, folder: Path) -> bool:
    """Whether other code of the user's is loaded under a name that this folder also has."""
    if name not in sys.modules or name in sys.stdlib_module_names or _comes_from(name, folder):
        return False
    places, ours = _places(_spec_of(name)), PathFinder.find_spec(name, [str(folder)])
    installed = any({"site-packages", "dist-packages"} & set(place.parts) for place in places)
    return bool(places) and not installed and ours is not None and ours.has_location


def _comes_from(name: str, folder: Path) -> bool:
    return any(place.parent == folder for place in _places(_spec_of(name)))


def _spec_of(name: str) -> ModuleSpec | None:
    return getattr(sys.modules.get(name), "__spec__", None)


def _places(spec: ModuleSpec | None) -> list[Path]:
    """A package's folders, or a module's file."""
    if spec is None:
        return []
    file = [spec.origin] if spec.has_location and spec.origin else []
    return [Path(place).resolve() for place in spec.submodule_search_locations or file]


def _found_at(name: str) -> list[Path]:
    """Where a fresh import of a loaded module would find it."""
    module = sys.modules.pop(name)
    try:
        with suppress(ImportError, ValueError):
            return _places(find_spec(name))
        return []
    finally:
        sys.modules[name] = module


def _take(tops: list[str]) -> dict[str, ModuleType]:
    """Remove these top-level modules, with their submodules, from the loaded ones."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] in tops] if tops else []
    return {name: sys.modules.pop(name) for name in names}
