"""Keeps each file as it was before a run first changed it, and puts it back.

The journal is a folder, so every process of the run adds to it, and it outlasts a kill.
"""

from __future__ import annotations

import filecmp
import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_modelhealth.files import draft_beside

PREFIX = "modelhealth-run-"  # then the launcher's process id
_LARGEST_UPDATED = 2**30  # bytes; data sets are often opened for update and only read
_SELF_MANAGED = {"__pycache__", ".cache", ".nv", ".triton", ".git", "site-packages"}
_DUMP_PARTS = ("manifest.json", "rank-", "earlier", ".")  # how their names begin
_CACHE_HOMES = ("HF_HOME", "TORCH_HOME")


@dataclass
class Changes:
    restored: list[Path] = field(default_factory=list)
    created: list[Path] = field(default_factory=list)
    too_large: list[Path] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)


class Journal:
    def __init__(self, scratch: Path) -> None:
        self._folder = scratch / "journal"
        settings = json.loads((scratch / "journal.json").read_bytes())
        self._self_managed = _SELF_MANAGED.difference(Path(settings["root"]).parts)
        self._ignored = tuple(settings["ignored"])

    @classmethod
    def create(cls, scratch: Path, root: Path, dump: Path | None) -> Journal:
        caches = [
            Path(os.path.realpath(value))
            for name, value in os.environ.items()
            if ("CACHE" in name or name in _CACHE_HOMES) and os.path.isabs(value)
        ]
        folders = [*caches, Path("/dev"), Path("/proc"), Path("/sys")]
        ignored = [os.path.join(one, "") for one in folders if not root.is_relative_to(one)]
        ignored += [os.path.join(dump, name) for name in _DUMP_PARTS] if dump else []
        ignored += [str(scratch.with_name(name)) for name in (PREFIX, "torchinductor_")]
        (scratch / "journal").mkdir()
        (scratch / "journal.json").write_text(json.dumps({"root": str(root), "ignored": ignored}))
        return cls(scratch)

    def before_open(self, name: str, flags: int) -> None:
        """Like the others, it raises OSError if the file cannot be kept, to stop the change."""
        if self._is_ignored(os.path.abspath(name)):
            return
        path = Path(os.path.realpath(name))
        if self._is_ignored(str(path)):
            return
        status = _status(path)
        if status is None:
            self._keep(path)
        elif not stat.S_ISREG(status.st_mode):
            return
        elif flags & os.O_TRUNC:
            self._keep(path, in_place=True)
        elif flags & (os.O_WRONLY | os.O_RDWR) and not flags & (os.O_APPEND | os.O_EXCL):
            if _is_database(path):
                return
            if status.st_size <= _LARGEST_UPDATED:
                self._keep(path, in_place=True)
            elif not (marker := self._folder / f"{_key(path)}.large").exists():
                marker.write_text(json.dumps([str(path), status.st_mtime_ns]))

    def before_create(self, name: str) -> None:
        if not os.path.lexists(name):
            self.before_remove(name)

    def before_remove(self, name: str, *, tree: bool = False) -> None:
        """The name is about to be deleted, renamed, or replaced by a rename."""
        parent, last = os.path.split(name.rstrip(os.sep))
        top = Path(os.path.normpath(os.path.join(os.path.realpath(parent), last)))
        for path in _tree(top) if tree else [top]:
            if not self._is_ignored(str(path)) and not _is_database_log(path):
                self._keep(path)

    def before_temporary(self, name: str) -> None:
        path = Path(os.path.realpath(name))
        if path.parent == self._folder.parents[1] and not os.path.lexists(name):
            (self._folder / f"{path.name}.temporary").touch()

    def remove_temporary(self) -> None:
        """What `tempfile` made for processes that were ended before they could tidy up."""
        for marker in self._folder.glob("*.temporary"):
            remove(self._folder.parents[1] / marker.stem)

    def restore(self) -> Changes:
        changes, new, displaced = Changes(), [], set()
        entries = {
            file.parent: json.loads(file.read_bytes())
            for file in self._folder.glob("[!.]*/entry.json")
        }
        for folder, entry in sorted(entries.items(), key=lambda item: item[1]["path"]):
            path = Path(entry["path"])
            try:
                if "mode" not in entry:
                    new.append(path)
                elif _put_back(path, entry, folder / "content"):
                    changes.restored.append(path)
                    displaced.add(tuple(entry["identity"]))
            except OSError as error:
                changes.failed.append(f"{path} ({error.strerror}{_rescue(folder / 'content')})")
        for path in new if displaced else ():
            _remove_moved(path, displaced)
        changes.created = [path for path in new if os.path.lexists(path)]
        for marker in self._folder.glob("*.large"):
            name, modified = json.loads(marker.read_bytes())
            if (status := _status(Path(name))) and status.st_mtime_ns != modified:
                changes.too_large.append(Path(name))
        return changes

    def _is_ignored(self, name: str) -> bool:
        if os.path.join(name, "").startswith(self._ignored):
            return True
        return not self._self_managed.isdisjoint(name.split(os.sep))

    def _keep(self, path: Path, *, in_place: bool = False) -> None:
        if not self._folder.exists():  # a loader's forked worker can outlive the run
            return
        if in_place:
            self._unshare(path)
        folder = self._folder / _key(path)
        if folder.exists() or any(map(self._is_new, path.parents)):
            return
        draft = draft_beside(folder)
        draft.mkdir()
        try:
            _describe(path, draft, in_place=in_place)
            # A run beside this one may have changed the file already, and has the original.
            for other in self._journals():
                if (other / folder.name).exists():
                    with suppress(FileNotFoundError):
                        adopted = draft_beside(folder)
                        shutil.copytree(other / folder.name, adopted, copy_function=_link_or_copy)
                        shutil.rmtree(draft)
                        draft = adopted
                        break
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # or else another process of this run was first
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _is_new(self, path: Path) -> bool:
        entry = self._folder / _key(path) / "entry.json"
        return entry.exists() and "mode" not in json.loads(entry.read_bytes())

    def _unshare(self, path: Path) -> None:
        """A file that was kept by a hard link needs a copy before it is written to."""
        status = _status(path)
        for journal in self._journals() if status and status.st_nlink > 1 else ():
            for content in journal.glob("*/content"):
                with suppress(FileNotFoundError):
                    if content.samefile(path):
                        _copy(content, draft := draft_beside(content))
                        draft.replace(content)

    def _journals(self) -> Iterator[Path]:
        """Those of this user's runs that are going on, as under xdist."""
        yield self._folder
        own = self._folder.parent
        for name in os.listdir(own.parent) if os.name == "posix" else ():
            if name.startswith(PREFIX) and name != own.name:
                with suppress(OSError, ValueError):
                    os.kill(int(name.removeprefix(PREFIX).partition("-")[0]), 0)
                    if own.with_name(name).lstat().st_uid == os.getuid():
                        yield own.with_name(name) / self._folder.name


def remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _key(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]


def _status(path: Path) -> os.stat_result | None:
    with suppress(OSError):
        return path.lstat()
    return None


def _identity(status: os.stat_result) -> tuple[int, ...]:
    """What a rename leaves as it is."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _tree(top: Path) -> Iterator[Path]:
    yield top
    for parent, folders, files in () if top.is_symlink() else os.walk(top):
        yield from (Path(parent, name) for name in folders + files)


def _is_database(path: Path) -> bool:
    """Experiment trackers add their rows to SQLite, which other processes may have open."""
    with suppress(OSError), path.open("rb") as file:
        return _is_database_log(path) or file.read(16) == b"SQLite format 3\0"
    return False


def _is_database_log(path: Path) -> bool:
    name, _, ending = str(path).rpartition("-")
    return ending in ("wal", "shm", "journal") and os.path.isfile(name)


def _describe(path: Path, folder: Path, *, in_place: bool) -> None:
    entry: dict[str, Any] = {"path": str(path)}
    if status := _status(path):
        entry |= {"mode": status.st_mode, "identity": _identity(status), "links": status.st_nlink}
        with suppress(FileNotFoundError):  # another rank has just removed it
            if stat.S_ISLNK(status.st_mode):
                entry["target"] = os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                (_copy if in_place else _link_or_copy)(path, folder / "content")
    (folder / "entry.json").write_text(json.dumps(entry))


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system
        _copy(source, target)


def _copy(source: str | Path, target: str | Path) -> None:
    shutil.copy2(source, target)
    with suppress(OSError, AttributeError):  # the owner matters if we are root, as in a container
        os.chown(target, os.stat(source).st_uid, os.stat(source).st_gid)


def _put_back(path: Path, entry: dict[str, Any], content: Path) -> bool:
    """False if it is as it was."""
    now, mode = _status(path), entry["mode"]
    is_same_kind = now is not None and stat.S_IFMT(now.st_mode) == stat.S_IFMT(mode)
    if stat.S_ISDIR(mode):
        if not is_same_kind:
            path.unlink(missing_ok=True)
            path.mkdir(parents=True)
            path.chmod(stat.S_IMODE(mode))
        return not is_same_kind
    draft = draft_beside(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if "target" in entry:
        if is_same_kind and os.readlink(path) == entry["target"]:
            return False
        draft.symlink_to(entry["target"])
    elif not content.exists() or (is_same_kind and _is_equal(content, path)):
        return False
    elif now and entry["links"] > 1 and now.st_ino == entry["identity"][1]:
        shutil.copy2(content, path)  # in place, which mends its other names too
        return True
    else:
        _link_or_copy(content, draft)
    if now and stat.S_ISDIR(now.st_mode):
        path.rename(path.with_name(f"{path.name}{draft.name}"))
    draft.replace(path)
    return True


def _is_equal(first: Path, second: Path) -> bool:
    return first.samefile(second) or filecmp.cmp(first, second, shallow=False)


def _remove_moved(top: Path, displaced: Container[tuple[int, ...]]) -> None:
    """A renamed file is back under its old name, so its new one goes."""
    emptied = set()
    for path in reversed(list(_tree(top))):
        with suppress(OSError):
            if path in emptied or _identity(path.lstat()) in displaced:
                (path.rmdir if stat.S_ISDIR(path.lstat().st_mode) else path.unlink)()
                emptied.add(path.parent)


def _rescue(content: Path) -> str:
    if not content.exists():
        return ""
    rescued = content.rename(Path(tempfile.mkdtemp(prefix="modelhealth-rescued-"), "content"))
    return f"; its old content is in {rescued}"
