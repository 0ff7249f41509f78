"""Two routes through one model that must agree, for the option `compare`."""

from pytest_modelhealth.spec.comparisons import (
    accumulated,
    cached,
    compiled,
    differs,
    route,
    training,
    variant,
)

__all__ = ["accumulated", "cached", "compiled", "differs", "route", "training", "variant"]
