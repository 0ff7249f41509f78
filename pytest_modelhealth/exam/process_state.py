"""What a run changes in this process, and puts back: the import path, device and random state."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pytest_modelhealth.backends.devices import current_device, is_available
from pytest_modelhealth.backends.seeding import seeded
from pytest_modelhealth.spec.config.user_code import importable
from pytest_modelhealth.spec.options import Options


@contextmanager
def prepared(options: Options, root: Path) -> Iterator[str]:
    """Gives the device really used: the CPU, where the one asked for is missing."""
    device = options.device if is_available(options.device) else "cpu"
    with importable(options.user_dir, root), current_device(device), seeded(options.seed):
        yield device
