"""Dotted overrides: `key=value` changes a key, `+key=value` adds one and `~key` removes one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pytest_modelhealth.errors import ModelHealthError, did_you_mean
from pytest_modelhealth.spec.config.formats import parse
from pytest_modelhealth.spec.config.tree import children, copied

Written = str | tuple[str, Any]


@dataclass(frozen=True)
class Override:
    action: str  # "", "+", "++" or "~"
    key: str
    value: Any

    @classmethod
    def parse(cls, written: Written) -> Override:
        if isinstance(written, tuple):
            return cls(*split_key(written), written[1])
        action, key = split_key(written)
        if "=" not in written and action != "~":
            raise ModelHealthError(f"The override {written!r} has no value. Write {key}=VALUE.")
        text = written.partition("=")[2].strip()
        # Hydra's {a:1} needs no space after the colon, where YAML's does.
        text = re.sub(r"([{,]\s*\w+):(?=\S)", r"\1: ", text) if text.startswith("{") else text
        return cls(action, key, parse(text, ".yaml", f"The override {written!r}"))

    @property
    def path(self) -> list[str]:
        return re.sub(r"\[(\d+)]", r".\1", self.key).split(".")


def split_key(written: Written) -> tuple[str, str]:
    """An override's action and its dotted key."""
    spelled = (written[0] if isinstance(written, tuple) else written.partition("=")[0]).strip()
    key = spelled.lstrip("+~")
    action = spelled.removesuffix(key)
    if not key or action not in ("", "+", "++", "~"):
        raise ModelHealthError(
            f"The override {written!r} is not valid. Write key=value, +key=value or ~key."
        )
    return action, key


def overridden(tree: Any, overrides: Iterable[Written], name: str) -> Any:
    """A copy of the tree with the overrides applied in order."""
    tree = copied(tree)
    for written in overrides:
        _apply(tree, Override.parse(written), name)
    return tree


def no_such_key(tree: Any, key: str, name: str) -> ModelHealthError:
    known = _dotted_keys(tree)
    same_ending = [other for other in known if other.endswith(f".{key}")]
    near = f" Did you mean {same_ending[0]!r}?" if same_ending else did_you_mean(key, known)
    return ModelHealthError(
        f"Cannot override {key!r}: {name} has no such key.{near} To add a key, write '+{key}'."
    )


def _apply(tree: Any, override: Override, name: str) -> None:
    node, path = tree, override.path
    for depth, part in enumerate(path, start=1):
        # A path's parts are text, and also name list positions and integer keys.
        key = next((key for key, _ in children(node) if str(key) == part), None)
        if key is None:
            if "+" not in override.action or not isinstance(node, dict):
                raise no_such_key(tree, override.key, name)
            key, node[part] = part, {}
        if depth < len(path):
            if isinstance(node[key], tuple):
                node[key] = list(node[key])
            node = node[key]
        elif override.action == "~":
            del node[key]
        else:
            node[key] = _merged(node[key], copied(override.value))


def _merged(old: Any, new: Any) -> Any:
    """As in Hydra, a mapping merges into a mapping. One that names its own class replaces it."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    if not new or "_target_" in new or "class_path" in new:
        return new
    return {**old, **{key: _merged(old.get(key), value) for key, value in new.items()}}


def _dotted_keys(node: Any, prefix: str = "") -> list[str]:
    keys = []
    for key, child in children(node)[:1000]:
        keys += [f"{prefix}{key}", *_dotted_keys(child, f"{prefix}{key}.")]
    return keys
