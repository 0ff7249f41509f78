"""Moves a finding of the gate to the line of its layer's code that the change touches."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import lineage
from pytest_modelhealth.dump.records import Node
from pytest_modelhealth.redaction import redact
from pytest_modelhealth.run.against.git import Base

_Definition = ast.FunctionDef | ast.ClassDef
_Scope = tuple[Path, _Definition]


class TouchedLines:
    def __init__(self, base: Base, root: Path, changed: Sequence[Path]) -> None:
        self._base, self._root = base, root.resolve()
        sources = (file for file in changed if file.suffix == ".py")
        self._changed = {file: _definitions(file) for file in sources}

    def relocated(self, finding: Finding, nodes: Mapping[str, Node]) -> Finding:
        """A library's layer has no code of the user's, so that of the layer around it is read."""
        around = (nodes.get(path) for path in lineage(finding.layer))
        places = (self._place(node.definition) for node in around if node)
        forward = next(filter(None, places), None)
        if forward is None or not (finding.layer in nodes or "." in finding.layer):
            return finding
        before = self._place(finding.location)
        for file, scope in self._scopes(*forward):
            lines = self._touched_code(file, scope)
            if lines and file.is_relative_to(self._root):
                # Of several, the last that ran before the layer's call, if that is among them.
                call = before[1] if before and before[0] == file else 0
                earlier = [line for line in lines if line <= call <= (scope.end_lineno or 0)]
                line = max(earlier, default=lines[0])
                location = f"{file.relative_to(self._root).as_posix()}:{line}"
                return replace(finding, location=location, source=redact(_text(file, line)))
        return finding

    def _place(self, location: str | None) -> tuple[Path, int] | None:
        name, _, line = (location or "").rpartition(":")
        return (file.resolve(), int(line)) if (file := self._root / name).is_file() else None

    def _scopes(self, file: Path, line: int) -> Iterator[_Scope]:
        """`forward`, then the functions that it calls, however indirectly, and then its class."""
        own = _definitions(file)
        around = [one for one in own if _first_line(one) <= line <= (one.end_lineno or 0)]
        classes = [one for one in around if isinstance(one, ast.ClassDef)]
        functions = [
            (path, one)
            for path, definitions in {**self._changed, file: own}.items()
            for one in definitions
            if isinstance(one, ast.FunctionDef)
            and (not one.col_offset or any(one in cls.body for cls in classes))
        ]
        scopes = [(file, one) for one in around[-1:]]
        for scope in scopes:  # it grows
            yield scope
            calls = (one.func for one in ast.walk(scope[1]) if isinstance(one, ast.Call))
            names = {getattr(one, "id", None) or getattr(one, "attr", None) for one in calls}
            scopes += [one for one in functions if one[1].name in names and one not in scopes]
        yield from ((file, one) for one in classes[-1:])

    def _touched_code(self, file: Path, scope: _Definition) -> list[int]:
        """Comments, docstrings and signatures compute nothing."""
        if file not in self._changed:
            return []
        code = {
            one.lineno
            for statement in ast.walk(scope)
            if isinstance(statement, ast.stmt) and not isinstance(statement, _Definition)
            if not isinstance(getattr(statement, "value", None), ast.Constant)
            or not isinstance(statement, ast.Expr)
            for one in ast.walk(statement)
            if isinstance(one, ast.stmt | ast.expr)
        }
        return sorted(code & self._base.touched_lines(file))


def _definitions(file: Path) -> list[_Definition]:
    """Outer ones first."""
    try:
        return [x for x in ast.walk(ast.parse(file.read_bytes())) if isinstance(x, _Definition)]
    except (OSError, SyntaxError, ValueError):  # deleted, or no part of the run
        return []


def _first_line(definition: _Definition) -> int:
    return min(one.lineno for one in (definition, *definition.decorator_list))


def _text(file: Path, line: int) -> str:
    linecache.checkcache(str(file))
    return linecache.getline(str(file), line).strip()
