"""Runs a command until each rank has made its steps, and judges the dump that they leave."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from pytest_modelhealth.dump.analyzer import DumpAnalyzer
from pytest_modelhealth.dump.records import Record
from pytest_modelhealth.errors import ArgumentError, ModelHealthError
from pytest_modelhealth.exam import patience
from pytest_modelhealth.exam.command import failures
from pytest_modelhealth.exam.command.exchange import Exchange, Order
from pytest_modelhealth.exam.command.processes import Command, started
from pytest_modelhealth.exam.judging import conclude
from pytest_modelhealth.exam.setting import Setting
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.spec.config.user_code import existing_folder
from pytest_modelhealth.spec.options import Options

_SECONDS_TO_UNWIND = 10.0  # for the program's own `finally` clauses, once it is stopped


def run_command(options: Options, setting: Setting) -> Health:
    __tracebackhide__ = True
    command, root = _command(options.train), setting.root.resolve()
    limit = patience.time_limit()
    paths = [] if options.user_dir is None else [existing_folder(options.user_dir, root)]
    with tempfile.TemporaryDirectory(prefix="modelhealth-", ignore_cleanup_errors=True) as scratch:
        exchange = Exchange(Path(scratch))
        folder = Path(os.path.realpath(setting.dump_to or exchange.folder / "dump"))
        exchange.write_order(Order(options, root, folder))
        with started(command, exchange, root, paths) as process:
            has_hung = not _follow(process, exchange, limit)
            status, output = process.poll(), failures.end_of(exchange.output)
        if refusal := next((one.refusal for one in exchange.outcomes() if one.refusal), None):
            raise ModelHealthError(refusal)
        if problem := failures.problem(exchange, status, limit if has_hung else None):
            shown = command if isinstance(command, str) else shlex.join(command)
            remains = failures.remains(exchange, folder, is_kept=setting.dump_to is not None)
            raise ModelHealthError(
                "\n".join(filter(None, [problem, remains, f"$ {shown}", output]))
            )
        dump = DumpAnalyzer(folder)
        if setting.dump_to is None:
            dump = DumpAnalyzer._of([_in_memory(record) for record in dump._records])
    return conclude(dump, options, setting.hook)


def _command(train: object) -> Command:
    if isinstance(train, str) and train.strip():
        is_script = train.split()[0].endswith(".py")
        return f"{shlex.quote(sys.executable)} {train}" if is_script else train
    words = train if isinstance(train, list | tuple) else []
    if not words or not all(isinstance(word, str | os.PathLike | int | float) for word in words):
        raise ArgumentError(
            f"train={train!r:.80} is not valid: pass a function, or a command line such as "
            "['python', 'train.py']."
        )
    command = [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in words]
    return [sys.executable, *command] if command[0].endswith(".py") else command


def _follow(process: subprocess.Popen[bytes], exchange: Exchange, limit: float) -> bool:
    """Wait for as long as steps keep coming. False if they stop before the command is done."""

    def is_over() -> bool:
        return process.poll() is not None or exchange.is_settled()

    while not is_over():
        seen = exchange.progress()
        if not patience.wait_until(lambda: is_over() or exchange.progress() != seen, limit):  # noqa: B023
            return False
    patience.wait_until(lambda: process.poll() is not None, _SECONDS_TO_UNWIND)
    return True


def _in_memory(saved: Record) -> Record:
    record, store = Record(saved.header), saved.store
    for step in store.steps():
        for chunk in store.chunks(step):
            values = {int(tensor): store.value(int(tensor), step) for tensor in chunk.ids}
            kept = {tensor: value for tensor, value in values.items() if value is not None}
            record.store.append(record.header, chunk, kept)
    return record
