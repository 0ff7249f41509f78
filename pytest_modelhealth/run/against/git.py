"""What git knows of the merge base. Only commands that write nothing in the user's repository."""

from __future__ import annotations

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from pytest_modelhealth.errors import ModelHealthError

TRAILER = "Modelhealth-Accept:"
# A git hook sets these, and they would hold in a submodule and in the checkout too.
_OF_ONE_REPOSITORY = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _OF_ONE_REPOSITORY}


def git(folder: Path, *arguments: str, otherwise: str = "", **variables: str) -> str:
    """The output. `otherwise` explains a failure. Status 1 is git's way to say "none"."""
    try:
        done = subprocess.run(
            ["git", "-c", "core.splitIndex=false", *arguments],
            cwd=folder,
            env=environment() | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except OSError as error:
        raise ModelHealthError(f"Cannot run git: {error.strerror}. Install it.") from None
    if done.returncode > 1 or (done.returncode and done.stderr):
        said = os.fsdecode(done.stderr).strip()
        raise ModelHealthError(f"{otherwise or f'git {arguments[0]} failed.'}\n{said}")
    return done.stdout.decode("utf-8", "surrogateescape")


def names(folder: Path, command: str, *arguments: str) -> list[str]:
    return git(folder, command, "-z", *arguments).split("\0")[:-1]


def submodules(folder: Path, commit: str) -> dict[str, str]:
    """The commit of each, by its path. One that was never initialised is no part of a run."""
    entries = (one.split("\t", 1) for one in names(folder, "ls-tree", "-r", commit))
    return {
        path: about.split()[2]
        for about, path in entries
        if about.split()[1] == "commit" and (folder / path / ".git").exists()
    }


def changed_files(folder: Path, commit: str) -> list[Path]:
    """Those that the working tree may have changed, added or deleted since."""
    found = [folder / name for name in names(folder, "diff-index", "--name-only", commit, "--")]
    for path, inner in submodules(folder, commit).items():
        if not git(folder / path, "rev-parse", "--quiet", "--verify", f"{inner}^{{commit}}"):
            raise ModelHealthError(
                f"The submodule {path} lacks the commit {inner}. Run git fetch --unshallow there."
            )
        found += changed_files(folder / path, inner)
    return found


@dataclass(frozen=True)
class Base:
    """The merge base of a ref and HEAD."""

    ref: str
    commit: str
    top: Path  # of the working tree
    accepted: tuple[str, ...]  # the globs of the trailers since

    @classmethod
    def of(cls, ref: str, folder: Path) -> Base:
        no_tree = f"{folder} is in no git working tree. Run in a clone, or commit baselines."
        top = Path(git(folder, "rev-parse", "--show-toplevel", otherwise=no_tree).rstrip("\n"))
        if git(top, "rev-parse", "--is-shallow-repository").strip() == "true":
            raise ModelHealthError(
                "This clone is shallow, so it lacks the history. Run git fetch --unshallow. "
                "In GitHub Actions, give actions/checkout `fetch-depth: 0`."
            )
        unknown = f"git knows no commit {ref!r}. Check its spelling, or get it with git fetch."
        asking = ("rev-parse", "--quiet", "--verify", "--end-of-options", f"{ref}^{{commit}}")
        if not (tip := git(top, *asking, otherwise=unknown).strip()):
            raise ModelHealthError(unknown)
        unrelated = f"HEAD shares no history with {ref}. Name the branch that it will merge into."
        if not (commit := git(top, "merge-base", tip, "HEAD", otherwise=unrelated).strip()):
            raise ModelHealthError(unrelated)
        # Any line counts, since a squash leaves trailers in the middle of a message, and indented.
        messages = git(top, "rev-list", "--format=%B", "--encoding=UTF-8", "HEAD", f"^{tip}", "--")
        globs = re.findall(rf"(?im)^[ \t]*{TRAILER}[ \t]*(\S.*?)\s*$", messages)
        return cls(ref, commit, top.resolve(), tuple(globs))

    def __str__(self) -> str:
        return f"{self.ref} at {self.commit[:7]}"

    def accepts(self, test: str) -> bool:
        """Brackets are a parametrised id's own. As for pytest, an id covers what lies under it."""
        patterns = (
            re.escape(one).replace(r"\*", ".*").replace(r"\?", ".") for one in self.accepted
        )
        return any(re.match(rf"{pattern}($|::|\[)", test) for pattern in patterns)

    def has(self, file: Path) -> bool:
        """A file in a submodule is taken to be there."""
        path = Path(os.path.relpath(file.resolve(), self.top))
        if any((self.top / one / ".git").exists() for one in path.parents[:-1]):
            return True
        return ".." not in path.parts and bool(
            git(self.top, "ls-tree", self.commit, "--", f":(literal){path.as_posix()}")
        )

    def touched_lines(self, file: Path) -> set[int]:
        """Those added or changed since. A deletion touches the lines on both sides of it."""
        asking = ("diff-index", "-U0", "-w", self.commit, "--", f":(literal){file}")
        touched: set[int] = set()
        for start, count in re.findall(r"(?m)^@@ \S+ \+(\d+),?(\d*)", git(self.top, *asking)):
            touched.update(range(int(start), int(start) + (int(count or 1) or 2)))
        return touched
