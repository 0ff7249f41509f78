"""Parsing TOML, YAML and JSON, with errors that give the line and the cause."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable
from typing import Any

from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.spec.config.text import MAX_DEPTH, TOO_DEEP, error_at, line_of, syntax_error
from pytest_modelhealth.spec.config.tree import check_size

_STRING = r'"(?:[^"\\\n]|\\.)*"'
# A string, closed or not, and the colon that makes it a key; a bracket; or a number like 1_000.
_JSON_TOKEN = re.compile(r'("(?:[^"\\\n]|\\.)*"?)(\s*:)?|[][{}]|\d[\d_]*')
_TOML_DEEP_KEY = re.compile(
    rf"^[ \t\[]*(?:(?:[\w-]+|{_STRING}|'[^'\n]*')[ \t]*\.[ \t]*){{{MAX_DEPTH}}}", re.MULTILINE
)
_TOML_DUPLICATE = re.compile("overwrite|twice|[Dd]uplicate|redefine")


def parse(text: str, suffix: str, name: str) -> Any:
    """The content of a file whose suffix is one of `PARSERS`."""
    try:
        tree = PARSERS[suffix](text, name)
    except RecursionError:
        raise ModelHealthError(f"{name}: {TOO_DEEP}") from None
    except ModelHealthError:
        raise
    except ValueError as error:  # such as an integer of more digits than Python reads
        raise ModelHealthError(f"{name} cannot be read: {error}") from None
    check_size(tree, name)
    return tree


def _toml(text: str, name: str) -> Any:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    # The parser's cost grows with the square of a dotted key's length.
    if deep := _TOML_DEEP_KEY.search(text):
        raise error_at(name, line_of(text, deep.start()), TOO_DEEP)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        problem, _, place = str(error).rpartition(" (at ")
        found = re.match(r"line (\d+)", place)
        line = int(found[1]) if found else text.rstrip().count("\n") + 1
        kind = "duplicate key" if _TOML_DUPLICATE.search(problem) else "invalid TOML"
        raise syntax_error(text, name, line, f"{kind}: {problem}") from None


def _json(text: str, name: str) -> Any:
    keys: list[set[str]] = []  # of each bracket that is open

    def checked(token: re.Match[str]) -> str:
        if token[0] in "[{":
            keys.append(set())
            if len(keys) > MAX_DEPTH:
                raise error_at(name, line_of(text, token.start()), TOO_DEEP)
        elif token[0] in "]}":
            del keys[-1:]
        elif token[2] and keys:
            if token[1] in keys[-1]:
                problem = f"duplicate key {token[1]}. Keep one of the two."
                raise error_at(name, line_of(text, token.start()), problem)
            keys[-1].add(token[1])
        return token[0] if token[1] else token[0].replace("_", "")

    try:
        return json.loads(_JSON_TOKEN.sub(checked, text))
    except json.JSONDecodeError as error:
        raise syntax_error(text, name, error.lineno, f"invalid JSON: {error.msg}") from None


def _yaml(text: str, name: str) -> Any:
    from pytest_modelhealth.spec.config.yaml_format import parse_yaml

    return parse_yaml(text, name)


PARSERS: dict[str, Callable[[str, str], Any]] = {
    ".toml": _toml,
    ".yaml": _yaml,
    ".yml": _yaml,
    ".json": _json,
}
