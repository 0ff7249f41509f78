"""The loss of the step in progress, and the scale on it."""

from __future__ import annotations

import torch

from pytest_modelhealth.backends.tensors.unpacking import local


class Tally:
    """Sums the losses since the last step. Optimizers that step in a row share the sum."""

    def __init__(self) -> None:
        self.backward_passes = 0  # since the last step of any optimizer
        self.next_scaler: torch.amp.GradScaler | None = None
        self.scaler: torch.amp.GradScaler | None = None
        self._total: torch.Tensor | None = None
        self._scale: float | None = None

    def add(self, losses: list[torch.Tensor]) -> None:
        if not self.backward_passes:
            self._total = self._scale = self.scaler = None
        self.backward_passes += 1
        self.scaler, self.next_scaler = self.next_scaler or self.scaler, None
        for loss in losses:
            value = local(loss).detach().reshape(())
            value = value.to(torch.promote_types(value.dtype, torch.float32), copy=True)
            self._total = value if self._total is None else self._total + value.to(self._total)

    @property
    def scale(self) -> float:
        """Read it before the scaler's `update`."""
        if self._scale is None:
            self._scale = self.scaler.get_scale() if self.scaler else 1.0
        return self._scale

    @property
    def loss(self) -> torch.Tensor | None:
        return self._total if self._total is None or self.scale == 1 else self._total / self.scale
