"""A drawn batch of several parts."""

from __future__ import annotations

from typing import Any

IGNORED = -100  # the label that cross-entropy skips


class Fields(dict[str, Any]):
    """Drawn values under their customary names, which a run fits to the model's `forward`.

    `targets` is what a loss should compare the output with, or None. For next-token labels it is
    already shifted, while the key `labels` is not, because Hugging Face models shift by themselves.
    """

    targets: Any = None
