"""Files named `*.modelhealth.*`, which hold the options of a run beside its model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_modelhealth.errors import ArgumentError, ModelHealthError
from pytest_modelhealth.spec.config.arguments import as_boolean, parameters_of
from pytest_modelhealth.spec.config.load import existing_config, load
from pytest_modelhealth.spec.config.optimizers import optimizer_factory, scheduler_factory
from pytest_modelhealth.spec.config.overrides import Written, overridden, split_key
from pytest_modelhealth.spec.config.source import ConfigSource
from pytest_modelhealth.spec.config.targets import function_from, instantiate, is_call, target_of
from pytest_modelhealth.spec.config.tree import children, clear
from pytest_modelhealth.spec.config.user_code import importable
from pytest_modelhealth.spec.expressions import value_of
from pytest_modelhealth.spec.options import NAMES, merged, refuse_unused, validated


def load_option_file(source: ConfigSource) -> dict[str, Any]:
    data = dict(source.data or {})
    overrides = (*own_overrides(data, source), *source.overrides)
    data.pop("overrides", None)
    own = _checked({key: data.pop(key) for key in ("user_dir", "component") if key in data}, source)
    source = replace(
        source,
        overrides=overrides,
        component=source.component or own.get("component"),
        user_dir=source.user_dir or _resolved(own.get("user_dir") or ".", source),
    )
    with importable(source.user_dir, source.root):
        model, given = _split(data, source)
        # An override goes to this file if it names one of its options, and else to the model.
        here = [one for one in source.overrides if _section(one) in given]
        onward = tuple(one for one in source.overrides if _section(one) not in given)
        given = overridden(given, here, source.name)
        built = {key: _built(key, one, source) for key, one in given.items()}
        options = _checked(built, source, model)
        if model is None and "train" not in options:
            raise ModelHealthError(f"{source.name} names no model. Add a model or a train key.")
        brought = {"model": None} if model is None else load(_model_source(model, onward, source))
    result = merged(brought, options, {"user_dir": brought.get("user_dir", source.user_dir)})
    return result if source.component is None else {**result, "component": source.component}


def own_overrides(data: Mapping[str, Any], source: ConfigSource) -> tuple[Written, ...]:
    """The file's `overrides`. TOML reads `model.width = 8` as tables, so they are flattened."""

    def flat(node: Any, prefix: str) -> Iterable[tuple[str, Any]]:
        for key, child in children(node):
            if isinstance(child, Mapping) and child and not is_call(child):
                yield from flat(child, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", child

    written = data.get("overrides")
    listed = list(flat(written, "")) if isinstance(written, Mapping) else written
    return tuple(_checked({"overrides": listed}, source)["overrides"])


def _section(override: Written) -> str:
    return split_key(override)[1].partition(".")[0]


def _split(data: dict[str, Any], source: ConfigSource) -> tuple[Any, dict[str, Any]]:
    """The model, as a path or a config of its own, and the other options."""
    if not is_call(data):
        model = clear(data.pop("model", None))
        is_hugging_face = (
            isinstance(model, Mapping) and "model_type" in model and not is_call(model)
        )
        return (
            {"model": model} if isinstance(model, Mapping) and not is_hugging_face else model
        ), data
    arguments = parameters_of(target_of(data, f"{source.name}: "))
    options = {key: data[key] for key in data if key in NAMES and key not in arguments}
    return {key: value for key, value in data.items() if key not in options}, options


def _model_source(model: Any, overrides: tuple[Written, ...], source: ConfigSource) -> ConfigSource:
    source = replace(source, overrides=overrides)
    if isinstance(model, Mapping):
        return replace(source, mapping=model, model_only=True)
    if not isinstance(model, str):
        raise ArgumentError(
            f"{source.name}: model must be a section with a _target_, or the path of a config."
        )
    path = existing_config(_resolved(model, source), source.root)
    if path in (*source.named_by, source.path):
        raise ModelHealthError(f"{source.name}: model = {model!r} leads back to this same file.")
    named_by = (*source.named_by, source.path)
    return replace(source, path=path, mapping=None, composed=False, named_by=named_by)


def _resolved(written: str, source: ConfigSource) -> Path:
    """A path starts at the root, else beside the file. With a leading dot it is the reverse."""
    starts = [source.root, source.path.parent if source.path else source.root]
    paths = [start / os.path.expanduser(written) for start in starts]
    paths = paths[::-1] if written.startswith(".") else paths
    return next(filter(os.path.exists, paths), paths[0])


def _built(key: str, value: Any, source: ConfigSource) -> Any:
    where = f"{source.name}: {key}"
    if key not in NAMES:
        return value
    if key in ("loss", "compute_loss") or (key == "train" and is_call(value)):
        return function_from(value, where)
    if key in ("optimizer", "scheduler") and isinstance(value, str | Mapping):
        factory = optimizer_factory if key == "optimizer" else scheduler_factory
        return factory({"_target_": value} if isinstance(value, str) else value, where)
    if key in ("inputs", "targets") and isinstance(value, str) and "(" in value:
        return value_of(value, key, where)
    if key in ("allow", "watch", "compare"):
        listed = value if isinstance(value, list) else [value]
        return [
            value_of(one, key, where) if isinstance(one, str) else instantiate(one, where)
            for one in listed
            if one is not None
        ]
    if key == "causal" and isinstance(value, str):
        return as_boolean(value)
    if key == "batch_dim" and isinstance(value, str) and value.lower() == "none":
        return None  # TOML has no null
    return instantiate(value, where)


def _checked(options: Mapping[str, Any], source: ConfigSource, model: Any = None) -> dict[str, Any]:
    try:
        refuse_unused({**options, "model": model})
        return validated(options)
    except ModelHealthError as error:
        raise type(error)(f"{source.name}: {error}") from None
