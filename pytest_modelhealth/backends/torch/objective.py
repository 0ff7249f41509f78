"""The forward pass and the loss of each micro-batch."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from pytest_modelhealth.backends.job import Job
from pytest_modelhealth.backends.locations import starts_user_code
from pytest_modelhealth.backends.torch.feeding import Feed
from pytest_modelhealth.backends.torch.inference.losses import scalar_loss

starts_user_code(__file__)

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Objective:
    def __init__(self, model: nn.Module, job: Job) -> None:
        self.model = model
        self._options = job.options
        self._device = torch.device(job.record.header.run.device)
        self.feed = Feed(model, job.options, self._device, job.record.header.run.inferred)
        job.record.header.skipped.update(self.feed.skipped)

    def autocast(self) -> AbstractContextManager[Any]:
        if self._options.precision is None:
            return nullcontext()
        return torch.autocast(self._device.type, _AUTOCAST[self._options.precision])

    def loss(self, batch: Any) -> torch.Tensor:
        __tracebackhide__ = True
        with self.autocast():
            if self._options.compute_loss is None:
                return self.feed.loss(self.feed.forward(self.model, batch), batch)
            loss = self._options.compute_loss(self.model, batch.inputs, batch.targets)
        return scalar_loss(loss, "The value of compute_loss")
