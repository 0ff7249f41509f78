"""Hypothesis strategies over configs and batches, for `@given` with `examine`."""

from pytest_modelhealth.spec.strategies import batches, configs, settings

__all__ = ["batches", "configs", "settings"]
