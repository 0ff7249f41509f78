"""Parsing TOML, YAML and JSON, with errors that give the line and the cause."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.spec.config.tree import MAX_DEPTH, MAX_VALUES, TOO_DEEP, Unclear, check_size

MAX_BYTES = 4 * 2**20

_CAUSES = (
    (r"[=:]\s*[-+]?\d+,\d", "A number takes a decimal point, not a comma."),
    (r"^\s*(//|/\*)", "This format has no such comments."),
    (r"^```", "Remove the Markdown fence."),
    (r",\s*[]}]", "Look for a comma after the last item."),
    (r"[\u2018\u2019\u201c\u201d]", "Use straight quotes in place of the curly ones."),
    (r"\u00a0", "The line holds a no-break space: use a plain one."),
)
_TAG = "tag:yaml.org,2002:"
_DIGITS = r"\d+(?:_\d+)*"
_INTEGER = re.compile(rf"[-+]?(?:{_DIGITS}|0x[\da-fA-F]+|0o[0-7]+|0b[01]+)")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?\d+)?")
_SPECIAL_FLOAT = re.compile(r"[-+]?\.(?:inf|nan)", re.IGNORECASE)
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_TRAPS = (
    (re.compile(r"(?i:yes|no|on|off)"), "is a boolean or a word. Write true or false"),
    (re.compile(r"[-+]?0[\d_]+"), "is octal or decimal. Drop the leading zero"),
    (re.compile(r"[-+]?\d+(?::\d\d?)+(?:\.\d*)?"), "is in base 60 or a time. Write one number"),
    (
        re.compile(r"[-+]?\d[\d.]*(?:,\d+)+(?:\.\d+)?(?:[eE][-+]?\d+)?"),
        "has a decimal comma or a separator. Write a number with a point and no comma",
    ),
)
# In indentation or after a key's colon, YAML would take it for part of a name.
_NO_BREAK_SPACE = re.compile(r"^ *(?:[\w.-]+: *)?\u00a0", re.MULTILINE)
_TAGGED = {"str": str, "int": int, "float": float}
_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_STRING = r'"(?:[^"\\\n]|\\.)*"'
# A string, closed or not, and the colon that makes it a key; a bracket; or a number like 1_000.
_JSON_TOKEN = re.compile(r'("(?:[^"\\\n]|\\.)*"?)(\s*:)?|[][{}]|\d[\d_]*')
_TOML_DEEP_KEY = re.compile(
    rf"^[ \t\[]*(?:(?:[\w-]+|{_STRING}|'[^'\n]*')[ \t]*\.[ \t]*){{{MAX_DEPTH}}}", re.MULTILINE
)
_TOML_DUPLICATE = re.compile("overwrite|twice|[Dd]uplicate|redefine")


def read_text(path: Path, name: str) -> str:
    """The file's text, with no byte-order mark and plain newlines. `name` is for messages."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ModelHealthError(f"Cannot read {name}: {error.strerror or error}.") from None
    if len(raw) > MAX_BYTES:
        raise ModelHealthError(
            f"{name} is too large: the limit for a config is {MAX_BYTES // 2**20} MiB. "
            "Keep data and weights in files of their own."
        )
    text = _decoded(raw, name).lstrip("\ufeff")
    if "\0" in text:
        raise ModelHealthError(f"{name} is a binary file. Pass the model's config, which is text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def line_of(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1


def error_at(name: str, line: int, problem: str) -> ModelHealthError:
    return ModelHealthError(f"{name}, line {line}: {problem}")


def syntax_error(text: str, name: str, line: int, problem: str) -> ModelHealthError:
    """An error that quotes the line, and gives the likely cause if it is a common one."""
    written = text.split("\n")[line - 1][:200]
    cause = next((f" {cause}" for sign, cause in _CAUSES if re.search(sign, written)), "")
    return error_at(name, line, f"{problem}.{cause}\n    {written.strip():.76}".rstrip())


def _decoded(raw: bytes, name: str) -> str:
    encoding = json.detect_encoding(raw)
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        problem = f"this is not {encoding.upper()} text. Save the config as UTF-8."
        raise error_at(name, line, problem) from None


class _Composer(_Base):  # type: ignore[misc]
    """Leaves a scalar with no tag and no quotes untyped, for `_plain` to read."""

    def resolve(self, kind: Any, value: str, implicit: Any) -> str:
        if kind.id == "scalar" and implicit[0]:
            return "plain"
        return str(super().resolve(kind, value, implicit))


def parse_yaml(text: str, name: str) -> Any:
    if hidden := _NO_BREAK_SPACE.search(text):
        raise syntax_error(text, name, line_of(text, hidden.end()), "invalid YAML")
    try:
        _check_expansion(text, name)
        node = yaml.compose(text, _Composer)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, name) from None
    except yaml.reader.ReaderError as error:
        line = text.partition(chr(error.character))[0].count("\n") + 1
        raise error_at(name, line, "YAML allows no control characters. Remove it.") from None
    return None if node is None else _value(node, name)


