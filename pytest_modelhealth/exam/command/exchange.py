"""The folder through which the launcher and the command's processes talk, in plain JSON."""

from __future__ import annotations

import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pytest_modelhealth.dump.finding import Allow
from pytest_modelhealth.dump.names import selects
from pytest_modelhealth.files import write_atomically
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
class Order:
    options: Options
    root: Path
    dump: Path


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


class Exchange:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.run_id = folder.name
        self.output = folder / "output.txt"
        self._progress = folder / "progress"

    def write_order(self, order: Order) -> None:
        options = order.options
        plain = {name: getattr(options, name) for name in _PLAIN}
        content = {
            "options": {k: v for k, v in plain.items() if v != getattr(Options, k)},
            "keep": _encoded(options.keep),
            "allow": [[one.kind, _encoded(one.layers), one.reason] for one in options.allow],
            "root": str(order.root),
            "dump": str(order.dump),
        }
        write_atomically(self.folder / "order.json", json.dumps(content))

    def read_order(self) -> Order:
        content = json.loads((self.folder / "order.json").read_bytes())
        allow = [
            Allow(kind, _decoded(layers), reason=reason)
            for kind, layers, reason in content["allow"]
        ]
        given = content["options"] | {"keep": _decoded(content["keep"]), "allow": allow}
        return Order(Options(**validated(given)), Path(content["root"]), Path(content["dump"]))

    def note_progress(self) -> None:
        self._progress.touch()

    def progress(self) -> int | None:
        """A number that changes with each step. None until a process has imported torch."""
        return self._progress.stat().st_mtime_ns if self._progress.exists() else None

    def claim(self, rank: int) -> bool:
        """A command may train several times. The first process to start is the one recorded."""
        try:
            (self.folder / f"claim-{rank}").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def has_claims(self) -> bool:
        return any(self.folder.glob("claim-*"))

    def write_outcome(self, outcome: Outcome, *, is_recorded: bool) -> None:
        name = f"outcome-{outcome.rank}" if is_recorded else f"bystander-{os.getpid()}"
        write_atomically(self.folder / f"{name}.json", json.dumps(asdict(outcome)))

    def outcomes(self) -> list[Outcome]:
        """Those of the recorded processes, or of the others if none was recorded."""
        paths = self.folder.glob("outcome-*.json" if self.has_claims() else "bystander-*.json")
        found = [Outcome(**json.loads(path.read_bytes())) for path in paths]
        return sorted(found, key=lambda one: one.rank)

    def is_settled(self) -> bool:
        """Whether every rank has been stopped."""
        stopped = [one for one in self.outcomes() if one.was_stopped]
        return bool(stopped) and len(stopped) >= stopped[0].world_size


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
