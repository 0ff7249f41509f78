"""Makes a line of the user's code call `breakpoint()`, for a while.

The function is compiled again with the call written into it. So the frame that asks for the
debugger is the user's own, and every debugger stops there with no help from us. A trace function
could not do that: debugpy and coverage have their own.
"""

from __future__ import annotations

import ast
import gc
import linecache
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType

_PLACEHOLDER = "pytest_modelhealth.tripwire"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Line:
    file: str
    number: int  # the line of a `def` stands for the first statement under it


class Tripwire:
    """Asks `is_due` each time the line's statement is about to run, and stops if it says so."""

    def __init__(self, line: Line, is_due: Callable[[], bool]) -> None:
        self._line, self.is_due = line, is_due
        self._span = range(0)
        self._codes: list[CodeType] = []

    @contextmanager
    def laid(self) -> Iterator[None]:
        """Nothing is laid where the line has no source, or lies in no function."""
        originals = [(function, function.__code__) for function in self._functions_of_file()]
        rewritten = self._compile(originals[0][1].co_filename) if originals else {}
        try:
            for function, code in originals:
                function.__code__ = rewritten.get(_identity(code), code)
            yield
        finally:
            for function, code in originals:
                function.__code__ = code

    def is_running(self, frame: FrameType | None) -> bool:
        """Whether the frame, or one that called it, is in the middle of the statement."""
        while frame is not None:
            if frame.f_lineno in self._span and any(frame.f_code is one for one in self._codes):
                return True
            frame = frame.f_back
        return False

    def _functions_of_file(self) -> list[FunctionType]:
        functions = [one for one in gc.get_objects() if type(one) is FunctionType]
        names = {function.__code__.co_filename for function in functions}
        same = {name for name in names if os.path.abspath(name) == os.path.abspath(self._line.file)}
        return [function for function in functions if function.__code__.co_filename in same]

    def _compile(self, filename: str) -> dict[object, CodeType]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they were shown when the file was imported
            try:
                tree = ast.parse("".join(linecache.getlines(filename)))
            except SyntaxError:  # the file has changed since
                return {}
            if (place := _place(tree, self._line.number)) is None:
                return {}
            body, index = place
            first = body[index].lineno
            self._span = range(first, (body[index].end_lineno or first) + 1)
            body.insert(index, _stop_before(first))
            self._bind(compile(tree, filename, "exec", dont_inherit=True))
        return {_identity(code): code for code in self._codes}

    def _bind(self, code: CodeType) -> CodeType:
        """Put this object in the placeholder's place, in the code and in all that encloses it."""
        constants = tuple(
            self._bind(one)
            if isinstance(one, CodeType)
            else (self if isinstance(one, str) and one == _PLACEHOLDER else one)
            for one in code.co_consts
        )
        if all(new is old for new, old in zip(constants, code.co_consts, strict=True)):
            return code
        self._codes.append(code.replace(co_consts=constants))
        return self._codes[-1]


def _identity(code: CodeType) -> object:
    return code.co_name, code.co_firstlineno, code.co_freevars


def _place(tree: ast.AST, line: int) -> tuple[list[ast.stmt], int] | None:
    """The innermost statement over the line, as its block and its index there."""
    found = None
    for node in ast.walk(tree):  # outer nodes come first
        for block in (getattr(node, name, None) for name in ("body", "orelse", "finalbody")):
            for index, statement in enumerate(block if isinstance(block, list) else ()):
                decorators = getattr(statement, "decorator_list", ())
                start = min(one.lineno for one in (statement, *decorators))
                if start <= line <= statement.end_lineno:
                    found = block, index
    if found is None or not isinstance(function := found[0][found[1]], _FUNCTIONS):
        return found  # type: ignore[return-value]
    has_docstring = ast.get_docstring(function) is not None and len(function.body) > 1
    return function.body, int(has_docstring)


def _stop_before(line: int) -> ast.stmt:
    """Debuggers stop at the next line or instruction after the call, so that one is on `line`."""
    stop = ast.parse(f"if {_PLACEHOLDER!r}.is_due(): (breakpoint(), None)").body[0]
    for node in ast.walk(stop):
        is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
        number = max(line - 1, 1) if is_call or isinstance(node, ast.Name) else line
        vars(node).update(lineno=number, end_lineno=number, col_offset=0, end_col_offset=0)
    return stop
