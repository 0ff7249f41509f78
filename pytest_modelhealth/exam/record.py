"""`record`: a dump and a verdict from a training loop that we do not control."""

from __future__ import annotations

import atexit
import os
import shutil
import tempfile
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any

from pytest_modelhealth.backends.torch.loops import ranks
from pytest_modelhealth.backends.torch.loops.session import Session
from pytest_modelhealth.dump.analyzer import DumpAnalyzer
from pytest_modelhealth.dump.finding import CHECK_KINDS, Verdict
from pytest_modelhealth.dump.records import Record
from pytest_modelhealth.errors import ArgumentError, ModelHealthError
from pytest_modelhealth.exam import patience
from pytest_modelhealth.exam.following import close_session, open_part, why_no_step
from pytest_modelhealth.exam.hooks import standalone_hook
from pytest_modelhealth.exam.judging import conclude
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.spec.options import Options, validated
from pytest_modelhealth.spec.steps import Steps

_OPTIONS = (
    "checks",
    "allow",
    "watch",
    "keep",
    "causal",
    "padding_mask",
    "batch_dim",
    "output",
    "component",
)


def record(
    model: Any = None, to: str | os.PathLike[str] | None = None, steps: Any = None, **options: Any
) -> Recording:
    """Record the training that happens in a `with` block, and change none of its numbers.

    `model` is a module, a list or mapping of them, or None to find them. `to` is a folder to
    stream the dump into. `steps` is a count, a list or ranges such as "0|5-8", and counts each
    optimizer's steps from 0. The options are the marker's that say what to keep and to check.
    """
    __tracebackhide__ = True
    for name in validated(options):
        if name not in _OPTIONS:
            raise ArgumentError(
                f"record takes no {name}=, since the loop is yours. It takes {', '.join(_OPTIONS)}."
            )
    if to is not None and not isinstance(to, str | os.PathLike):
        raise ArgumentError(f"to={to!r:.80} is not valid: to must be the path of a folder.")
    folder = None if to is None else Path(os.path.realpath(to))
    return Recording(Options(model=model, **validated(options)), folder, Steps(steps))


class Recording:
    """What `record` returns. Read `health` and `dump` after its block."""

    def __init__(self, options: Options, folder: Path | None, steps: Steps) -> None:
        self._options, self._folder, self._hook = options, folder, standalone_hook()
        self._session: Session | None = Session(options, steps, Path.cwd(), self._open, self._hook)
        self._record: Record | None = None
        self._prediction: Any = None
        self._no_step: ModelHealthError | None = None
        self._has_started = False

    def __enter__(self) -> Recording:
        if self._has_started or self._session is None:
            raise ModelHealthError("A recording runs once. Call record again for another block.")
        self._has_started = True
        self._session.start()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        session, self._session = self._session, None
        if session is None:
            return
        try:
            close_session(session, self._options, probe=error is None)
        except ModelHealthError:
            if error is None:
                raise
        self._record, self._prediction = session.record(), session.prediction
        self._no_step = why_no_step(session)

    @cached_property
    def dump(self) -> DumpAnalyzer:
        """On rank 0 it holds all ranks, once they have finished. On another, that rank alone."""
        __tracebackhide__ = True
        if self._record is None:
            raise ModelHealthError("The recording is not over. Read it after its with block.")
        run = self._record.header.run
        if run.rank or run.world_size == 1 or self._folder is None:
            return DumpAnalyzer._of([self._record])
        folder = self._folder
        patience.wait_until(lambda: DumpAnalyzer(folder).partial is None, patience.time_limit())
        return DumpAnalyzer(folder)

    @cached_property
    def health(self) -> Health:
        """Only rank 0 judges. On the others it has their own numbers and no findings."""
        __tracebackhide__ = True
        dump = self.dump
        if self._no_step:
            raise self._no_step
        if dump.partial:
            raise ModelHealthError(
                f"Rank 0 waited {patience.time_limit():g} s for the others. {dump.partial} "
                f"What was recorded is in {self._folder}, which all ranks must share. "
                f"{patience.ADVICE}"
            )
        prediction = self._prediction
        predict = None if prediction is None else lambda: prediction
        if dump.get_ranks()[0]:
            elsewhere = Verdict(skipped=dict.fromkeys(CHECK_KINDS, "only rank 0 reports"))
            return Health(dump, elsewhere, predict)
        return conclude(dump, self._options, self._hook, predict)

    def _open(self) -> Record:
        rank, world_size = ranks.place()
        run_id = (
            ranks.shared_run_id(self._folder.name if self._folder else "")
            if world_size > 1
            else None
        )
        if run_id and self._folder is None:
            self._folder = Path(tempfile.gettempdir(), f"modelhealth-{run_id}")
            if rank == 0:
                atexit.register(shutil.rmtree, self._folder, ignore_errors=True)
        return open_part(self._options, self._folder, run_id)
