"""`record`: a dump and a verdict from a training loop that we do not control."""

from __future__ import annotations

import os
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any

from pytest_modelhealth.checks import CHECK_KINDS
from pytest_modelhealth.dump.analyzer import DumpAnalyzer
from pytest_modelhealth.dump.finding import Verdict
from pytest_modelhealth.dump.records import Record
from pytest_modelhealth.errors import ArgumentError, ModelHealthError
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.run import timeout
from pytest_modelhealth.run.following import Follower
from pytest_modelhealth.run.hooks import Hooks, current_hooks
from pytest_modelhealth.run.judging import conclude
from pytest_modelhealth.spec.options import Options, Steps, validated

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
    settings = Options(model=model, **validated(options))
    hook = current_hooks()
    return Recording(Follower(settings, Steps(steps), Path.cwd(), folder, hook), hook)


class Recording:
    """What `record` returns. Read `health` and `dump` after its block."""

    def __init__(self, follower: Follower, hook: Hooks) -> None:
        self._follower: Follower | None = follower
        self._options, self._hook = follower.options, hook
        self._record: Record | None = None
        self._folder: Path | None = None
        self._prediction: Any = None
        self._no_step: ModelHealthError | None = None
        self._has_started = self._has_failed = False

    def __enter__(self) -> Recording:
        if self._has_started or self._follower is None:
            raise ModelHealthError("A recording runs once. Call record again for another block.")
        self._has_started = True
        self._follower.start()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        follower, self._follower = self._follower, None  # and with it, the model
        if follower is None:
            return
        # The loop's own error is the one to show.
        with nullcontext() if error is None else suppress(ModelHealthError):
            follower.close(error)
            self._has_failed = follower.has_failed
            self._record, self._folder = follower.session.record(), follower.folder
            self._prediction, self._no_step = follower.session.prediction, follower.why_no_step()

    @cached_property
    def dump(self) -> DumpAnalyzer:
        """On rank 0 it holds all ranks, once they have finished. On another, that rank alone."""
        __tracebackhide__ = True
        if self._record is None:
            raise ModelHealthError("The recording is not over. Read it after its with block.")
        run = self._record.header.run
        if run.rank or run.world_size == 1 or self._folder is None or self._no_step:
            partial = "The dump is partial: the run did not finish." if self._has_failed else None
            return DumpAnalyzer._of([self._record], partial)
        folder = self._folder
        timeout.wait_until(lambda: _is_over(folder), timeout.time_limit())
        return DumpAnalyzer(folder)

    @cached_property
    def health(self) -> Health:
        """Only rank 0 judges. On the others it has their own numbers and no findings."""
        __tracebackhide__ = True
        dump = self.dump
        if self._no_step:
            raise self._no_step
        if dump._is_awaited:
            raise ModelHealthError(
                f"Rank 0 waited {timeout.time_limit():g} s for the others. {dump.partial} "
                f"What was recorded is in {self._folder}, which all ranks must share. "
                f"{timeout.ADVICE}"
            )
        prediction = self._prediction
        predict = None if prediction is None else lambda: prediction
        if dump.get_ranks()[0]:
            elsewhere = Verdict(skipped=dict.fromkeys(CHECK_KINDS, "only rank 0 reports"))
            return Health(dump, elsewhere, predict)
        return conclude(dump, self._options, self._hook, predict)


def _is_over(folder: Path) -> bool:
    with suppress(ModelHealthError):  # a rank may be replacing its part of an earlier run just now
        return not DumpAnalyzer(folder)._is_awaited
    return False
