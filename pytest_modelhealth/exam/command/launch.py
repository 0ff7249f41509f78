"""Runs a command until each rank has made its steps, and judges the dump that they leave."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from pytest_modelhealth.dump.analyzer import DumpAnalyzer
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.records import Record, Store
from pytest_modelhealth.dump.storage import FolderStore
from pytest_modelhealth.errors import ArgumentError, ModelHealthError
from pytest_modelhealth.exam import patience
from pytest_modelhealth.exam.command import failures
from pytest_modelhealth.exam.command.exchange import Exchange, Order, Training
from pytest_modelhealth.exam.command.processes import Command, started
from pytest_modelhealth.exam.judging import conclude, judge
from pytest_modelhealth.exam.sandbox.lifetime import Sandbox
from pytest_modelhealth.exam.sandbox.notes import sandboxed, with_notes
from pytest_modelhealth.exam.sandbox.processes import is_alive
from pytest_modelhealth.exam.setting import Setting
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.redaction import redact
from pytest_modelhealth.spec.config.user_code import existing_folder
from pytest_modelhealth.spec.options import Options

_SECONDS_TO_UNWIND = 10.0  # for the program's own `finally` clauses, once it is stopped


def run_command(options: Options, setting: Setting) -> Health:
    __tracebackhide__ = True
    return sandboxed(partial(_run, options), setting)


def _run(options: Options, setting: Setting, sandbox: Sandbox) -> Callable[[], Health]:
    __tracebackhide__ = True
    command, root, limit = _command(options.train), sandbox.root, patience.time_limit()
    paths = [] if options.user_dir is None else [existing_folder(options.user_dir, root)]
    exchange, wanted = Exchange(sandbox.scratch), sandbox.dump
    exchange.write_order(Order(options, root, wanted, os.getpid()))
    shown = command if isinstance(command, str) else shlex.join(command)
    with started(command, exchange, root, paths, sandbox.supervisor) as process:
        has_hung = not _follow(process, exchange, limit)
        status, output = process.poll(), failures.end_of(exchange.output, shown)
    sandbox.journal.remove_temporary()
    if refusal := next((one.refusal for one in exchange.outcomes() if one.refusal), None):
        raise ModelHealthError(redact(refusal, shown))
    problem = failures.problem(exchange, status, limit if has_hung else None)
    last = exchange.last_training()
    if problem or last is None:
        lines = [redact(problem or "", shown), failures.remains(exchange, wanted)]
        raise ModelHealthError("\n".join(filter(None, [*lines, f"$ {redact(shown)}", output])))
    others = [one for one in exchange.trainings() if one != last]
    chosen = next((one for one in others if _has_findings(one, wanted, options, setting)), last)
    if others:
        message = f"the command trained {len(others) + 1} times; this is number {chosen.number + 1}"
        setting = with_notes(setting, lambda: [Finding("trainings", message=message, level="note")])
    return partial(conclude, _keep(chosen, wanted), options, setting.hook)


def _has_findings(
    training: Training, wanted: Path | None, options: Options, setting: Setting
) -> bool:
    with suppress(ModelHealthError):  # it may have made no step
        dump = DumpAnalyzer(training.dump(wanted))
        return bool(training.outcomes() and judge(dump, setting.hook, options.watch).findings)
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


def _follow(process: subprocess.Popen[bytes], exchange: Exchange, limit: float) -> bool:
    """Wait for as long as steps keep coming. False if they stop before the command is done."""

    def is_over() -> bool:
        return process.poll() is not None or exchange.is_settled()

    def has_unwound() -> bool:
        pids = [pid for one in exchange.trainings() for pid in one.pids()]
        return process.poll() is not None or (bool(pids) and not any(map(is_alive, pids)))

    while not is_over():
        seen = exchange.progress()
        if not patience.wait_until(lambda: is_over() or exchange.progress() != seen, limit):  # noqa: B023
            return False
    patience.wait_until(has_unwound, _SECONDS_TO_UNWIND)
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
