"""Under Hypothesis, notes each run as a marker, which is printed with the smallest failure."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from pytest_modelhealth.hookimpl import hookimpl
from pytest_modelhealth.spec.config.source import ConfigSource, shown
from pytest_modelhealth.spec.config.varied import VariedConfig
from pytest_modelhealth.spec.options import Options

_Loaded = Mapping[str, Any] | None

# The options of a run hold a factory, so the config behind it is remembered for each example.
_configs: WeakKeyDictionary[Any, tuple[ConfigSource, Mapping[str, Any]]] = WeakKeyDictionary()


@hookimpl(wrapper=True)
def pytest_modelhealth_load_config(source: ConfigSource) -> Generator[None, _Loaded, _Loaded]:
    __tracebackhide__ = True
    loaded = yield
    if loaded is not None and (example := _example()) is not None:
        _configs[example] = source, loaded  # the config that the user named finishes last
    return loaded


@hookimpl
def pytest_modelhealth_run_start(options: Options) -> None:
    if (example := _example()) is None:
        return
    source, loaded = _configs.pop(example, (None, {}))
    given = {
        field.name: value
        for field in fields(options)
        if not _same(value := getattr(options, field.name), loaded.get(field.name, field.default))
    }
    if source is not None:
        given.pop("model", None)
        given.pop("overrides", None)
        given = {**_config_options(source), **given}
    arguments = ", ".join(f"{name}={_spelled(value)}" for name, value in given.items())
    sys.modules["hypothesis"].note(f"@model_health({arguments})")


def _example() -> Any:
    """The running Hypothesis example, or None."""
    hypothesis = sys.modules.get("hypothesis")
    if hypothesis is None or not hypothesis.currently_in_test_context():
        return None
    return hypothesis.control.current_build_context()


def _same(value: Any, other: Any) -> bool:
    return value is other or (type(value) is type(other) and repr(value) == repr(other))


def _config_options(source: ConfigSource) -> dict[str, Any]:
    model, overrides = source.mapping if source.path is None else source.name, source.overrides
    if isinstance(model, VariedConfig):
        model, overrides = model.base, (*overrides, *model.overrides.items())
        model = shown(Path(model), source.root) if isinstance(model, str) else model
    pairs = [one for one in overrides if isinstance(one, tuple)]
    written = dict(pairs) if len(pairs) == len(overrides) else list(overrides)
    return {"model": model, "overrides": written} if overrides else {"model": model}


def _spelled(value: Any) -> str:
    """The value as source code, or "..." where it has no short spelling."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_spelled(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_spelled, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_spelled, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if callable(value) and hasattr(value, "__name__"):
        # Hypothesis spells a function by its name, and a lambda by its source.
        builds = sys.modules["hypothesis.strategies"].builds
        return repr(builds(value)).removeprefix("builds(").removesuffix(")")
    text = repr(value)
    return "..." if "\n" in text or text.startswith("<") else text
