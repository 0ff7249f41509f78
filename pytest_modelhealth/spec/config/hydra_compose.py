"""Running Hydra's own `compose` on a file, in a state of its own. Imported only when needed."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.core.utils import JobRuntime
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.version import VersionBase
from omegaconf import OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.spec.config.formats import parse, read_text
from pytest_modelhealth.spec.config.interpolation import resolved
from pytest_modelhealth.spec.config.overrides import Written, no_such_key, overridden
from pytest_modelhealth.spec.config.source import ConfigSource, shown
from pytest_modelhealth.spec.config.tree import Unclear, leaves, map_leaves

_FAILURES = (HydraException, OmegaConfBaseException, OSError, ValueError)


def compose_file(source: ConfigSource, overrides: Sequence[Written]) -> dict[str, Any]:
    assert source.path is not None
    # Hydra's grammar has no way to spell a Python object, so such a value is set afterwards.
    spelled = [_spelled(one) for one in overrides if _is_plain(one)]
    objects = [one for one in overrides if not _is_plain(one)]
    unclear: dict[str, Unclear] = {}
    with _own_state(_file_reader(source, unclear)), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # advice on the config's style is for its own program
        initialize_config_dir(str(source.path.parent), version_base=None)
        try:
            tree = _compose(source, spelled)
        except _FAILURES as error:
            raise _explained(error, source, spelled) from None
    tree = map_leaves(lambda one: unclear.get(one, one) if type(one) is str else one, tree)
    return dict(overridden(tree, objects, source.name))


def _compose(source: ConfigSource, overrides: list[str]) -> Any:
    assert source.path is not None
    config = compose(source.path.name, overrides, return_hydra_config=True)
    HydraConfig.instance().set_config(config)  # for ${hydra:...}
    with open_dict(config):
        del config["hydra"]
    return resolved(config, source.name)


@contextmanager
def _own_state(file_reader: type) -> Iterator[None]:
    """Set aside the singletons that composing changes. The user's ConfigStore stays in use."""
    Plugins.instance()
    readers, instances = SourcesRegistry.instance().types, Singleton._instances
    changing = (GlobalHydra, HydraConfig, JobRuntime, VersionBase)
    before = {kind: instances.pop(kind) for kind in changing if kind in instances}
    usual, readers["file"] = readers["file"], file_reader
    try:
        yield
    finally:
        readers["file"] = usual
        for kind in changing:
            instances.pop(kind, None)
        instances.update(before)


def _file_reader(source: ConfigSource, unclear: dict[str, Unclear]) -> type:
    """Hydra's reader of files, with the encodings, limits and messages of every other config."""

    class Reader(FileConfigSource):  # type: ignore[misc]
        def _normalize_file_name(self, name: str) -> str:
            return name if name.lower().endswith((".yaml", ".yml")) else f"{name}.yaml"

        def load_config(self, config_path: str) -> Any:
            path = Path(self.path, self._normalize_file_name(config_path))
            name = shown(path, source.root)
            text = read_text(path, name)
            for leaf in leaves(parse(text, ".yaml", name)):
                # Hydra reads `no` and `010` as the user's program does, but leaves `0,1` as text.
                if isinstance(leaf, Unclear) and "," in leaf:
                    unclear[str(leaf)] = leaf
            return ConfigResult(
                provider=self.provider,
                path=f"file://{self.path}",
                config=OmegaConf.create(text),
                header=self._get_header_dict(text),
            )

    return Reader


def _explained(error: Exception, source: ConfigSource, overrides: list[str]) -> ModelHealthError:
    for cause in (error, error.__cause__, error.__context__):
        if isinstance(cause, ModelHealthError):
            return cause
    message = str(error).partition("Config search path:")[0].strip()
    if unknown := re.match(r"Could not override '([^']+)'\.\s+To append", message):
        earlier = [one.partition("=")[0] for one in overrides].index(unknown[1])
        with suppress(*_FAILURES):
            return no_such_key(_compose(source, overrides[:earlier]), unknown[1], source.name)
    return ModelHealthError(f"Hydra cannot compose {source.name}: {message}")


def _is_plain(override: Written) -> bool:
    values = (leaf for leaf in leaves(override) if not isinstance(leaf, list | tuple | dict))
    return all(isinstance(value, str | int | float | None) for value in values)


def _spelled(override: Written) -> str:
    if isinstance(override, str):
        return override
    key, value = override
    return key if key.startswith("~") else f"{key}={_literal(value)}"


def _literal(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_literal(one)}" for key, one in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_literal, value)) + "]"
    if not isinstance(value, str):
        return "null" if value is None else str(value)
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: 2 * m[1] + (m[2] and "\\'"), value) + "'"
