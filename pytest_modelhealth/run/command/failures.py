"""Says what went wrong with a command, from how it ended and what its processes left."""

from __future__ import annotations

import re
import shutil
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

from pytest_modelhealth.dump.analyzer import DumpAnalyzer
from pytest_modelhealth.dump.disk.folder import read_manifest
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.redaction import redact
from pytest_modelhealth.run import timeout
from pytest_modelhealth.run.command.child_folder import ChildFolder, Outcome

_TAIL_BYTES, _TAIL_LINES, _LINE_LENGTH = 2**16, 40, 300
_NAMED_RANKS = 4
_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# In a traceback, and behind torchrun's "[rank1]: " too.
_OUR_FRAMES = re.compile(
    r'^(.*)File ".*\Wsite\Wpytest_modelhealth\W.*\n(?:\1  .*\n)*', re.MULTILINE
)
_FIRST_TO_FAIL = re.compile(r"first observed failure.*?\brank\s*:\s*(\d+)", re.DOTALL)  # torchrun


def problem(child_folder: ChildFolder, status: int | None, silent_for: float | None) -> str | None:
    """None if the dump can be judged. `silent_for` is the time limit, if that ran out."""
    outcomes = child_folder.outcomes()
    has_all = bool(outcomes) and len(outcomes) >= outcomes[0].world_size
    no_step = next((one.no_step for one in outcomes if one.no_step), None)
    if child_folder.is_settled() or (has_all and any(one.is_explained for one in outcomes)):
        return no_step
    if silent_for is not None:
        return (
            f"The command made no optimizer step for {silent_for:g} s, and was stopped. "
            f"{timeout.ADVICE}"
        )
    if status:
        crash = f"The command {_ending(status)} before it had made its steps."
        return " ".join([crash, *_by_rank(child_folder, outcomes)])
    if no_step or (has_all and child_folder.trainings()):
        return no_step
    if child_folder.trainings():
        return " ".join(
            ["A process of the command died as it trained.", *_by_rank(child_folder, outcomes)]
        )
    if child_folder.progress() is None:
        return (
            "No optimizer step was recorded: the command ended, and no Python in it imported "
            "torch. The recorder is loaded through PYTHONPATH, so python -I, -E or -S, a container "
            "or another machine hides a program from it."
        )
    return "No optimizer step was recorded: the command ended without training."


def _ending(status: int) -> str:
    with suppress(ValueError):
        return f"was killed by {signal.Signals(-status).name}"
    return f"failed with exit status {status}"


def _by_rank(child_folder: ChildFolder, outcomes: list[Outcome]) -> list[str]:
    """When a rank dies the others fail too, and only the launcher knows which went first."""
    raised = [one for one in outcomes if one.raised][:_NAMED_RANKS]
    first = _FIRST_TO_FAIL.search(_tail(child_folder.output))
    if first:
        raised = [one for one in outcomes if one.raised and one.rank == int(first[1])]
        if not raised:
            return [f"Rank {first[1]} died first."]
    return [
        f"{f'Rank {one.rank}' if one.world_size > 1 else 'It'} raised "
        f"{redact(str(one.raised)).strip().splitlines()[0]:.200}"
        for one in raised
    ]


def remains(child_folder: ChildFolder, wanted: Path | None) -> str:
    """Where the finished steps are. Those of a distributed run are worth keeping unasked."""
    training = child_folder.last_training()
    if training is None:
        return ""
    folder = training.dump(wanted)
    is_kept = folder == wanted
    try:
        if read_manifest(folder).run_id != training.run_id:
            return ""  # an earlier run's
        dump = DumpAnalyzer(folder)
    except ModelHealthError:
        return ""
    is_distributed = dump._records[0].header.run.world_size > 1
    if not dump.get_iterations() or not (wanted or is_distributed):
        return (dump.partial or "") if is_distributed else ""
    if not is_kept:
        folder = Path(shutil.move(folder, tempfile.mkdtemp(prefix="modelhealth-partial-")))
    return f"{dump.partial or ''} The finished steps are in {folder}".lstrip()


def end_of(output: Path, command: str) -> str:
    """The last lines, as a terminal would show them after progress bars have redrawn."""
    text = redact(_OUR_FRAMES.sub("", _tail(output)), command)
    lines = [line.rstrip().rpartition("\r")[2][:_LINE_LENGTH] for line in text.split("\n")]
    shown = [f"  {line}" for line in lines if line][-_TAIL_LINES:]
    return "\n".join(shown) or "  (it printed nothing)"


def _tail(output: Path) -> str:
    with output.open("rb") as file:
        file.seek(max(0, output.stat().st_size - _TAIL_BYTES))
        return _ESCAPES.sub("", file.read(_TAIL_BYTES).decode(errors="replace"))
