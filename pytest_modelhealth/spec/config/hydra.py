"""Hydra's configs: composed and resolved, then loaded like any other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pytest_modelhealth.errors import import_extra
from pytest_modelhealth.hookimpl import hookimpl
from pytest_modelhealth.spec.config.interpolation import interpolated
from pytest_modelhealth.spec.config.load import load
from pytest_modelhealth.spec.config.option_file import own_overrides
from pytest_modelhealth.spec.config.overrides import Written, overridden
from pytest_modelhealth.spec.config.source import ConfigSource
from pytest_modelhealth.spec.config.tree import leaves


@hookimpl
def pytest_modelhealth_load_config(source: ConfigSource) -> Mapping[str, Any] | None:
    if source.data is None or not needs_composing(source):
        return None
    data, overrides = dict(source.data), source.overrides
    if source.supplies_options and isinstance(data.get("model"), str):
        # The overrides may be meant for the config that this file names.
        return load(replace(source, mapping=_composed(data, (), source), composed=True))
    if source.supplies_options:
        overrides = (*own_overrides(data, source), *overrides)
    composed = _composed(data, overrides, source)
    if source.supplies_options:
        composed.pop("overrides", None)
    elif _is_yaml_file(source):
        source = replace(source, from_hydra=True)
    return load(replace(source, mapping=composed, overrides=(), composed=True))


def needs_composing(source: ConfigSource) -> bool:
    if source.composed or source.data is None or source.is_hugging_face:
        return False
    texts = (leaf for leaf in leaves([source.data, source.overrides]) if isinstance(leaf, str))
    return _has_defaults(source) or any("${" in text for text in texts)


def _has_defaults(source: ConfigSource) -> bool:
    return _is_yaml_file(source) and isinstance((source.data or {}).get("defaults"), list)


def _is_yaml_file(source: ConfigSource) -> bool:
    return source.mapping is None and source.suffix in (".yaml", ".yml")


def _composed(
    data: Mapping[str, Any], overrides: tuple[Written, ...], source: ConfigSource
) -> dict[str, Any]:
    if not _is_yaml_file(source):
        return dict(interpolated(overridden(data, overrides, source.name), source.name))
    import_extra("hydra", "hydra")
    from pytest_modelhealth.spec.config.hydra_compose import compose_file

    return compose_file(source, overrides)
