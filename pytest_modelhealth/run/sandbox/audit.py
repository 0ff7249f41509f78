"""Tells a journal what this Python process is about to do to files."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial, wraps
from operator import attrgetter
from typing import Any

from pytest_modelhealth.run.sandbox.imports import AfterImport
from pytest_modelhealth.run.sandbox.journal import Journal

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
# Where each audit event has the path that it changes, and that path's `dir_fd`.
_EVENTS: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.truncate": [(0, None)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "shutil.rmtree": [(0, None)],
    "os.mkdir": [(0, 2)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
    "tempfile.mkdtemp": [(0, None)],
    "tempfile.mkstemp": [(0, None)],
}
# Writers in C++ or Rust raise no event. Each of these takes the path as its second argument.
_NATIVE_WRITERS = [
    ("torch", "_C.PyTorchFileWriter.__init__"),
    ("torch", "_C.ScriptModule.save"),
    ("torch", "_C.ScriptFunction.save"),
    ("safetensors.torch", "serialize_file"),
    ("safetensors.numpy", "serialize_file"),
    ("tokenizers", "Tokenizer.save"),
    ("h5py", "File.__init__"),
]
_H5PY_MODES = {"r": os.O_RDONLY, "r+": os.O_RDWR, "a": os.O_APPEND}
_journals: list[Journal] = []


def audit(journal: Journal, stack: ExitStack) -> None:
    """From now until the stack is closed."""
    _add_hook()
    for module, name in _NATIVE_WRITERS:
        stack.enter_context(AfterImport(module, partial(_wrap, stack, journal, name)))
    _journals.append(journal)
    stack.callback(stop_auditing, journal)


def stop_auditing(journal: Journal) -> None:
    _journals[:] = [one for one in _journals if one is not journal]


@cache
def _add_hook() -> None:
    sys.addaudithook(_on_event)  # it cannot be removed


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _journals or event not in _EVENTS or (event == "open" and not arguments[2] & _WRITES):
        return
    for place, folder in _EVENTS[event]:
        # rmtree works relative to descriptors, but has announced its whole tree by then.
        if not _is_path(arguments[place]) or (folder and arguments[folder] != -1):
            continue
        name = os.fsdecode(arguments[place])
        for journal in _journals:
            if event in ("open", "os.truncate"):
                journal.before_open(name, arguments[2] if event == "open" else os.O_TRUNC)
            elif event in ("os.mkdir", "os.link", "os.symlink"):
                journal.before_create(name)
            elif event.startswith("tempfile"):
                journal.before_temporary(name)
            else:
                journal.before_remove(name, tree=event in ("os.rename", "shutil.rmtree"))


def _is_path(value: object) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def _wrap(stack: ExitStack, journal: Journal, name: str, module: Any) -> None:
    path, _, attribute = name.rpartition(".")
    owner = attrgetter(path)(module) if path else module
    write: Callable[..., Any] = getattr(owner, attribute)

    @wraps(write)
    def announced(*args: Any, **kwargs: Any) -> Any:
        named = [kwargs[key] for key in ("filename", "path", "name") if key in kwargs]
        flags = os.O_TRUNC
        if module.__name__ == "h5py":
            flags = _H5PY_MODES.get(args[2] if args[2:] else kwargs.get("mode", "r"), flags)
        for target in filter(_is_path, [*args[1:2], *named]):
            journal.before_open(os.fsdecode(target), flags)
        return write(*args, **kwargs)

    stack.callback(setattr, owner, attribute, vars(owner)[attribute])
    setattr(owner, attribute, announced)
