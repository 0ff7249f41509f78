"""What surrounds a run, as opposed to the options of the test itself, and what it puts back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pytest_modelhealth.adapters.devices import current_device, is_available, seeded
from pytest_modelhealth.adapters.job import Callbacks
from pytest_modelhealth.adapters.torch.parity.copies import Rerun
from pytest_modelhealth.checks.kinds.mismatch.declared import Compared
from pytest_modelhealth.run.hooks import Hooks, Review
from pytest_modelhealth.spec.config.user_code import importable
from pytest_modelhealth.spec.options import Options


@dataclass(frozen=True)
class RunContext:
    hook: Hooks
    root: Path = field(default_factory=Path.cwd)  # relative paths start here
    defaults: Mapping[str, Any] = field(default_factory=dict)  # weaker than a config file
    missing_device: Literal["cpu", "skip", "fail"] = "cpu"
    dump_to: Path | None = None
    rerun: Rerun | None = None
    compared: tuple[Compared, ...] = ()  # by reruns before this run, for its dump

    def followed_by(self, callbacks: Callbacks) -> RunContext:
        return replace(self, hook=replace(self.hook, callbacks=(*self.hook.callbacks, callbacks)))

    def reviewed_by(self, review: Review) -> RunContext:
        return replace(self, hook=replace(self.hook, reviews=(*self.hook.reviews, review)))

    def repeated(self) -> RunContext:
        """For a further run of the same test. It trains as the first did, and is not judged."""
        return replace(self, hook=Hooks(self.hook.relay, is_repeat=True), dump_to=None)


@contextmanager
def prepared(options: Options, root: Path) -> Iterator[str]:
    """Gives the device really used: the CPU, where the one asked for is missing."""
    device = options.device if is_available(options.device) else "cpu"
    with importable(options.user_dir, root), current_device(device), seeded(options.seed):
        yield device
