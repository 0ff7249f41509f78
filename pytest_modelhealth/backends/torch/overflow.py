"""When a step that the loss scaler skipped is tried again."""

from __future__ import annotations

from torch import Tensor

# The scaler starts at 65,536 and halves on each overflow. Below this, the fault is the model's.
_SMALLEST_SCALE = 2.0**-4


def may_retry(scale: float, loss: Tensor | None) -> bool:
    """Whether an overflow is the loss scale's doing rather than the model's."""
    return scale > _SMALLEST_SCALE and (loss is None or bool(loss.isfinite()))
