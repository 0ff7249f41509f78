"""YAML as its authors mean it: `1e-3` is a number, and what has two readings is not guessed."""

from __future__ import annotations

import re
from typing import Any

import yaml

from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.spec.config.text import (
    MAX_DEPTH,
    MAX_VALUES,
    TOO_DEEP,
    error_at,
    line_of,
    syntax_error,
)
from pytest_modelhealth.spec.config.tree import Unclear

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
