"""A config that carries its own overrides, as `strategies.configs` draws it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.hookimpl import hookimpl
from pytest_modelhealth.spec.config.load import load_options
from pytest_modelhealth.spec.config.overrides import overridden
from pytest_modelhealth.spec.config.source import ConfigSource


class VariedConfig(Mapping[str, Any]):
    """Reads as the overridden mapping, or for a file as the options `model` and `overrides`."""

    def __init__(self, base: Any, overrides: Mapping[str, Any]) -> None:
        self.base = os.fspath(base) if isinstance(base, os.PathLike) else base
        self.overrides = dict(overrides)
        self._content = {"model": self.base, "overrides": self.overrides}
        if isinstance(base, Mapping):
            # Only the config's loader can say that a key does not exist: it may have a default.
            with suppress(ModelHealthError):
                self._content = overridden(base, self.overrides.items(), "the config mapping")

    def __getitem__(self, key: str) -> Any:
        return self._content[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._content)

    def __len__(self) -> int:
        return len(self._content)

    def __repr__(self) -> str:
        return repr(self._content)


@hookimpl(tryfirst=True)
def pytest_modelhealth_load_config(source: ConfigSource) -> Mapping[str, Any] | None:
    varied = source.mapping
    if not isinstance(varied, VariedConfig):
        return None
    return load_options(
        varied.base,
        overrides=(*source.overrides, *varied.overrides.items()),
        component=source.component,
        user_dir=source.user_dir,
        root=source.root,
        hook=source.hook,
    )
