"""pytester drops the modules that a run imports first, and two copies of ours would not fit."""

import pkgutil
from contextlib import suppress
from importlib import import_module

import pytest

import pytest_modelhealth
from pytest_modelhealth.checks.probing import ProbeLog

for module in pkgutil.walk_packages(pytest_modelhealth.__path__, "pytest_modelhealth."):
    if not module.name.endswith("__main__"):
        with suppress(ModuleNotFoundError):  # it needs an extra that is not installed
            import_module(module.name)


@pytest.fixture(autouse=True)
def _errors_of_probes_raise(monkeypatch):
    """For a user, a bug in a probe only skips its check. Here it must fail the test."""

    def explain(error):
        raise error

    monkeypatch.setattr(ProbeLog, "explain", staticmethod(explain))
