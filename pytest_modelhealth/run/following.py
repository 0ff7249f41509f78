"""Follows a loop in this process. A child process imports this, so it must not need pluggy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from pytest_modelhealth.adapters.job import Callbacks
from pytest_modelhealth.adapters.torch.loops import ranks
from pytest_modelhealth.adapters.torch.loops.hooks import probing
from pytest_modelhealth.adapters.torch.loops.session import MAX_OPTIMIZER_LAG, Session
from pytest_modelhealth.adapters.torch.parity.comparisons import make_comparisons
from pytest_modelhealth.checks.kinds.mismatch.declared import Compared
from pytest_modelhealth.dump.facts import write_facts
from pytest_modelhealth.dump.records import Record
from pytest_modelhealth.dump.storage import FolderStore
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.run.judging import close_record, open_record
from pytest_modelhealth.spec.options import Options, Steps

MOST_BACKWARD_PASSES = 2048  # with no step, before that is not taken for accumulation


class StopTraining(SystemExit):
    """Unwinds the program as `sys.exit(0)` would, past its `except Exception` clauses."""


class Follower:
    """Records a loop from `start` to `close`, and lets it run on."""

    def __init__(
        self,
        options: Options,
        steps: Steps,
        root: Path,
        folder: Path | None,
        callbacks: Callbacks | None = None,
    ) -> None:
        self.options, self.folder = options, folder
        self.session = Session(options, steps, root, self._open, callbacks, self._on_event)
        self.is_closed = self.has_failed = False

    def start(self) -> None:
        self.session.start()

    def close(self, error: BaseException | None = None, *, probe: bool = True) -> None:
        """`error` is what ended the loop, if anything did."""
        __tracebackhide__ = True
        if self.is_closed:
            return
        self.is_closed = True
        is_exit = isinstance(error, SystemExit) and not error.code
        self.has_failed = error is not None and not is_exit
        try:
            self.session.finish(probe=probe and error is None)
            if probe and error is None:
                self._compare()
        finally:
            record = self.session.record()
            self._describe(record)
            if self.has_failed and isinstance(record.store, FolderStore):
                record.store.fail()
            close_record(record, self.options, saved=False)

    def why_no_step(self) -> ModelHealthError | None:
        """The error for a run in which nothing was recorded."""
        session = self.session
        if any(one.was_recorded for one in session.models.recorded):
            return None
        if error := session.models.missed_component():
            return error
        if session.lead:
            cause = f"the loop ended after {session.lead} steps, before those that steps= asks for"
        elif session.overflows:
            cause = (
                f"the loss scaler skipped all {session.overflows} steps as it searched for its "
                "scale. Train for longer, or lower its init_scale"
            )
        elif session.optimizers.steps_made:
            cause = (
                "an optimizer steps, but not on the parameters of a torch.nn.Module that is "
                "called. If it holds float32 copies of them, turn half precision off for this run"
            )
        elif passes := session.loss_sum.backward_passes:
            cause = (
                f"the code called backward() {passes:,} times, but never optimizer.step(). "
                "Updates written by hand are not followed: use torch.optim.SGD for this run"
            )
        else:
            cause = "the code never called backward() or the step() of a torch.optim.Optimizer"
        return ModelHealthError(f"No optimizer step was recorded: {cause}.")

    def _on_event(self) -> None:
        """A backward pass or a step has ended."""

    def _compare(self) -> None:
        """On the outermost call that involves the most parameters."""
        __tracebackhide__ = True
        recorded, wanted = self.session.models.recorded, self.options.comparisons()
        calls = [(one, call) for one in recorded for call in one.recorder.first_calls.values()]
        if wanted and calls:
            sizes = [sum(p.numel() for p in call.layer.module.parameters()) for _, call in calls]
            model, call = calls[sizes.index(max(sizes))]
            with probing(model.layout), ranks.collectives_refused():
                make_comparisons(wanted, model.subject, call)

    def _describe(self, record: Record) -> None:
        run = record.header.run
        if self.options.device == "cpu":  # nobody asked for one: the program chose
            run.requested_device = run.device
        run.seed = None

    def _open(self) -> Record:
        record = open_record(self.options, None)
        run = record.header.run
        run.precision, (run.rank, run.world_size) = "fp32", ranks.place()
        run_id = self._join(run.rank, run.world_size)
        if self.folder is not None:
            record.store = FolderStore(self.folder, run.rank, run.world_size, run_id)
        return record

    def _join(self, rank: int, world_size: int) -> str | None:
        """The run's name, which ranks share. They need a folder to meet in."""
        if world_size == 1:
            return None
        run_id = ranks.shared_run_id(self.folder.name if self.folder else "")
        self.folder = self.folder or ranks.meeting_place(run_id, removes=rank == 0)
        return run_id


class Stopper(Follower):
    """Ends a seeded program after `options.steps` steps of each optimizer."""

    def __init__(
        self,
        options: Options,
        root: Path,
        folder: Path | None,
        callbacks: Callbacks | None = None,
        on_step: Callable[[], None] = lambda: None,
        compared: Sequence[Compared] = (),
    ) -> None:
        super().__init__(options, Steps(options.steps), root, folder, callbacks)
        self.has_stopped = False
        self._on_step, self._compared = on_step, compared
        self._lead = 0
        self._in_vain = 0  # steps in a row that brought the recording no further

    @property
    def explains_errors(self) -> bool:
        """Whether a fault was recorded that makes healthy code raise, as NaN does."""
        return any(one.prober.explains_errors() for one in self.session.models.recorded)

    def _on_event(self) -> None:
        __tracebackhide__ = True
        session = self.session
        if passes := session.loss_sum.backward_passes:
            if passes >= MOST_BACKWARD_PASSES:
                self.has_stopped = True
                self._stop(probe=False)
            return
        self._on_step()
        self._in_vain = 0 if session.lead > self._lead else self._in_vain + 1
        self._lead = session.lead
        most = max(MAX_OPTIMIZER_LAG * self.options.steps, 100) + len(session.optimizers.alive())
        if session.is_complete or self._in_vain >= most:
            self.has_stopped = True
            self._stop()

    def _stop(self, *, probe: bool = True) -> None:
        __tracebackhide__ = True
        self.close(probe=probe)  # here, since a trainer dismantles its model on the way out
        raise StopTraining

    def _describe(self, record: Record) -> None:
        super()._describe(record)
        if self._compared:
            write_facts(record.header, Compared, *self._compared)
        run, made = record.header.run, self.session.lead
        run.seed, run.reinitialised = self.options.seed, self.session.models.were_built_here
        if made < self.options.steps:
            run.inferred["steps"] = f"{made}, as the program ended before {self.options.steps}"
