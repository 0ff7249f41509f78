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
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import cast

_PLACEHOLDER = "pytest_modelhealth.breakpoint"
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Line:
    file: str
    number: int  # the line of a `def` stands for the first statement under it


class Breakpoint:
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
            self._plant(tree)
            module = self._bind(compile(tree, filename, "exec", dont_inherit=True))
        # Lambdas that share a line may be impossible to tell apart.
        counts = Counter(map(_identity, _codes_in(module)))
        return {_identity(code): code for code in self._codes if counts[_identity(code)] == 1}

    def _plant(self, tree: ast.AST) -> None:
        number = self._line.number
        for node in list(ast.walk(tree)):
            if isinstance(node, ast.Lambda) and node.lineno <= number <= (node.end_lineno or 0):
                pair = ast.Tuple([_stop_before(node.body.lineno), node.body], ast.Load())
                second = ast.Subscript(pair, ast.Constant(1), ast.Load())
                node.body = ast.copy_location(second, node.body)
        if place := _place(tree, number):
            body, index = place
            statement = body[index]
            self._span = range(statement.lineno, (statement.end_lineno or 0) + 1)
            # As an `if`, since after the jumps of an `and` pdb's `next` would repeat the line.
            is_due, stop = _stop_before(statement.lineno).values
            body.insert(index, ast.copy_location(ast.If(is_due, [ast.Expr(stop)], []), stop))
        ast.fix_missing_locations(tree)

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
    arguments = code.co_varnames[: code.co_argcount]
    return code.co_name, code.co_firstlineno, code.co_freevars, arguments


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _place(tree: ast.AST, line: int) -> tuple[list[ast.stmt], int] | None:
    """The innermost statement over the line, as its block and its index there."""
    found: tuple[list[ast.stmt], int] | None = None
    for node in ast.walk(tree):  # outer nodes come first
        blocks = (getattr(node, name, None) for name in ("body", "orelse", "finalbody"))
        for block in (one for one in blocks if isinstance(one, list)):
            for index, statement in enumerate(block):
                decorators = getattr(statement, "decorator_list", ())
                start = min(one.lineno for one in (statement, *decorators))
                if start <= line <= statement.end_lineno:
                    found = block, index
    if found is None or not isinstance(function := found[0][found[1]], _FUNCTIONS):
        return found
    has_docstring = ast.get_docstring(function) is not None and len(function.body) > 1
    return function.body, int(has_docstring)


def _stop_before(line: int) -> ast.BoolOp:
    """Debuggers stop at the next line or instruction after the call, so that one is on `line`."""
    stop = ast.parse(f"{_PLACEHOLDER!r}.is_due() and (breakpoint(), None)", mode="eval").body
    for node in ast.walk(stop):
        is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
        number = max(line - 1, 1) if is_call or isinstance(node, ast.Name) else line
        vars(node).update(lineno=number, end_lineno=number, col_offset=0, end_col_offset=0)
    return cast(ast.BoolOp, stop)
