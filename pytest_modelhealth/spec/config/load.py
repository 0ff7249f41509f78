"""From a config path or mapping to options, by whichever loader knows its format."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytest_modelhealth.dump.names import base_named
from pytest_modelhealth.errors import ModelHealthError, did_you_mean
from pytest_modelhealth.spec.config.overrides import Written
from pytest_modelhealth.spec.config.source import ConfigSource, shown
from pytest_modelhealth.spec.config.user_code import importable


def is_config(model: object) -> bool:
    """Whether a `model` option is a config, as opposed to a factory or an instance."""
    return isinstance(model, str | os.PathLike | Mapping) and not callable(model)


def load_options(
    model: Any,
    *,
    overrides: Iterable[Written],
    component: str | None,
    user_dir: str | os.PathLike[str] | None,
    root: Path,
    hook: Any,
) -> Mapping[str, Any]:
    """The config's options, not yet validated, with a factory of fresh models under "model"."""
    root = root.absolute()
    is_mapping = isinstance(model, Mapping)
    source = ConfigSource(
        path=None if is_mapping else existing_config(model, root),
        mapping=_plain(model) if is_mapping else None,
        overrides=tuple(overrides),
        component=component,
        user_dir=None if user_dir is None else root / os.path.expanduser(user_dir),
        root=root,
        hook=hook,
        from_hydra=_is_omegaconf(model),
    )
    return load(source)


def load(source: ConfigSource) -> Mapping[str, Any]:
    with importable(source.user_dir, source.root):
        options: Mapping[str, Any] | None = source.hook.pytest_modelhealth_load_config(
            source=source
        )
    if options is None:
        raise ModelHealthError(
            f"{source.name} is in no known format. A config is a .toml, .yaml, .yml or .json file, "
            "a Hugging Face folder with a config.json, a BasicTS .py file or a Thinc .cfg file."
        )
    return options


def existing_config(given: str | os.PathLike[str], root: Path) -> Path:
    path = Path(os.path.normpath(root / os.path.expanduser(given)))
    if os.path.isfile(path) or os.path.isdir(path):
        return path
    near = ""
    with suppress(OSError, ValueError):
        near = did_you_mean(path.name, os.listdir(path.parent))
    raise ModelHealthError(
        f"The config {shown(path, root)} does not exist.{near} Relative paths start at {root}."
    )


def _is_omegaconf(model: Any) -> bool:
    return base_named(model, "omegaconf.dictconfig.DictConfig") is not None


def _plain(mapping: Mapping[str, Any]) -> Any:
    """A config that the user composed with Hydra, as ordinary containers."""
    if not _is_omegaconf(mapping):
        return mapping
    from pytest_modelhealth.spec.config.interpolation import resolved

    return resolved(mapping, "the config mapping")