def _check_expansion(text: str, name: str) -> None:
    """Count the values as they would be with every alias written out, building none of them."""
    count = 0
    sizes: dict[str, int] = {}
    opened: list[tuple[str, int]] = []  # each open collection's anchor, and the count before it
    events: Any = yaml.parse(text, _Base)
    for event in events:
        kind = type(event).__name__
        if kind in ("MappingEndEvent", "SequenceEndEvent"):
            anchor, start = opened.pop()
            sizes[anchor] = count - start
        elif kind == "AliasEvent":
            if any(anchor == event.anchor for anchor, _ in opened):
                raise _error(event, name, f"the alias *{event.anchor} contains itself.")
            count += sizes.get(event.anchor or "", 1)
        elif kind in ("MappingStartEvent", "SequenceStartEvent"):
            opened.append((event.anchor or "", count))
            count += 1
        elif kind == "ScalarEvent":
            count += 1
        if len(opened) > MAX_DEPTH:
            raise _error(event, name, TOO_DEEP)
        if count > MAX_VALUES:
            problem = f"with its aliases expanded the config is past the limit of {MAX_VALUES:,}"
            raise _error(event, name, f"{problem} values.")


def _value(node: Any, name: str) -> Any:
    tag = node.tag.removeprefix(_TAG)
    if tag == "map" and node.id == "mapping":
        return _mapping(node, name)
    if tag in ("seq", "python/tuple") and node.id == "sequence":
        items = [_value(child, name) for child in node.value]
        return items if tag == "seq" else tuple(items)
    if tag in ("plain", "bool", "null") and node.id == "scalar":
        return _plain(node, name)
    if tag in _TAGGED and node.id == "scalar":
        try:
            return _TAGGED[tag](node.value)
        except ValueError:
            raise _error(node, name, f"{node.value!r:.40} is not a valid {tag}.") from None
    raise _error(node, name, f"the tag {tag!r} is not supported. Name code with _target_.")


def _mapping(node: yaml.MappingNode, name: str) -> dict[Any, Any]:
    inherited: dict[Any, Any] = {}
    own: dict[Any, Any] = {}
    for key_node, value_node in node.value:
        key, value = _key(key_node, name), _value(value_node, name)
        if key in own:
            raise _error(key_node, name, f"duplicate key {key!r}. Keep one of the two.")
        if node.flow_style and value is None and _FLOAT.fullmatch(key_node.value):
            raise _error(key_node, name, "a decimal comma splits this number. Write a point.")
        if key != "<<":
            own[key] = value
            continue
        for parent in reversed(value) if isinstance(value, list) else [value]:
            if not isinstance(parent, dict):
                raise _error(key_node, name, "<< merges mappings only.")
            inherited.update(parent)
    return {**inherited, **own}


def _key(node: Any, name: str) -> Any:
    if node.id != "scalar":
        raise _error(node, name, "a key must be a name or a number.")
    key = _value(node, name)
    return node.value if isinstance(key, Unclear) else key


def _plain(node: yaml.ScalarNode, name: str) -> Any:
    text = node.value
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text == "???":
        return Unclear.because(text, str(_error(node, name, "??? needs a value from overrides.")))
    for trap, advice in _TRAPS:
        if trap.fullmatch(text):
            problem = f"{text} is ambiguous: it {advice}, or put it in quotes to mean text."
            return Unclear.because(text, str(_error(node, name, problem)))
    if _INTEGER.fullmatch(text):
        return int(text, 0)
    if _FLOAT.fullmatch(text):
        return float(text)
    return float(text.replace(".", "")) if _SPECIAL_FLOAT.fullmatch(text) else text


def _error(place: Any, name: str, problem: str) -> ModelHealthError:
    return error_at(name, place.start_mark.line + 1, problem)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, name: str) -> ModelHealthError:
    lines = text.rstrip("\n").split("\n")
    line = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(lines))
    if "nesting depth" in (error.problem or ""):  # some builds of libyaml have a limit too
        return error_at(name, line, TOO_DEEP)
    if re.match(r" *\t", lines[line - 1]):
        return error_at(name, line, "YAML allows no tabs in indentation. Indent with spaces.")
    problem = " ".join(filter(None, (error.context, error.problem)))
    if error.context_mark and error.context_mark.line + 1 != line:
        problem += f" (it begins on line {error.context_mark.line + 1})"
    return syntax_error(text, name, line, f"invalid YAML: {problem}")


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

    return parse_yaml(text, name)


PARSERS: dict[str, Callable[[str, str], Any]] = {
    ".toml": _toml,
    ".yaml": _yaml,
    ".yml": _yaml,
    ".json": _json,
}
