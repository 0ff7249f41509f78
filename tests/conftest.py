"""pytester drops the modules that a run imports first, and two copies of ours would not fit."""

import pkgutil
from importlib import import_module
from importlib.util import find_spec

import pytest

import pytest_modelhealth
from pytest_modelhealth.checks.probing import ProbeLog

OPTIONAL = {"thinc": "spacy", "triton": "triton"}

for module in pkgutil.walk_packages(pytest_modelhealth.__path__, "pytest_modelhealth."):
    is_script = module.name.endswith(("__main__", "sitecustomize"))
    needs = [library for word, library in OPTIONAL.items() if word in module.name]
    if not is_script and all(map(find_spec, needs)):
        import_module(module.name)


@pytest.fixture(autouse=True)
def _errors_of_probes_raise(monkeypatch):
    """For a user, a bug in a probe only skips its check. Here it must fail the test."""

    def explain(error):
        raise error

    monkeypatch.setattr(ProbeLog, "explain", staticmethod(explain))
