"""Shows watchpoint hits as a table under `assert hits == []`."""

from __future__ import annotations

import traceback
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any

import pytest

from pytest_modelhealth.dump.watchpoints import WatchpointHit, table
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.plugin.private import (
    ExceptionChainRepr,
    ReprEntry,
    ReprFileLocation,
    ReprTraceback,
    links_of,
)

_MACHINERY = {"pytest_modelhealth", "_pytest", "pluggy", "importlib", "contextlib", "functools"}
_MODULE_CALL = "torch.nn.modules.module"
_RELAYS = ("__torch_function__", "__torch_dispatch__")  # these pass the user's own calls on
_LAST_TABLE: pytest.StashKey[list[str]] = pytest.StashKey()


class FindingsError(AssertionError):
    """The body passed, and the checks did not."""


def explain(
    report: pytest.TestReport,
    item: pytest.Item,
    excinfo: pytest.ExceptionInfo[BaseException],
    explanation: str,
) -> None:
    """Rewrite a failed report so that it shows the run's `explanation`, once."""
    error = excinfo.value
    if not item.config.getoption("fulltrace"):
        if isinstance(error, ModelHealthError | FindingsError):
            report.longrepr = message_only(error, item)
        elif report.when == "call":
            _without_our_frames(excinfo)
            report.longrepr = item.repr_failure(excinfo)
    if explanation and explanation not in str(error):
        longrepr: Any = report.longrepr
        if hasattr(longrepr, "addsection"):
            longrepr.addsection("model health", explanation)
        else:
            report.longrepr = f"{longrepr}\n\n{explanation}"


def message_only(error: BaseException, node: pytest.Item | pytest.Collector) -> ExceptionChainRepr:
    """The message, under the user's line that led to it if there is one."""
    message = "\n".join([str(error), *getattr(error, "__notes__", ())])
    lines = [f"E   {line}".rstrip() for line in message.splitlines()]
    path, line = node.path, (node.location[1] or 0) + 1 if isinstance(node, pytest.Item) else 1
    frames = (pair for pair in traceback.walk_tb(error.__traceback__) if _is_users(pair[0]))
    if caller := traceback.StackSummary.extract(frames, limit=1):
        path, line = Path(caller[0].filename), caller[0].lineno or 1
        lines.insert(0, f">   {caller[0].line}")
    start = node.config.invocation_params.dir
    shown = str(path.relative_to(start) if path.is_relative_to(start) else path)
    entry = ReprEntry(
        lines, None, None, ReprFileLocation(shown, line, type(error).__name__), "long"
    )
    crash = ReprFileLocation(str(path), line, message)
    ours = (ReprTraceback([entry], None, "long"), crash, None)
    return ExceptionChainRepr([*_cause_of(error, node), ours])


def _cause_of(error: BaseException, node: pytest.Item | pytest.Collector) -> list[Any]:
    """The traceback of the user's own error, if ours was raised from one."""
    cause = error.__cause__
    if cause is None or cause.__traceback__ is None or isinstance(cause, ModelHealthError):
        return []
    excinfo = pytest.ExceptionInfo.from_exception(cause)
    _without_our_frames(excinfo)
    is_long = node.config.getoption("tbstyle") in ("auto", "long")
    shown = excinfo.getrepr(style="long" if is_long else "short", chain=False)
    frames, crash, _ = shown.chain[0]  # type: ignore[union-attr]
    return [(frames, crash, "That led to:")]


def _without_our_frames(excinfo: pytest.ExceptionInfo[BaseException]) -> None:
    """Keep the user's traceback. An unexpected error inside this package keeps all of it."""
    last = excinfo.traceback[-1]
    if _is_users(last.frame.raw) or last.name in _RELAYS or last.ishidden(excinfo):
        # A chain of its own, because pytest follows the links again when it cuts a traceback.
        kept = None
        for link in reversed(links_of(excinfo)):
            if _is_users(link.tb_frame):
                kept = TracebackType(kept, link.tb_frame, link.tb_lasti, link.tb_lineno)
        if kept:
            excinfo.traceback = type(excinfo.traceback)(kept)


def _is_users(frame: FrameType) -> bool:
    module = frame.f_globals.get("__name__", "")
    if module == _MODULE_CALL:
        return frame.f_code.co_name not in ("_wrapped_call_impl", "_call_impl", "inner")
    return module.partition(".")[0] not in _MACHINERY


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
