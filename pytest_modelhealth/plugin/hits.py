"""Shows watchpoint hits as a table under `assert hits == []`."""

from __future__ import annotations

import pytest

from pytest_modelhealth.dump.watchpoints import WatchpointHit, table

_LAST_TABLE: pytest.StashKey[list[str]] = pytest.StashKey()


def hits_table(config: pytest.Config, op: str, left: object, right: object) -> list[str] | None:
    if op != "==" or not isinstance(left, list) or not isinstance(right, list) or (left and right):
        return None
    hits = left or right
    if not hits or not all(isinstance(hit, WatchpointHit) for hit in hits):
        return None
    first = hits[0]
    summary = f"no watchpoint hits, but found {len(hits):,}; first: {first.watchpoint.name}"
    config.stash[_LAST_TABLE] = [f"{summary} on {first.tensor.name}", *table(hits)]
    return list(config.stash[_LAST_TABLE])


def restore_table(config: pytest.Config, error: BaseException) -> None:
    """pytest cuts an explanation at eight lines. Put back the rows that it took."""
    lines = config.stash.get(_LAST_TABLE, None)
    if lines and isinstance(error, AssertionError):
        before, summary, after = str(error).partition(lines[0])
        if summary and "output truncated" in after:
            error.args = (before + "\n  ".join(lines),)
