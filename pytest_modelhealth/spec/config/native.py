"""The loader of last resort: a mapping, TOML, YAML or JSON in which `_target_` names the model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from pytest_modelhealth.errors import ModelHealthError, did_you_mean
from pytest_modelhealth.hookimpl import hookimpl
from pytest_modelhealth.spec.config.option_file import load_option_file
from pytest_modelhealth.spec.config.source import ConfigSource
from pytest_modelhealth.spec.config.targets import instantiate, is_call, target_of
from pytest_modelhealth.spec.config.tree import clear, key_path, nodes_where


@hookimpl(trylast=True)
def pytest_modelhealth_load_config(source: ConfigSource) -> Mapping[str, Any] | None:
    if source.data is None:
        return None
    if source.supplies_options:
        return load_option_file(source)
    return {"model": model_factory(source.overridden(), source, f"{source.name}: ")}


def model_factory(data: Mapping[str, Any], source: ConfigSource, where: str) -> Callable[[], Any]:
    calls = nodes_where(is_call, data)
    key = _model_key(data, calls, source)
    node, where = {**calls[key], "_partial_": False}, key_path(where, key)
    if source.from_hydra and "_target_" in node:
        node.setdefault("_convert_", "none")
    target_of(node, where)
    return lambda: instantiate(node, where)


def _model_key(data: Mapping[str, Any], calls: Mapping[str, Any], source: ConfigSource) -> str:
    component = source.component
    wanted = ["", "model"]
    if component is not None:
        wanted = [component, *(key for key in calls if key.endswith(f".{component}"))]
    found = [key for key in wanted if key in calls]
    if len(found) == 1 or (found and found[0] == wanted[0]):
        return found[0]
    choices = [key for key in found or calls if key]
    listed = f" With component=, pick one of: {', '.join(choices[:12])}." if choices else ""
    if component is not None:
        problem = "several components called" if found else "no component"
        near = "" if found else did_you_mean(component, choices)
        raise ModelHealthError(f"{source.name} has {problem} {component!r}.{near}{listed}")
    clear(data.get("model"))
    raise ModelHealthError(
        f"{source.name} names no model: it needs a _target_ (or a class_path) under 'model' "
        f"or at the top level.{listed}"
    )
