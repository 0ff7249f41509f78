"""LightningCLI's configs: a `class_path` model, with the optimizer and scheduler beside it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pytest_modelhealth.hookspecs import hookimpl
from pytest_modelhealth.spec.config.hydra import needs_composing
from pytest_modelhealth.spec.config.native import model_factory
from pytest_modelhealth.spec.config.optimizers import (
    held,
    optimizer_factory,
    scheduler_factory,
)
from pytest_modelhealth.spec.config.source import ConfigSource
from pytest_modelhealth.spec.config.tree import key_path


@hookimpl
def pytest_modelhealth_load_config(source: ConfigSource) -> Mapping[str, Any] | None:
    if source.data is None or source.supplies_options or needs_composing(source):
        return None
    # A file for the whole command line keeps each subcommand's config under its name.
    section = "fit" if _names_a_class(source.data.get("fit")) else ""
    if not section and not _names_a_class(source.data):
        return None
    whole = source.overridden()
    data, where = whole[section] if section else whole, f"{source.name}: {section}"
    options: dict[str, Any] = {"model": model_factory(data, source, where)}
    if data.get("optimizer"):
        node = _in_full(data["optimizer"], "torch.optim")
        options["optimizer"] = optimizer_factory(node, key_path(where, "optimizer"))
        if data.get("lr_scheduler"):
            node = _in_full(data["lr_scheduler"], "torch.optim.lr_scheduler")
            options["scheduler"] = held(scheduler_factory(node, key_path(where, "lr_scheduler")))
    return options


def _names_a_class(data: Any) -> bool:
    model = data.get("model") if isinstance(data, Mapping) else None
    return isinstance(model, Mapping) and "class_path" in model


def _in_full(node: Any, package: str) -> Any:
    """LightningCLI lets `Adam` stand for `{class_path: torch.optim.Adam}`."""
    node = {"class_path": node} if isinstance(node, str) else node
    name = node.get("class_path") if isinstance(node, Mapping) else None
    is_short = isinstance(name, str) and "." not in name
    return {**node, "class_path": f"{package}.{name}"} if is_short else node
