"""Finds, freezes and ends the processes of a run."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from pytest_modelhealth.run.timeout import wait_until

MARK = "MODELHEALTH_RUN"  # inherited even by processes that leave the command's group
_SECONDS_TO_END = 2.0


def note_group(scratch: Path, leader: int) -> None:
    (scratch / f"group-{leader}").touch()


def end_processes(scratch: Path, *, ask_first: bool = False) -> None:
    """Unless asked first, all are frozen before one dies, so that none can act on its death."""
    notes = list(scratch.glob("group-*"))
    groups = [int(note.name.removeprefix("group-")) for note in notes]
    if sys.platform == "win32":
        for leader in groups:
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(leader)], capture_output=True)
    else:
        mark = f"{MARK}={scratch.name}".encode()

        def send(number: int) -> bool:
            """True if none is left."""
            marked = _marked(mark)
            for pid in [*(-group for group in groups), *marked]:
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, number)
            return not marked and not any(map(is_alive, groups))

        if not send(signal.SIGTERM if ask_first else signal.SIGSTOP) and ask_first:
            wait_until(lambda: send(0), _SECONDS_TO_END)
        wait_until(lambda: send(signal.SIGKILL), _SECONDS_TO_END)
    for note in notes:
        note.unlink(missing_ok=True)


def ancestors(below: int) -> list[int]:
    """This process's parents, short of `below`. None if it is not among them."""
    found, pid = [], os.getppid()
    while pid != below:
        if pid <= 1:
            return []
        found.append(pid)
        pid = _state_and_parent(pid)[1]
    return found


def is_alive(pid: int) -> bool:
    """A frozen parent cannot reap its child, so a zombie counts as dead."""
    return not _state_and_parent(pid)[0].startswith("Z")


def _state_and_parent(pid: int) -> tuple[str, int]:
    with suppress(OSError, ValueError):
        if sys.platform == "linux":
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
        else:
            asking = ["ps", "-o", "state=", "-o", "ppid=", "-p", str(pid)]
            fields = subprocess.run(asking, capture_output=True).stdout
        state, parent = fields.split()[:2]
        return state.decode(), int(parent)
    return "Z", 0


def _marked(mark: bytes) -> list[int]:
    """The live descendants of the run, on systems that have /proc."""
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if mark in (path / "environ").read_bytes().split(b"\0"):
                found.append(int(path.name))
    return found
