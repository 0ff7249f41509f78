"""Where baselines live, and which of them no test claims."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator
from fnmatch import fnmatch
from pathlib import Path

from pytest_modelhealth.filenames import file_name_of
from pytest_modelhealth.gate.baseline import owner_of

FOLDER = "__modelhealth__"


def baseline_path(beside: Path, test: str) -> Path:
    """`test` starts at its file's name, so that the root folder of a run does not matter."""
    return beside / FOLDER / f"{file_name_of(test)}.json"


def folders_under(root: Path, skipped: Collection[str]) -> Iterator[Path]:
    for parent, folders, files in os.walk(root):
        if FOLDER in folders:
            yield Path(parent, FOLDER)
        kept = (name for name in folders if not any(fnmatch(name, glob) for glob in skipped))
        folders[:] = [] if "pyvenv.cfg" in files else kept


def unclaimed(folder: Path, claimed: Collection[Path]) -> Iterator[tuple[Path, str]]:
    """Each baseline with its test. A file that the gate did not write is never one of them."""
    for path in sorted(folder.glob("*.json")):
        test = None if path in claimed else owner_of(path)
        if test is not None and path == baseline_path(folder.parent, test):
            yield path, test
