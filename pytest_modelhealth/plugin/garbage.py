"""Frees finished runs. They hold reference cycles, and Python's collector cannot see their size."""

from __future__ import annotations

import gc

import pytest

_UNCOLLECTED = pytest.StashKey[int]()
_MOST_PARAMETERS = 4_000_000
_LEAST_PER_RUN = 200_000  # a tiny model still leaves its record and activations


def leave(config: pytest.Config, parameters: int) -> None:
    config.stash[_UNCOLLECTED] = config.stash.get(_UNCOLLECTED, 0) + max(parameters, _LEAST_PER_RUN)


def collect_if_due(config: pytest.Config) -> None:
    """A full collection takes as long as a small run, so it is not made before each one."""
    if config.stash.get(_UNCOLLECTED, 0) >= _MOST_PARAMETERS:
        config.stash[_UNCOLLECTED] = 0
        gc.collect()
