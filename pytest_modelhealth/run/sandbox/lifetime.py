"""A run's scratch folder, and the cleaning up after it, however this process ends."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any
from unittest import mock

from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.run.sandbox.audit import audit, stop_auditing
from pytest_modelhealth.run.sandbox.journal import PREFIX, Changes, Journal, remove
from pytest_modelhealth.run.sandbox.processes import MARK, end_processes
from pytest_modelhealth.run.sandbox.syscalls import Supervisor

_FATAL = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
# Its input ends when we do, by SIGKILL too.
_WATCHDOG = f"""
import os, sys
sys.stdin.read()
if os.path.exists(sys.argv[1]):
    sys.path.append(sys.argv[2])
    from {__name__} import Path, clean_up
    clean_up(Path(sys.argv[1]))
"""
_watchdog_inputs: set[IO[bytes]] = set()


class Sandbox:
    """Files that the code in its block changes are put back at the end. `changes` lists them."""

    def __init__(self, root: Path, dump: Path | None, *, keeps_new: bool = True) -> None:
        self.root, self.dump = root.resolve(), dump and Path(os.path.realpath(dump))
        self.changes, self._keeps_new = Changes(), keeps_new

    def __enter__(self) -> Sandbox:
        self.scratch = Path(tempfile.mkdtemp(prefix=f"{PREFIX}{os.getpid()}-")).resolve()
        with ExitStack() as stack:
            stack.enter_context(watchdog(self.scratch))
            self.journal = Journal.create(self.scratch, self.root, self.dump)
            self.supervisor = Supervisor(self.journal)
            for number in _FATAL if threading.current_thread() is threading.main_thread() else ():
                if signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, partial(self._die, os.getpid()))
                    stack.callback(signal.signal, number, signal.SIG_DFL)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        with self._stack:
            if isinstance(error, KeyboardInterrupt):
                end_processes(self.scratch)
            self.supervisor.close()
            self.changes = self.journal.restore()
            while self.changes.created and not self._keeps_new:
                remove(self.changes.created.pop())
            shutil.rmtree(self.scratch, ignore_errors=True)
        if self.changes.failed:
            raise ModelHealthError(
                f"The run changed files that cannot be put back: {', '.join(self.changes.failed)}."
            )

    @contextmanager
    def this_process(self) -> Iterator[None]:
        """Watch what this process does, and what the processes that it starts do."""
        start, popen = self.supervisor.start, subprocess.Popen.__init__

        def start_popen(*args: Any, **kwargs: Any) -> None:
            start(popen, *args, **kwargs)

        with ExitStack() as stack:
            audit(self.journal, stack)
            stack.enter_context(mock.patch.object(subprocess.Popen, "__init__", start_popen))
            stack.enter_context(mock.patch.object(os, "system", partial(start, os.system)))
            outer, os.environ[MARK] = os.environ.get(MARK), self.scratch.name
            stack.callback(os.environ.update, {MARK: outer} if outer else {})
            stack.callback(os.environ.pop, MARK, None)
            yield

    def _die(self, owner: int, number: int, frame: object) -> None:
        try:
            if os.getpid() == owner:  # and not a fork, such as a loader's worker
                stop_auditing(self.journal)
                self.supervisor.close()
                clean_up(self.scratch)
        finally:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)


def clean_up(scratch: Path) -> None:
    end_processes(scratch)
    if (scratch / "journal.json").exists():
        journal = Journal(scratch)
        journal.remove_temporary()
        for failure in journal.restore().failed:
            print(f"modelhealth: cannot put back {failure}", file=sys.stderr)
    shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def watchdog(scratch: Path) -> Iterator[None]:
    """A process that cleans up if we leave the scratch folder behind."""
    arguments = [sys.executable, "-ISBc", _WATCHDOG, str(scratch), str(Path(__file__).parents[3])]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, start_new_session=True) as process:
        assert process.stdin
        _watchdog_inputs.add(process.stdin)
        try:
            yield
        finally:
            _watchdog_inputs.discard(process.stdin)


def _leave_watchdogs() -> None:
    """A fork that outlived us would keep them waiting."""
    while _watchdog_inputs:
        _watchdog_inputs.pop().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_watchdogs)
