"""What surrounds a run, as opposed to the options of the test itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal


@dataclass(frozen=True)
class Setting:
    hook: Any  # `item.ihook` under pytest, else `hooks.standalone_hook()`
    root: Path = field(default_factory=Path.cwd)  # relative paths start here
    defaults: Mapping[str, Any] = field(default_factory=dict)  # weaker than a config file
    missing_device: Literal["cpu", "skip", "fail"] = "cpu"
    dump_to: Path | None = None
