"""The merge base in a scratch folder, with what git lacks, and a Python that imports from it."""

from __future__ import annotations

import filecmp
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path

from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.run.against import git, startup
from pytest_modelhealth.run.sandbox.lifetime import clean_up, watchdog
from pytest_modelhealth.run.sandbox.processes import end_processes, note_group

# What git lacks is copied up to this size, so that the base cannot write to it. The rest is linked.
_MOST_FILES, _MOST_BYTES = 500, 2**25
_CACHES = ("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache")
_OUTPUTS = (".log", ".xml", ".html", ".md")
_SOURCES = ("*.py", "*.yaml", "*.yml", "*.toml", "*.sh")
_COMPILED = (".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".pyx", ".rs")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """It goes, with the processes that run in it, however this one ends."""
    scratch = Path(tempfile.mkdtemp(prefix="modelhealth-base-")).resolve()
    with watchdog(scratch):
        try:
            yield scratch
        finally:
            clean_up(scratch)


class Checkout:
    def __init__(self, base: git.Base, scratch: Path, is_test: Callable[[Path], bool]) -> None:
        self._base, self._scratch, self._is_test = base, scratch, is_test
        self._tree = scratch / "tree" / base.top.name
        self.changed = git.changed_files(base.top, base.commit)

    def counterpart(self, path: Path) -> Path:
        return Path(startup.redirected(str(path), self._redirects))

    def fingerprint(self, settings: object, outputs: Collection[Path]) -> str:
        """Of all that a run here depends on. `outputs` are files and folders that it writes."""
        packages = sorted({one.name for entry in sys.path for one in Path(entry).glob("*-info")})
        files = [
            (str(file), (status := file.lstat()).st_size, status.st_mtime_ns)
            for entry in self._borrowed
            if not entry.name.startswith(".") and not (entry / "pyvenv.cfg").exists()
            for file in _first_files(entry)
            if file.suffix not in _OUTPUTS and not any(map(file.is_relative_to, outputs))
        ]
        copies = sorted(self._installed_copies)
        text = repr([sys.version, packages, files, copies, self._variables(), settings])
        return f"{self._base.commit[:12]}-{hashlib.sha256(os.fsencode(text)).hexdigest()[:16]}"

    def unbuilt(self) -> list[Path]:
        """Changed sources of extensions. Both sides load the same build of them."""
        return [file for file in self.changed if file.suffix in _COMPILED]

    def python(self, arguments: Sequence[str], folder: Path) -> str:
        """Runs in the counterpart of `folder`. Gives the output."""
        if not self._tree.exists():
            self._make()
        start = self.counterpart(folder)
        start.mkdir(parents=True, exist_ok=True)
        with (self._scratch / "output").open("w+", errors="replace") as output:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=start,
                env=self._environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                note_group(self._scratch, process.pid)
                process.wait()
            finally:
                end_processes(self._scratch, ask_first=process.returncode is None)
                process.wait()
            output.seek(0)
            return output.read()

    def _make(self) -> None:
        _export(self._base.top, self._base.commit, self._tree)
        with suppress(OSError):  # for paths such as ../data
            for neighbour in set(self._base.top.parent.iterdir()) - {self._base.top}:
                self._tree.with_name(neighbour.name).symlink_to(neighbour)
        site = self._scratch / "site"
        try:
            for entry in self._borrowed:
                _borrow(entry, self._tree / entry.relative_to(self._base.top))
            site.mkdir()
            shutil.copyfile(startup.__file__, site / "sitecustomize.py")
            settings = {"redirects": self._redirects, "plugin": str(Path(__file__).parents[3])}
            (site / "settings.json").write_text(json.dumps(settings))
        except OSError as error:
            raise ModelHealthError(f"Cannot check out {self._base}: {error}") from None

    def _environment(self) -> dict[str, str]:
        """Paths into the working tree lead to the checkout, as PYTHONPATH's must."""

        def moved(value: str) -> str:
            there = startup.redirected(value, self._redirects) if os.path.isabs(value) else value
            return there if os.path.exists(there) else value

        variables = {
            name: os.pathsep.join(map(moved, value.split(os.pathsep)))
            for name, value in git.environment().items()
            if not name.startswith(("PYTEST_ADDOPTS", "PYTEST_XDIST", "GITHUB_STEP", "COV_CORE"))
        }
        paths = [str(self._scratch / "site"), variables.get("PYTHONPATH")]
        return variables | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}

    def _variables(self) -> list[tuple[str, str]]:
        """Those of the environment that the sources name. Most others change with every shell."""
        words = [f"-e{name}" for name in os.environ if name != "_" and "PYTEST" not in name]
        asking = ("grep", "--no-color", "-ohwFI", *words, self._base.commit, "--", *_SOURCES)
        named = {*git.git(self._base.top, *asking).split(), "CUDA_VISIBLE_DEVICES", "PYTHONPATH"}
        return sorted(item for item in os.environ.items() if item[0] in named)

    @cached_property
    def _borrowed(self) -> list[Path]:
        found, scratch = self._outside_git(self._base.top, self._base.commit), self._scratch
        return [x for x in found if not (x.is_relative_to(scratch) or scratch.is_relative_to(x))]

    def _outside_git(self, folder: Path, commit: str) -> Iterator[Path]:
        """Data, built extensions and generated code. New sources and tests are HEAD's own."""
        others = ("ls-files", "--others", "--exclude-standard")
        ignored = {folder / name for name in git.names(folder, *others, "--ignored", "--directory")}
        for path in sorted(ignored):
            if path.name not in _CACHES and ignored.isdisjoint(path.parents):
                yield path
        for name in git.names(folder, *others):
            if (path := folder / name).suffix not in (".py", ".pyc") and not self._is_test(path):
                yield path
        for name, inner in git.submodules(folder, commit).items():
            yield from self._outside_git(folder / name, inner)

    @cached_property
    def _redirects(self) -> list[tuple[str, str]]:
        """Pairs of a folder of HEAD's code and the base's. The first that fits counts."""
        top, prefix = self._base.top, Path(sys.prefix).resolve()
        pairs = [
            (copy, self._tree / source.relative_to(top))
            for copy, source in self._installed_copies.items()
        ]
        pairs += [(one, one) for one in (prefix, self._scratch) if top in one.parents]
        return [(str(here), str(there)) for here, there in [*pairs, (top, self._tree)]]

    @cached_property
    def _installed_copies(self) -> dict[Path, Path]:
        """The source of each changed package that `pip install .` has copied, by its copy."""
        sites = [Path(entry).resolve() for entry in sys.path if entry.endswith("-packages")]
        copies = {}
        for file in filter(Path.is_file, self.changed):
            for source in (file, *file.parents[: len(file.relative_to(self._base.top).parts) - 1]):
                for site in sites:
                    copy = site / file.relative_to(source.parent)
                    if copy.is_file() and file.stat().st_size and filecmp.cmp(file, copy):
                        copies[site / source.name] = source
        return copies


