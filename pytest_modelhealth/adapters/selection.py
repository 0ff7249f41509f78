"""The layers and parameters that `keep=` picks."""

from __future__ import annotations

from typing import Any

from pytest_modelhealth.dump.names import entries, is_exclusion, selects
from pytest_modelhealth.dump.records import Header
from pytest_modelhealth.errors import ModelHealthError, did_you_mean


def selected(header: Header, keep: Any) -> set[str]:
    keep = "**" if keep is True else keep
    names = {
        node.name
        for node in header.nodes.values()
        if any(selects(keep, name, node.classes) for name in (node.name, *node.aliases))
    }
    return names | {
        info.name
        for info in header.parameters.values()
        if any(selects(keep, name) for name in (info.name, *info.aliases))
    }


def require_match(header: Header, keep: Any) -> None:
    """A selector in `keep=` that picks nothing in the header is a mistake."""
    for one in entries(keep):
        if one and not selected(header, one[1:] if is_exclusion(one) else one):
            near = did_you_mean(one, header.nodes) or " Layers go by their dotted paths."
            raise ModelHealthError(f"keep={one!r} matches no layer.{near}")
