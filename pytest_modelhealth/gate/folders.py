"""Where baselines live, and whether the test of each still exists.

A run cannot show that a test is gone: a conftest.py or the environment may have left it out. Only
its file can, so that is read, and never run.
"""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Collection, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import Literal

from pytest_modelhealth.files import file_name_of
from pytest_modelhealth.gate.baseline import owner_of

FOLDER = "__modelhealth__"
# "unwritten": the file does not name it, but may import, inherit or generate it.
Presence = Literal["written", "unknown", "unwritten", "gone"]
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINES_NAMES = {"*", "globals", "locals", "vars", "setattr", "exec"}
_BASES_WITHOUT_TESTS = {"object", "TestCase", "unittest.TestCase"}


def baseline_path(beside: Path, test: str) -> Path:
    """`test` starts at its file's name, so that the root folder of a run does not matter."""
    return beside / FOLDER / f"{file_name_of(test)}.json"


def walk(root: Path, skipped: Collection[str]) -> Iterator[tuple[Path, list[str]]]:
    """Each folder that pytest would search, with the names of its files."""
    for parent, folders, files in os.walk(root):
        kept = (name for name in folders if not any(fnmatch(name, glob) for glob in skipped))
        folders[:] = [] if "pyvenv.cfg" in files else sorted(kept)
        yield Path(parent), files


def baselines_beside(beside: Path, but: Collection[Path] = ()) -> Iterator[tuple[Path, str]]:
    """Each baseline with its test. A file that the gate did not write is never one of them."""
    for path in sorted((beside / FOLDER).glob("*.json")):
        test = None if path in but else owner_of(path)
        if test is not None and path == baseline_path(beside, test):
            yield path, test


def presence(beside: Path, test: str) -> Presence:
    """What the test's file says of it. Code can make tests and cases that no reading finds."""
    name, _, inside = test.partition("::")
    file, (path, _, case) = beside / name, inside.partition("[")
    if not file.is_file():
        return "gone"
    if file.suffix != ".py":
        return "written"
    try:
        scope: ast.AST = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return "unknown"
    is_open = any(_DEFINES_NAMES.intersection(_names(node)) for node in ast.walk(scope))
    for part in path.split("::"):
        found = [node for node in _in_scope(scope) if part in _names(node)]
        if not found:
            return "unwritten" if is_open or _inherits(scope) else "gone"
        if len(found) > 1 or not isinstance(found[0], (ast.ClassDef, *_FUNCTIONS)):
            return "unknown"
        scope = found[0]
    return _presence_of_case(scope, case[:-1])


def _in_scope(scope: ast.AST) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, (ast.ClassDef, *_FUNCTIONS)):
            yield from _in_scope(node)


def _names(node: ast.AST) -> list[object]:
    """What the node defines, imports or refers to."""
    return [getattr(node, field, None) for field in ("name", "asname", "id")]


def _inherits(scope: ast.AST) -> bool:
    return isinstance(scope, ast.ClassDef) and not _BASES_WITHOUT_TESTS.issuperset(
        map(ast.unparse, scope.bases)
    )


def _presence_of_case(function: ast.AST, case: str) -> Presence:
    """A case is gone only if a literal list of the function's has no row for it."""
    lists = [ids for one in getattr(function, "decorator_list", ()) if (ids := _literal_ids(one))]
    if any(not any(f"-{one}-" in f"-{case}-" for one in ids) for ids in lists):
        return "gone"
    return "unknown" if case and not lists else "written"


def _literal_ids(decorator: ast.expr) -> list[str]:
    """The ids of a `parametrize` whose values are written out, and which pytest keeps as such."""
    if not isinstance(decorator, ast.Call) or not ast.unparse(decorator.func).endswith(
        "parametrize"
    ):
        return []
    try:
        names, values = map(ast.literal_eval, decorator.args)
        is_single = len(names.split(",") if isinstance(names, str) else names) == 1
        rows = ["-".join(map(str, [row] if is_single else row)) for row in values]
    except (ValueError, TypeError):
        return []
    is_plain = all(re.fullmatch(r"[\w./ -]+", row, re.ASCII) for row in rows)
    return rows if is_plain and len(set(rows)) == len(rows) and not decorator.keywords else []