def _export(repository: Path, commit: str, tree: Path) -> None:
    """Through the user's own filters, such as LFS. Code that asks git for its commit gets one."""
    tree.mkdir(parents=True, exist_ok=True)
    kind, objects = git.git(
        repository, "rev-parse", "--show-object-format", "--git-path", "objects"
    ).splitlines()
    git.git(tree, "init", "--quiet", "--template=", f"--object-format={kind}")
    (tree / ".git/objects/info/alternates").write_bytes(os.fsencode(repository / objects))
    (tree / ".git/HEAD").write_text(commit)
    index = str(tree / ".git/index")
    git.git(repository, "read-tree", commit, GIT_INDEX_FILE=index)
    git.git(repository, "checkout-index", "--all", f"--prefix={tree}/", GIT_INDEX_FILE=index)
    for path, inner in git.submodules(repository, commit).items():
        _export(repository / path, inner, tree / path)


def _borrow(entry: Path, target: Path) -> None:
    if os.path.lexists(target):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    files = _first_files(entry)
    is_small = len(files) < _MOST_FILES and sum(x.lstat().st_size for x in files) < _MOST_BYTES
    if not (is_small and all(file.is_file() and os.access(file, os.R_OK) for file in files)):
        target.symlink_to(entry, target_is_directory=entry.is_dir())
    elif entry.is_dir():
        shutil.copytree(entry, target, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy2(entry, target)


def _first_files(entry: Path) -> list[Path]:
    """A data set may have millions. A link to a folder counts as a file."""
    paths = entry.rglob("*") if entry.is_dir() else [entry]
    files = (x for x in paths if (x.is_symlink() or not x.is_dir()) and x.suffix != ".pyc")
    return sorted(islice(files, _MOST_FILES))
