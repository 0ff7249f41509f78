"""Says what a run did to files, in its verdict or in its error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.errors import ModelHealthError, add_note
from pytest_modelhealth.health.health import Health
from pytest_modelhealth.redaction import redact
from pytest_modelhealth.run.context import RunContext
from pytest_modelhealth.run.sandbox.lifetime import Sandbox

_MOST_NAMED = 10


def sandboxed(
    train: Callable[[RunContext, Sandbox], Callable[[], Health]], context: RunContext
) -> Health:
    """`train` returns the judging, which comes last, as the gate runs the code again in it."""
    __tracebackhide__ = True
    sandbox = Sandbox(context.root, context.dump_to, keeps_new=context.rerun is None)
    try:
        with sandbox:
            conclude = train(with_notes(context, lambda: _notes(sandbox)), sandbox)
        return conclude()
    except Exception as error:
        for note in _notes(sandbox):
            if note.kind == "restored-files" and type(error) is ModelHealthError:
                error.args = (f"{error}\nNote: {note.message}.",)
            elif note.kind == "restored-files":
                add_note(error, f"Note: {note.message}.")
        raise


def with_notes(context: RunContext, notes: Callable[[], list[Finding]]) -> RunContext:
    return context.reviewed_by(
        lambda _, verdict: replace(verdict, notes=(*verdict.notes, *notes()))
    )


def _notes(sandbox: Sandbox) -> list[Finding]:
    changes = sandbox.changes
    created = [one for one in changes.created if not (sandbox.dump or Path()).is_relative_to(one)]
    sentences = [
        ("restored-files", changes.restored, "put back {}, which the run had changed"),
        ("restored-files", changes.too_large, "did not put back {}: too large to copy for update"),
        ("new-files", created, "the run left {}, which a later one may resume from"),
    ]
    return [
        Finding(kind, message=redact(text.format(_listed(paths, sandbox.root))), level="note")
        for kind, paths, text in sentences
        if paths
    ]


def _listed(paths: list[Path], root: Path) -> str:
    """Files first, and those of the project before the others."""
    ordered = sorted(paths, key=lambda path: (not path.is_relative_to(root), path.is_dir()))
    names = [
        (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
        for path in ordered[:_MOST_NAMED]
    ]
    more = len(paths) - len(names)
    return ", ".join(names) + (f" and {more:,} more" if more else "")
