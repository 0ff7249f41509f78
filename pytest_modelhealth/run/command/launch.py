"""Runs a command until each rank has made its steps, and judges the dump that they leave."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from pytest_modelhealth.dump.analyzer import DumpAnalyzer
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.records import Record, Store
from pytest_modelhealth.dump.storage import FolderStore
from pytest_modelhealth.errors import ArgumentError, ModelHealthError
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.redaction import redact
from pytest_modelhealth.run import timeout
from pytest_modelhealth.run.command import failures
from pytest_modelhealth.run.command.child_folder import ChildConfig, ChildFolder, Training
from pytest_modelhealth.run.context import RunContext
from pytest_modelhealth.run.judging import conclude, judge
from pytest_modelhealth.run.sandbox.lifetime import Sandbox
from pytest_modelhealth.run.sandbox.notes import sandboxed, with_notes
from pytest_modelhealth.run.sandbox.processes import MARK, end_processes, is_alive, note_group
from pytest_modelhealth.run.sandbox.syscalls import Supervisor
from pytest_modelhealth.spec.config.user_code import existing_folder
from pytest_modelhealth.spec.options import Options

Command = str | Sequence[str]
_PACKAGE = Path(__file__).parents[2]
_SECONDS_TO_UNWIND = 10.0  # for the program's own `finally` clauses, once it is stopped


@contextmanager
def started(
    command: Command,
    child_folder: ChildFolder,
    root: Path,
    paths: Sequence[Path],
    supervisor: Supervisor,
) -> Iterator[subprocess.Popen[bytes]]:
    """A string goes to the shell. `paths` are added to the command's import path."""
    environment = _environment(child_folder, [_inject(child_folder.folder / "site"), *paths])
    try:
        with child_folder.output.open("wb") as output:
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
        note_group(child_folder.folder, process.pid)
        yield process
    finally:
        # Once a model is trained, no handler of the command's may save or publish it.
        end_processes(child_folder.folder, ask_first=not child_folder.trainings())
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


def _environment(child_folder: ChildFolder, paths: Sequence[Path]) -> dict[str, str]:
    environment = dict(os.environ)
    inherited = environment.get("PYTHONPATH")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [*map(str, paths), inherited]))
    # "python" and "torchrun" are those beside ours, unless the user has activated others.
    search = [os.path.dirname(sys.executable), environment.get("PATH", os.defpath)]
    active = environment.get("VIRTUAL_ENV") or environment.get("CONDA_PREFIX")
    environment["PATH"] = os.pathsep.join(reversed(search) if active else search)
    environment["PYTHONUNBUFFERED"] = "1"
    environment["SPT_NOENV"] = "1"  # or setproctitle would write over the mark
    environment[MARK] = child_folder.folder.name
    return environment


def run_command(options: Options, context: RunContext) -> Health:
    __tracebackhide__ = True
    return sandboxed(partial(_run, options), context)


def _run(options: Options, context: RunContext, sandbox: Sandbox) -> Callable[[], Health]:
    __tracebackhide__ = True
    command, root, limit = _command(options.train), sandbox.root, timeout.time_limit()
    paths = [] if options.user_dir is None else [existing_folder(options.user_dir, root)]
    child_folder, wanted = ChildFolder(sandbox.scratch), sandbox.dump
    child_folder.write_config(
        ChildConfig(options, root, wanted, os.getpid(), context.rerun, context.compared)
    )
    shown = command if isinstance(command, str) else shlex.join(command)
    with started(command, child_folder, root, paths, sandbox.supervisor) as process:
        has_hung = not _follow(process, child_folder, limit)
        status, output = process.poll(), failures.end_of(child_folder.output, shown)
    sandbox.journal.remove_temporary()
    if refusal := next((one.refusal for one in child_folder.outcomes() if one.refusal), None):
        raise ModelHealthError(redact(refusal, shown))
    problem = failures.problem(child_folder, status, limit if has_hung else None)
    last = child_folder.last_training()
    if problem or last is None:
        lines = [redact(problem or "", shown), failures.remains(child_folder, wanted)]
        raise ModelHealthError("\n".join(filter(None, [*lines, f"$ {redact(shown)}", output])))
    others = [one for one in child_folder.trainings() if one != last]
    chosen = next((one for one in others if _has_findings(one, wanted, options, context)), last)
    if others:
        message = f"the command trained {len(others) + 1} times; this is number {chosen.number + 1}"
        context = with_notes(context, lambda: [Finding("trainings", message=message, level="note")])
    return partial(conclude, _keep(chosen, wanted), options, context.hook)


def _has_findings(
    training: Training, wanted: Path | None, options: Options, context: RunContext
) -> bool:
    with suppress(ModelHealthError):  # it may have made no step
        dump = DumpAnalyzer(training.dump(wanted))
        return bool(training.outcomes() and judge(dump, context.hook, options.watch).findings)
    return False


def _keep(training: Training, wanted: Path | None) -> DumpAnalyzer:
    """The dump, outside the scratch folder."""
    dump = DumpAnalyzer(folder := training.dump(wanted))
    if folder == wanted:
        return dump
    records = []
    for saved in dump._records:
        run = saved.header.run
        store = FolderStore(wanted, run.rank, run.world_size, training.run_id) if wanted else None
        records.append(_copy(saved, store))
    return DumpAnalyzer._of(records, dump.partial)


def _command(train: object) -> Command:
    if isinstance(train, str) and train.strip():
        is_script = train.split()[0].endswith(".py")
        return f"{shlex.quote(sys.executable)} {train}" if is_script else train
    words = train if isinstance(train, list | tuple) else []
    if not words or not all(isinstance(word, str | os.PathLike | int | float) for word in words):
        raise ArgumentError(
            f"train={redact(repr(train)):.80} is not valid: pass a function, or a command line "
            "such as ['python', 'train.py']."
        )
    command = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in words]
    return [sys.executable, *command] if command[0].endswith(".py") else command


def _follow(process: subprocess.Popen[bytes], child_folder: ChildFolder, limit: float) -> bool:
    """Wait for as long as steps keep coming. False if they stop before the command is done."""

    def is_over() -> bool:
        return process.poll() is not None or child_folder.is_settled()

    def has_unwound() -> bool:
        pids = [pid for one in child_folder.trainings() for pid in one.pids()]
        return process.poll() is not None or (bool(pids) and not any(map(is_alive, pids)))

    while not is_over():
        seen = child_folder.progress()
        if not timeout.wait_until(lambda: is_over() or child_folder.progress() != seen, limit):  # noqa: B023
            return False
    timeout.wait_until(has_unwound, _SECONDS_TO_UNWIND)
    return True


def _copy(saved: Record, target: Store | None) -> Record:
    record, store = Record(saved.header, target), saved.store
    for step in store.steps():
        for chunk in store.chunks(step):
            values = {int(tensor): store.value(int(tensor), step) for tensor in chunk.ids}
            kept = {tensor: value for tensor, value in values.items() if value is not None}
            record.store.append(record.header, chunk, kept)
    record.store.finish(record.header)
    return record
