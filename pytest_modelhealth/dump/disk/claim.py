"""Makes room for one rank's part in a dump folder, and deletes nothing."""

from __future__ import annotations

import hashlib
import json
import os
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytest_modelhealth.dump.disk import layout
from pytest_modelhealth.dump.disk.layout import Manifest, Part
from pytest_modelhealth.dump.disk.schema import SchemaError, decode
from pytest_modelhealth.dump.records import Header
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.files import DRAFT, cannot_write, draft_beside, write_atomically

EARLIER = "earlier"
_LOCK = "writing.lock"
_own: weakref.WeakValueDictionary[Path, Claim] = weakref.WeakValueDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_own.clear)


class Claim:
    """A new, empty part. `folder` follows it if a later run of this process moves it."""

    def __init__(self, root: Path, part: Part) -> None:
        self.folder = root / layout.part_name(part.rank)
        try:
            _refuse_running(root, part)
            # The manifest comes first: a rank that starts later must find a dump here.
            _write_manifest(root, part)
            if self.folder.is_symlink():
                self.folder.unlink()
            for rank in layout.ranks_in(root):
                _move_away(root / layout.part_name(rank), part)
            draft = draft_beside(self.folder)
            draft.mkdir()
            for name in layout.PART_FILES:
                (draft / name).touch()
            (draft / layout.HEADER).write_bytes(layout.seal({"part": part, "header": Header()}))
            lock = os.open(draft / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
            self._unlock = weakref.finalize(self, os.close, lock)
            if not _lock(lock):
                self._unlock()
            if self.folder.exists():  # it holds only the user's files
                for path in sorted(draft.iterdir(), key=lambda one: one.name == layout.HEADER):
                    path.rename(self.folder / path.name)
                draft.rmdir()
            else:
                draft.rename(self.folder)
        except OSError as error:
            raise cannot_write(root, error) from None
        _own[self.folder] = self

    def release(self) -> None:
        self._unlock()
        with suppress(OSError):
            (self.folder / _LOCK).unlink()


def check_writable(root: Path, part: Part) -> None:
    if not root.exists():
        return
    if root.is_dir() and all(DRAFT.fullmatch(path.name) for path in root.iterdir()):
        return  # perhaps another rank is writing the manifest
    if _json(root / layout.MANIFEST).get("format") != layout.FORMAT:
        raise _not_ours(root)
    folder = root / layout.part_name(part.rank)
    if folder.is_file():
        raise _not_ours(folder)
    if part.world_size == 1:  # a rank may still be in the run's last recording
        _refuse_running(root, part)


def is_taken(root: Path, part: Part) -> bool:
    """Whether the folder holds the dump of another run."""
    manifest = _json(root / layout.MANIFEST)
    return bool(manifest) and (part.run_id is None or manifest.get("run_id") != part.run_id)


def _not_ours(path: Path) -> ModelHealthError:
    return ModelHealthError(
        f"{path} exists and is not a dump, so it is left as it is. "
        "Record into a new or empty folder."
    )


def _json(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, RecursionError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    return {}


def _part_in(folder: Path) -> Part | None:
    with suppress(SchemaError):
        return decode(Part, _json(folder / layout.HEADER).get("part"))
    return None


def _write_manifest(root: Path, part: Part) -> None:
    manifest = Manifest(layout.FORMAT, layout.VERSION, part.run_id, part.world_size)
    write_atomically(root / layout.MANIFEST, layout.seal(manifest))


def _lock(descriptor: int) -> bool | None:
    """False if another process holds it, and None where there are no locks. It ends with a kill."""
    if sys.platform == "win32":
        return None
    import fcntl

    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if isinstance(error, BlockingIOError | PermissionError) else None
    return True


def _is_of_run(folder: Path, part: Part) -> bool:
    old = _part_in(folder)
    return old is not None and (old.run_id, old.world_size) == (part.run_id, part.world_size)


def _refuse_running(root: Path, part: Part) -> None:
    for path in root.glob(f"rank-*/{_LOCK}"):
        if path.parent in _own or _is_of_run(path.parent, part):
            continue
        with suppress(OSError), path.open("r+b") as file:
            if _lock(file.fileno()) is False and not _is_of_run(path.parent, part):
                raise ModelHealthError(
                    f"Another process is recording into {root}. Record into another folder."
                )


def _move_away(folder: Path, new: Part) -> None:
    """Move another run's part to `earlier/<a name from its run id>`, on which all ranks agree."""
    is_own = folder.name == layout.part_name(new.rank)
    old = _part_in(folder)
    if old is None and is_own and any((folder / name).exists() for name in layout.PART_FILES):
        old = Part("damaged", new.rank, new.world_size, 0)
    if old is None or folder.is_symlink():
        return
    if not is_own and (old.run_id, old.world_size) == (new.run_id, new.world_size):
        return
    dump = folder.parent / EARLIER / hashlib.sha256(str(old.run_id).encode()).hexdigest()[:8]
    while is_own and (dump / folder.name).exists() and folder.exists():  # a run id came twice
        dump = dump.with_name(f"{dump.name}+")
    _write_manifest(dump, old)
    try:
        moved = folder.rename(dump / folder.name)
    except OSError:
        if is_own and folder.exists():
            raise
        return  # another rank has moved it
    if claim := _own.pop(folder, None):
        claim.folder, _own[moved] = moved, claim
    for path in list(moved.iterdir()):
        if path.name not in (*layout.PART_FILES, _LOCK) and not DRAFT.fullmatch(path.name):
            folder.mkdir(exist_ok=True)
            path.rename(folder / path.name)
