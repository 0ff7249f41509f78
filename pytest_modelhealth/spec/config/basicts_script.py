"""Running a BasicTS config, which is a Python file, for its config object alone."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any
from unittest.mock import patch

from pytest_modelhealth.errors import ModelHealthError, did_you_mean
from pytest_modelhealth.spec.config.source import ConfigSource
from pytest_modelhealth.spec.config.text import error_at
from pytest_modelhealth.spec.config.user_code import importable

_INSTALL = "Install it with `pip install --no-deps basicts easy-torch`, and the extra "
_EXTRA_MODULES = ("basicts", "easytorch", "easydict", "einops", "setproctitle", "scipy")


class _Launched(BaseException):
    """Carries the config out of `launch_training`, past the script's own `except Exception`."""


def is_basicts(config: object) -> bool:
    if not isinstance(config, Mapping):
        return False
    old = dict(config.items()).get("MODEL")
    is_old = isinstance(old, Mapping) and "ARCH" in old
    return is_old or ("model_config" in config and callable(config.get("model")))


def config_in_script(source: ConfigSource, path: Path) -> Any:
    """The config that the file defines at its top level, or else hands to the launcher."""
    try:
        code = compile(source.text, str(path), "exec", dont_inherit=True)
    except SyntaxError as error:
        raise error_at(source.name, error.lineno or 1, f"invalid Python: {error.msg}.") from None
    configs = _configs_in(code, path, "_modelhealth_config", source)
    if not configs and "launch_training" in source.text:
        configs = _configs_in(code, path, "__main__", source)
    if not configs:
        raise ModelHealthError(
            f"{source.name} defines no BasicTS config: no CFG with MODEL.ARCH, and no config with "
            "model and model_config. For a training script, use train= instead."
        )
    name = source.component or ("CFG" if "CFG" in configs else None)
    if name is None and len(set(map(id, configs.values()))) == 1:
        return next(iter(configs.values()))
    if name not in configs:
        raise ModelHealthError(
            f"With component=, pick one of the configs in {source.name}: {', '.join(configs)}."
            f"{did_you_mean(name, configs)}"
        )
    return configs[name]


def _configs_in(code: CodeType, path: Path, name: str, source: ConfigSource) -> dict[str, Any]:
    module = ModuleType(name)
    start = _import_root(path, source.root)
    module.__file__, module.__package__ = str(path), ".".join(path.parent.relative_to(start).parts)
    try:
        with importable(source.user_dir or path.parent, start), _as_script(module, source):
            exec(code, vars(module))
    except _Launched as launched:
        return {source.component or "CFG": launched.args[0]}
    except ModuleNotFoundError as error:
        advice = "Install it, or pass its folder as user_dir."
        if (error.name or "").partition(".")[0] in _EXTRA_MODULES:
            advice = f"{_INSTALL}pytest-modelhealth[basicts]."
        raise ModelHealthError(f"{source.name} does not import: {error}. {advice}") from None
    return {key: value for key, value in vars(module).items() if is_basicts(value)}


def _import_root(path: Path, root: Path) -> Path:
    """BasicTS imports a config as a module of the project, so `from .arch import ...` works."""
    below_root = path.parent.relative_to(root).parts if root in path.parents else ()
    is_module = below_root and not any("." in part for part in below_root)
    return root if is_module else path.parent.parent


@contextmanager
def _as_script(module: ModuleType, source: ConfigSource) -> Iterator[None]:
    def stop(cfg: Any, *args: Any, **kwargs: Any) -> None:
        raise _Launched(cfg)

    with ExitStack() as stack:
        if "BasicTSLauncher" in source.text:
            stack.enter_context(patch("basicts.BasicTSLauncher.launch_training", stop))
        stack.enter_context(patch.object(sys, "argv", [module.__file__]))
        stack.enter_context(patch.object(sys, "path", list(sys.path)))
        if module.__name__ != "__main__":
            sys.modules[module.__name__] = module  # dataclasses look their module up
            stack.callback(sys.modules.pop, module.__name__, None)
        yield
