"""pytester drops the modules that a run imports first, and two copies of ours would not fit."""

import pkgutil
from importlib import import_module
from importlib.util import find_spec

import pytest_modelhealth

for module in pkgutil.walk_packages(pytest_modelhealth.__path__, "pytest_modelhealth."):
    is_script = module.name.endswith(("__main__", "sitecustomize"))
    if not is_script and ("thinc" not in module.name or find_spec("spacy")):
        import_module(module.name)
