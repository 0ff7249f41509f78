"""Picks the built-in backend for a model, importing only the framework that it comes from."""

from __future__ import annotations

import sys

from pytest_modelhealth.backends.job import Backend
from pytest_modelhealth.hookspecs import hookimpl


@hookimpl(trylast=True)
def pytest_modelhealth_backend(model: object) -> Backend | None:
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from pytest_modelhealth.backends.torch.backend import run

        return run
    return None
