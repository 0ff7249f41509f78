"""Running one watchpoint over a dump."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Protocol

from pytest_modelhealth.dump.names import glob_matches, is_exclusion, leaves_out, lineage
from pytest_modelhealth.dump.records import Record, Tensor
from pytest_modelhealth.dump.views import DumpTensor, RankView
from pytest_modelhealth.dump.watchpoints import (
    NO_PREVIOUS_STEP,
    NO_VALUE,
    CannotCheck,
    Watchpoint,
    WatchpointHit,
    keep_glob,
)
from pytest_modelhealth.errors import ModelHealthError, did_you_mean

_NAMED_LAYERS = 6


class _Dump(Protocol):
    _records: list[Record]

    def _select(
        self, name_if_chosen: Callable[[RankView, Tensor], str | None]
    ) -> Iterator[DumpTensor]: ...


@dataclass
class Outcome:
    hits: list[WatchpointHit] = field(default_factory=list)
    checked: set[tuple[int, int]] = field(default_factory=set)  # rank and id, in any step


def check_watchpoint(dump: _Dump, watchpoint: Watchpoint, no_value_hits: bool) -> Outcome:
    outcome, firsts = Outcome(), []
    for tensor, by_glob in _watched(dump, watchpoint):
        try:
            hit = WatchpointHit(watchpoint, tensor, watchpoint._crossings(tensor))
        except CannotCheck as error:
            hit = WatchpointHit(watchpoint, tensor, error_code=error.error_code)
        if hit.error_code != NO_PREVIOUS_STEP:
            outcome.checked.add((tensor.rank, tensor._id))
        if hit.error_code == NO_PREVIOUS_STEP and by_glob:
            firsts.append(hit)
        elif hit.error_code or hit._crossings:
            outcome.hits.append(hit)
    # A glob asks for no step in particular, so a first step counts only if nothing followed it.
    outcome.hits += [h for h in firsts if (h.tensor.rank, h.tensor._id) not in outcome.checked]
    if not no_value_hits:
        _require_values(watchpoint, outcome.hits)
    if watchpoint._outputs_only:
        outcome.hits = _innermost(outcome.hits)
    return outcome


def _watched(dump: _Dump, watchpoint: Watchpoint) -> Iterator[tuple[DumpTensor, bool]]:
    """Each watched tensor once, and whether a glob chose it."""
    listed = [one for one in watchpoint.tensors if isinstance(one, DumpTensor)]
    globs = [one for one in watchpoint.tensors if not isinstance(one, DumpTensor)]
    if watchpoint._outputs_only:
        listed = [tensor for tensor in listed if tensor._about.role == "output"]
        globs = [f"{g}:output" if isinstance(g, str) and ":" not in g else g for g in globs]
        if not listed and not globs:
            raise ModelHealthError(f"{watchpoint!r} watches outputs, and was given none.")
    for tensor in dict.fromkeys(listed):
        yield tensor, False
    exclusions = list(filter(is_exclusion, globs))
    globs = [one for one in globs if not is_exclusion(one)] or ([] if listed else globs[:1])
    for position, glob in enumerate(globs):
        is_empty = True
        for tensor in _matching(dump, glob, watchpoint._outputs_only):
            if any(_is_left_out(one, tensor) for one in exclusions):
                continue
            is_empty = False
            if not any(_name_matching(g, tensor._view, tensor._about) for g in globs[:position]):
                yield tensor, True
        if is_empty:
            raise _no_match(dump, watchpoint, glob)


def _is_left_out(exclusion: str, tensor: DumpTensor) -> bool:
    """A `!` glob with no suffix takes away every tensor of its layers."""
    path, _, suffix = exclusion.partition(":")
    about = tensor._about
    return leaves_out(path, about.owner) and fnmatchcase(about.role, suffix or "*")


def _matching(dump: _Dump, glob: Any, outputs_only: bool) -> Iterator[DumpTensor]:
    def name_if_chosen(view: RankView, tensor: Tensor) -> str | None:
        if outputs_only and tensor.role != "output":
            return None
        return _name_matching(glob, view, tensor)

    return dump._select(name_if_chosen)


def _name_matching(glob: str | re.Pattern[str], view: RankView, tensor: Tensor) -> str | None:
    """A glob matches a `:suffix`, or a plain call's `()`, only where it spells one."""
    names = view.names_of(tensor)
    if isinstance(glob, re.Pattern):
        return next(filter(glob.search, names), None)
    path, colon, suffix = glob.rpartition(":") if ":" in glob else (glob, "", "")
    if tensor.role == "weight":
        return None if colon else next((n for n in names if glob_matches(path, n)), None)
    if not fnmatchcase(tensor.role, suffix) or ("(" not in path and view.node_of(tensor).is_call):
        return None
    return next((n for n in names if glob_matches(path, n.rpartition(":")[0])), None)


def _no_match(dump: _Dump, watchpoint: Watchpoint, glob: Any) -> ModelHealthError:
    names = dict.fromkeys(tensor.name for tensor in dump._records[0].header.tensors)
    return ModelHealthError(
        f"{watchpoint!r} has no tensors to watch: {glob!r} matches none that was recorded."
        f"{did_you_mean(glob, names)} A glob picks parameters, as in '**.weight', unless it spells "
        "a suffix, as in '**.weight:grad' or '**:output'."
    )


def _require_values(watchpoint: Watchpoint, found: list[WatchpointHit]) -> None:
    lacking = [hit.tensor for hit in found if hit.error_code & NO_VALUE]
    if not lacking:
        return
    layers = list(dict.fromkeys(map(keep_glob, lacking)))
    is_all = "**" in layers or len(layers) > _NAMED_LAYERS
    keep = "**" if is_all else layers[0] if len(layers) == 1 else layers
    others = len({tensor.name for tensor in lacking}) - 1
    raise ModelHealthError(
        f"{watchpoint!r} needs the values of {lacking[0].name}"
        f"{f' and {others} more' if others else ''}, which were not kept. "
        f"Record with keep={keep!r}, or mark the modules with set_dump()."
    )


def _innermost(found: list[WatchpointHit]) -> list[WatchpointHit]:
    """Without the containers that only pass on the overflow of a watched module inside them."""
    around = {
        (hit.tensor.rank, hit.tensor.iteration, ancestor)
        for hit in found
        for ancestor in list(lineage(hit.tensor.node.name))[1:]
    }
    return [
        h for h in found if (h.tensor.rank, h.tensor.iteration, h.tensor.node.name) not in around
    ]
