"""What `record` and `train=` share. A child process imports this, so it needs no pluggy."""

from __future__ import annotations

from pathlib import Path

from pytest_modelhealth.backends.torch.loops import ranks
from pytest_modelhealth.backends.torch.loops.session import Session
from pytest_modelhealth.dump.records import Record
from pytest_modelhealth.dump.storage import FolderStore
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.exam.judging import close_record, open_record
from pytest_modelhealth.spec.options import Options


def open_part(options: Options, folder: Path | None, run_id: str | None) -> Record:
    """This rank's record. It has a seed only if the caller sets one."""
    record = open_record(options, None)
    run = record.header.run
    run.seed, (run.rank, run.world_size) = None, ranks.place()
    if folder is not None:
        record.store = FolderStore(folder, run.rank, run.world_size, run_id)
    return record


def close_session(session: Session, options: Options, *, probe: bool) -> None:
    __tracebackhide__ = True
    try:
        session.finish(probe=probe)
    finally:
        run = session.record().header.run
        if options.device == "cpu":  # nobody asked for one: the program chose
            run.requested_device = run.device
        close_record(session.record(), options, saved=False)


def why_no_step(session: Session) -> ModelHealthError | None:
    """The error for a run in which nothing was recorded."""
    if any(one.was_recorded for one in session.models.tracked):
        return None
    try:
        session.models.require_component()
    except ModelHealthError as error:
        return error
    if session.lead:
        cause = f"the loop ended after {session.lead} steps, before those that steps= asks for"
    elif session.overflows:
        cause = (
            f"the loss scaler skipped all {session.overflows} steps as it searched for its scale. "
            "Train for longer, or lower its init_scale"
        )
    elif session.roster.steps_made():
        cause = "an optimizer steps, but on tensors that belong to no torch.nn.Module"
    elif session.tally.backward_passes:
        cause = "backward passes ran, but optimizer.step() was never called"
    else:
        cause = "the code never called backward() or the step() of a torch.optim.Optimizer"
    return ModelHealthError(f"No optimizer step was recorded: {cause}.")
