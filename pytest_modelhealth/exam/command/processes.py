"""Starts a command with the recorder injected, and ends every process that it made."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.exam.command.exchange import Exchange
from pytest_modelhealth.exam.patience import wait_until

Command = str | Sequence[str]
_MARK = "MODELHEALTH_RUN"  # inherited even by processes that leave the command's group
_SECONDS_TO_END = 2.0
_PACKAGE = Path(__file__).parents[2]


@contextmanager
def started(
    command: Command, exchange: Exchange, root: Path, paths: Sequence[Path]
) -> Iterator[subprocess.Popen[bytes]]:
    """A string goes to the shell. `paths` are added to the command's import path."""
    environment = _environment(exchange, [_inject(exchange.folder / "site"), *paths])
    try:
        with exchange.output.open("wb") as output:
            process = subprocess.Popen(
                command,
                shell=isinstance(command, str),
                cwd=root,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ModelHealthError(
            f"Cannot start {command[0]!r}: {reason}. A command begins with its program, "
            "as in: python train.py --tiny"
        ) from None
    try:
        yield process
    finally:
        _end(process, f"{_MARK}={exchange.run_id}".encode())


def _inject(site: Path) -> Path:
    """The command's Python may be another one, so it gets this package and none of its peers."""
    site.mkdir()
    (site / ".injected").touch()
    shutil.copyfile(Path(__file__).with_name("startup.py"), site / "sitecustomize.py")
    try:
        (site / _PACKAGE.name).symlink_to(_PACKAGE, target_is_directory=True)
    except OSError:
        shutil.copytree(_PACKAGE, site / _PACKAGE.name)
    return site


def _environment(exchange: Exchange, paths: Sequence[Path]) -> dict[str, str]:
    environment = dict(os.environ)
    inherited = environment.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [*map(str, paths), inherited]))
    # "python" and "torchrun" are those beside ours, unless the user has activated others.
    search = [os.path.dirname(sys.executable), environment.get("PATH", os.defpath)]
    active = environment.get("VIRTUAL_ENV") or environment.get("CONDA_PREFIX")
    environment["PATH"] = os.pathsep.join(reversed(search) if active else search)
    environment["PYTHONUNBUFFERED"] = "1"
    environment["SPT_NOENV"] = "1"  # or setproctitle would write over the mark
    environment[_MARK] = exchange.run_id
    return environment


def _end(process: subprocess.Popen[bytes], mark: bytes) -> None:
    """Ask first, so that a launcher can end its workers, and then insist."""
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
        process.wait()
        return
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)
        for pid in _marked(mark):
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
        wait_until(lambda: process.poll() is not None and not _marked(mark), _SECONDS_TO_END)


def _marked(mark: bytes) -> list[int]:
    """The live descendants of the command, on systems that have /proc."""
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if mark in (path / "environ").read_bytes().split(b"\0"):
                found.append(int(path.name))
    return found
