"""From a dump to findings. Each kind is named by its file in `kinds/`, or by its folder of files.

This module imports no numpy, so that a kind can be looked up while pytest collects.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pkgutil import iter_modules
from typing import Any

from pytest_modelhealth.errors import ModelHealthError, did_you_mean

CHECK_KINDS = tuple(
    module.name.replace("_", "-") for module in iter_modules([os.path.join(__path__[0], "kinds")])
)
GATE_KINDS = ("drift", "structure")
KINDS = (*CHECK_KINDS, "watchpoint", *GATE_KINDS)


def check_kind(kind: object, known: Sequence[str], where: str) -> None:
    if kind not in known:
        raise ModelHealthError(
            f"{where}: unknown kind {kind!r}.{did_you_mean(kind, known)} "
            f"The kinds are {', '.join(known)}."
        )


@dataclass(frozen=True)
class Allow:
    """Accepts findings of one kind, and their symptoms, in the layers and all below them."""

    kind: str
    layers: Any = "**"
    _: KW_ONLY
    reason: str

    def __post_init__(self) -> None:
        check_kind(self.kind, KINDS, "Allow")
        if not isinstance(self.reason, str) or not self.reason.strip():
            raise ModelHealthError(f"Allow({self.kind!r}) needs a reason: say why it is intended.")
