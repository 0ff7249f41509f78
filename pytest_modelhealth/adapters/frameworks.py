"""Picks the built-in backend for a model, importing only the framework that it comes from."""

from __future__ import annotations

import sys

from pytest_modelhealth.adapters.job import Backend
from pytest_modelhealth.dump.names import base_named
from pytest_modelhealth.hookimpl import hookimpl


@hookimpl(trylast=True)
def pytest_modelhealth_backend(model: object) -> Backend | None:
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from pytest_modelhealth.adapters.torch.runner import run

        return run
    if is_thincs(model):
        from pytest_modelhealth.adapters.thinc import runner

        return runner.run
    return None


def is_thincs(model: object) -> bool:
    """Whether this is a Thinc model or a spaCy pipeline."""
    return base_named(model, "thinc.model.Model", "spacy.language.Language") is not None
