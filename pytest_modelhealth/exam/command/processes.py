"""Starts a command with the recorder injected, and ends every process that it made."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.exam.command.exchange import Exchange
from pytest_modelhealth.exam.sandbox.processes import MARK, end_processes, note_group
from pytest_modelhealth.exam.sandbox.syscalls import Supervisor
from pytest_modelhealth.redaction import redact

Command = str | Sequence[str]
_PACKAGE = Path(__file__).parents[2]


@contextmanager
def started(
    command: Command, exchange: Exchange, root: Path, paths: Sequence[Path], supervisor: Supervisor
) -> Iterator[subprocess.Popen[bytes]]:
    """A string goes to the shell. `paths` are added to the command's import path."""
    environment = _environment(exchange, [_inject(exchange.folder / "site"), *paths])
    try:
        with exchange.output.open("wb") as output:
            process: subprocess.Popen[Any] = supervisor.start(
                subprocess.Popen,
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
            f"Cannot start {redact(command[0])!r}: {reason}. A command begins with its program, "
            "as in: python train.py --tiny"
        ) from None
    try:
        note_group(exchange.folder, process.pid)
        yield process
    finally:
        # Once a model is trained, no handler of the command's may save or publish it.
        end_processes(exchange.folder, ask_first=not exchange.trainings())
        process.wait()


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
    environment[MARK] = exchange.folder.name
    return environment
