"""The folder through which the launcher and the command's processes talk, in plain JSON."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pytest_modelhealth.adapters.torch.parity.copies import Rerun
from pytest_modelhealth.checks import Allow
from pytest_modelhealth.checks.kinds.mismatch.declared import Compared
from pytest_modelhealth.dump.names import selects
from pytest_modelhealth.errors import ArgumentError
from pytest_modelhealth.files import draft_beside, write_atomically
from pytest_modelhealth.spec.comparisons import Comparison
from pytest_modelhealth.spec.options import Options, validated

_PLAIN = (
    "steps",
    "seed",
    "device",
    "checks",
    "component",
    "output",
    "causal",
    "padding_mask",
    "batch_dim",
)


@dataclass(frozen=True)
class ChildConfig:
    options: Options
    root: Path
    dump: Path | None  # where the user wants it
    launcher: int  # its process id
    rerun: Rerun | None = None
    compared: tuple[Compared, ...] = ()


@dataclass(frozen=True)
class Outcome:
    """What one process says of itself as it ends."""

    rank: int
    world_size: int
    was_stopped: bool = False  # by us, as opposed to ending or failing by itself
    refusal: str | None = None  # what was wrong with the options
    no_step: str | None = None  # why it has no step to show
    raised: str | None = None  # the exception that ended it
    is_explained: bool = False  # a recorded fault accounts for that exception


@dataclass(frozen=True)
class Training:
    """One of a command's trainings, with all of its ranks. They are numbered as they begin."""

    folder: Path
    number: int

    def dump(self, wanted: Path | None) -> Path:
        return wanted if wanted and self.number == 0 else self.folder / "dump"

    @property
    def run_id(self) -> str:
        return f"{self.folder.parent.name}-{self.number}"

    def pids(self) -> list[int]:
        return [int(path.suffix[1:]) for path in self.folder.glob("pid.*")]

    def outcomes(self) -> list[Outcome]:
        return _read_outcomes(self.folder)

    def is_settled(self) -> bool:
        return _is_settled(self.outcomes())


class ChildFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.output = folder / "output.txt"
        self._progress = folder / "progress"

    def write_config(self, order: ChildConfig) -> None:
        options = order.options
        plain = {name: getattr(options, name) for name in _PLAIN}
        content = {
            "options": {k: v for k, v in plain.items() if v != getattr(Options, k)},
            "keep": _encoded(options.keep),
            "allow": [[one.kind, _encoded(one.layers), one.reason] for one in options.allow],
            "compare": list(map(_as_text, options.comparisons())),
            "sketching": options.sketching,
            "rerun": order.rerun and asdict(order.rerun),
            "compared": list(map(asdict, order.compared)),
            "root": str(order.root),
            "dump": order.dump and str(order.dump),
            "launcher": order.launcher,
        }
        write_atomically(self.folder / "order.json", json.dumps(content))

    def read_config(self) -> ChildConfig:
        content = json.loads((self.folder / "order.json").read_bytes())
        allow = [
            Allow(kind, _decoded(layers), reason=reason)
            for kind, layers, reason in content["allow"]
        ]
        given = content["options"] | {"keep": _decoded(content["keep"]), "allow": allow}
        root, dump = Path(content["root"]), content["dump"] and Path(content["dump"])
        given["compare"] = [Comparison(**json.loads(text)) for text in content["compare"]]
        rerun = content["rerun"] and Rerun(**content["rerun"])
        compared = tuple(Compared(**fields) for fields in content["compared"])
        options = Options(**validated(given), sketching=content["sketching"])
        return ChildConfig(options, root, dump, content["launcher"], rerun, compared)

    def note_progress(self) -> None:
        self._progress.touch()

    def progress(self) -> int | None:
        """A number that changes with each step. None until a process has imported torch."""
        return self._progress.stat().st_mtime_ns if self._progress.exists() else None

    def join(self, rank: int, world_size: int) -> Training:
        """The first training of this size that lacks this rank, or else a new one."""
        number = 0
        while True:
            folder = self.folder / f"training-{number}"
            if not folder.exists():
                (draft := draft_beside(folder)).mkdir()
                (draft / f"of-{world_size}").mkdir()
                with suppress(OSError):  # another process was first
                    draft.rename(folder)
            with suppress(FileExistsError, FileNotFoundError):
                (folder / f"of-{world_size}" / str(rank)).touch(exist_ok=False)
                (folder / f"pid.{os.getpid()}").touch()
                return Training(folder, number)
            number += 1

    def trainings(self) -> list[Training]:
        count = len(list(self.folder.glob("training-*")))
        return [Training(self.folder / f"training-{number}", number) for number in range(count)]

    def last_training(self) -> Training | None:
        """The one that we stopped, or else the last to begin."""
        return max(self.trainings(), key=lambda one: (one.is_settled(), one.number), default=None)

    def write_outcome(self, outcome: Outcome, training: Training | None) -> None:
        folder = training.folder if training else self.folder
        write_atomically(folder / f"outcome-{os.getpid()}.json", json.dumps(asdict(outcome)))

    def outcomes(self) -> list[Outcome]:
        """Those of the last training, or of processes that had no model if one was stopped."""
        others, training = _read_outcomes(self.folder), self.last_training()
        if training and (training.is_settled() or not _is_settled(others)):
            return training.outcomes()
        return others

    def is_settled(self) -> bool:
        return _is_settled(self.outcomes())


def _read_outcomes(folder: Path) -> list[Outcome]:
    found = [Outcome(**json.loads(path.read_bytes())) for path in folder.glob("outcome-*.json")]
    return sorted(found, key=lambda one: one.rank)


def _is_settled(outcomes: list[Outcome]) -> bool:
    """Whether every rank has been stopped."""
    stopped = [one for one in outcomes if one.was_stopped]
    return bool(stopped) and len(stopped) >= stopped[0].world_size


def _as_text(comparison: Comparison) -> str:
    try:
        return json.dumps(vars(comparison))
    except TypeError:
        raise ArgumentError(
            f"{comparison} cannot be sent to a command's process. Give a function by its dotted "
            "name, as in 'my_package.decode', and other arguments as numbers or strings. "
            "Or pass a function as train=."
        ) from None


def _encoded(selector: Any) -> Any:
    if isinstance(selector, list | tuple | set | frozenset):
        return list(map(_encoded, selector))
    if isinstance(selector, re.Pattern):
        return {"regex": selector.pattern, "flags": selector.flags}
    if isinstance(selector, type):
        return {"module": selector.__module__, "class": selector.__qualname__}
    if selector is not None and not isinstance(selector, bool):
        selects(selector, "")  # it refuses whatever is no selector
    return selector


def _decoded(selector: Any) -> Any:
    if isinstance(selector, list):
        return list(map(_decoded, selector))
    if not isinstance(selector, dict):
        return selector
    if "regex" in selector:
        return re.compile(selector["regex"], selector["flags"])
    # Classes are matched by their names, so a namesake serves, and nothing needs importing.
    return type(selector["class"], (), {"__module__": selector["module"]})
