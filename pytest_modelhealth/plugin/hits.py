"""Shows watchpoint hits as a table under `assert hits == []`."""

from __future__ import annotations

from pytest_modelhealth.dump.hits import WatchpointHit, table


def hits_table(op: str, left: object, right: object) -> list[str] | None:
    if op != "==" or not isinstance(left, list) or not isinstance(right, list) or (left and right):
        return None
    hits = left or right
    if not hits or not all(isinstance(hit, WatchpointHit) for hit in hits):
        return None
    first = hits[0]
    summary = f"no watchpoint hits, but found {len(hits):,}; first: {first.watchpoint.name}"
    return [f"{summary} on {first.tensor.name}", *table(hits)]
