"""BasicTS configs, which are Python files: the `CFG` of 0.x, and the config objects of 1.x."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

from pytest_modelhealth.errors import ModelHealthError, did_you_mean
from pytest_modelhealth.hookimpl import hookimpl
from pytest_modelhealth.spec import synthetic
from pytest_modelhealth.spec.config.arguments import parameters_of
from pytest_modelhealth.spec.config.formats import error_at
from pytest_modelhealth.spec.config.optimizers import (
    Clipping,
    held,
    optimizer_factory,
    scheduler_factory,
)
from pytest_modelhealth.spec.config.overrides import overridden
from pytest_modelhealth.spec.config.source import ConfigSource
from pytest_modelhealth.spec.config.targets import instantiate, locate
from pytest_modelhealth.spec.config.user_code import importable

_BATCH = 4
# For a model whose config does not say, because it takes any.
_SERIES, _LENGTH, _TIMESTAMPS = 7, 12, 4
_SERIES_KEYS = ("num_features", "num_nodes", "node_num", "enc_in", "num_of_vertices", "n_vertex")
# A 1.x config copies these top-level keys into the sections that take them.
_SHORTCUTS = {
    "input_len": ("model_config", "dataset_params"),
    "output_len": ("model_config", "dataset_params"),
    "lr": ("optimizer_params",),
}
_INSTALL = "Install it with `pip install --no-deps basicts easy-torch`, and the extra "
_EXTRA_MODULES = ("basicts", "easytorch", "easydict", "einops", "setproctitle", "scipy")


def old_batch(tree: Mapping[str, Any]) -> dict[str, Any]:
    """0.x: every argument by keyword, shaped [batch, length, nodes, channels]."""
    model, param = tree["MODEL"], tree["MODEL"].get("PARAM", {})
    places = (
        param,
        tree.get("DATASET", {}).get("PARAM", {}),
        {key.removeprefix("DATASET_").lower(): value for key, value in tree.items()},
    )
    past = _size(places, ("input_len", "seq_len"), _LENGTH)
    future = _size(places, ("output_len", "pred_len", "horizon"), _LENGTH)
    nodes = _size(places, _SERIES_KEYS, _SERIES)
    channels = len(model.get("FORWARD_FEATURES") or range(_size(places, ("input_dim",), 1)))
    # Each channel but the first is a time in 0 to 1, which models turn into an index.
    inputs = {
        "history_data": synthetic.uniform(_BATCH, past, nodes, channels),
        "future_data": synthetic.uniform(_BATCH, future, nodes, channels),
        "batch_seen": 0,
        "epoch": 1,
        "train": True,
    }
    targets = synthetic.uniform(_BATCH, future, nodes, len(model.get("TARGET_FEATURES") or [0]))
    return {"inputs": inputs, "targets": targets}


def new_batch(tree: Mapping[str, Any]) -> dict[str, Any]:
    """1.x: the arguments that the signature names, shaped [batch, length, features]."""
    config = tree["model_config"] if isinstance(tree["model_config"], Mapping) else {}
    places = (config, tree.get("dataset_params") or {})
    past, future = _size(places, ("input_len",), _LENGTH), _size(places, ("output_len",), _LENGTH)
    features = _size(places, _SERIES_KEYS, _SERIES)
    stamps = len(config.get("timestamp_sizes") or ())
    stamps = stamps or _size(places, ("num_timestamps",), _TIMESTAMPS)
    targets = synthetic.series(_BATCH, future, features)
    if config.get("num_classes"):
        targets = synthetic.labels(_BATCH, classes=config["num_classes"])
    offered = {
        "targets": targets,
        "inputs_timestamps": synthetic.uniform(_BATCH, past, stamps),
        "targets_timestamps": synthetic.uniform(_BATCH, future, stamps),
        "targets_mask": synthetic.uniform(_BATCH, future, features, low=1, high=1),
        "step": 1,
        "epoch": 1,
        "train": True,
    }
    named = parameters_of(getattr(tree["model"], "forward", tree["model"]))
    inputs = {key: value for key, value in offered.items() if key in named}
    return {
        "inputs": {"inputs": synthetic.series(_BATCH, past, features), **inputs},
        "targets": targets,
    }


def told_its_mode(model: Any) -> Any:
    """Keep the model's `train` argument in step with its mode, as the runner does."""
    if "train" in parameters_of(getattr(model, "forward", model)):
        model.register_forward_pre_hook(_pass_mode, with_kwargs=True)
    return model


def _pass_mode(model: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {**kwargs, "train": model.training} if "train" in kwargs else kwargs


@dataclass(frozen=True)
class Loss:
    """A BasicTS loss, which takes what it names out of the model's result."""

    function: Callable[..., Any]
    constants: Mapping[str, Any]
    auxiliary: Any = None  # the AddAuxiliaryLoss callback, which may put a loss in the result

    def __call__(self, output: Any, targets: Any) -> Any:
        result = dict(output) if isinstance(output, Mapping) else {"prediction": output}
        if self.auxiliary is not None:
            runner = SimpleNamespace(
                loss=self.function, _metric_forward=lambda _, given: self._computed(given, targets)
            )
            self.auxiliary.on_compute_loss(runner, forward_return=result)
        return self._computed(result, targets)

    def _computed(self, result: Mapping[str, Any], targets: Any) -> Any:
        if "loss" in result:
            return result["loss"]
        offered = {**self.constants, "target": targets, "targets": targets, **result}
        names = list(parameters_of(getattr(self.function, "forward", self.function)))
        keywords = {name: offered[name] for name in names if name in offered}
        if "prediction" in keywords and keywords.keys() >= set(names[:2]):
            return self.function(**keywords)
        later = {name: value for name, value in keywords.items() if name in names[2:]}
        return self.function(result["prediction"], targets, **later)


def _size(places: tuple[Mapping[str, Any], ...], keys: tuple[str, ...], default: int) -> int:
    sizes = (place.get(key) for place in places for key in keys)
    return next((size for size in sizes if type(size) is int), default)


@hookimpl(tryfirst=True)
def pytest_modelhealth_load_config(source: ConfigSource) -> Mapping[str, Any] | None:
    options: dict[str, Any] = {}
    if source.path is not None and source.suffix == ".py" and source.path.is_file():
        config = config_in_script(source, source.path)
        options["user_dir"] = source.user_dir or source.path.parent
    elif is_basicts(source.mapping):
        config = source.mapping
    else:
        return None
    tree = overridden(config, source.overrides, source.name)
    if "MODEL" in tree:
        return options | _old_options(tree, f"{source.name}: ")
    return options | _new_options(tree, config, f"{source.name}: ")


def _old_options(tree: dict[str, Any], where: str) -> dict[str, Any]:
    arch, train = tree["MODEL"]["ARCH"], tree.get("TRAIN", {})
    node = {"_target_": arch, **tree["MODEL"].get("PARAM", {})}
    options = {
        "model": lambda: told_its_mode(instantiate(copy.deepcopy(node), f"{where}MODEL.PARAM")),
        **old_batch(tree),
    }
    if train.get("LOSS") is not None:
        null_value = tree.get("METRICS", {}).get("NULL_VAL", tree.get("NULL_VAL"))
        constants = {} if null_value is None else {"null_val": null_value}
        options["loss"] = Loss(train["LOSS"], constants)
    if "OPTIM" in train:
        at = f"{where}TRAIN.OPTIM"
        options["optimizer"] = optimizer_factory(
            _old_call(train["OPTIM"], "optim", at), f"{at}.PARAM"
        )
    if "LR_SCHEDULER" in train:
        at = f"{where}TRAIN.LR_SCHEDULER"
        schedule = _old_call(train["LR_SCHEDULER"], "optim.lr_scheduler", at)
        options["scheduler"] = held(scheduler_factory(schedule, f"{at}.PARAM"))
    if (clipping := train.get("CLIP_GRAD_PARAM") or {}).get("max_norm"):
        options["clip_norm"] = Clipping(clipping["max_norm"], clipping.get("norm_type", 2))
    return options


def _old_call(section: Mapping[str, Any], package: str, where: str) -> dict[str, Any]:
    kind = section.get("TYPE")
    target = locate(f"torch.{package}.{kind}", f"{where}.TYPE") if isinstance(kind, str) else kind
    return {"_target_": target, **section.get("PARAM", {})}


def _new_options(tree: dict[str, Any], config: Any, where: str) -> dict[str, Any]:
    for key, sections in _SHORTCUTS.items():
        for section in sections if tree.get(key) != config.get(key) else ():
            tree[section] = {**tree[section], key: tree[key]}
    model_config = _model_config(config["model_config"], tree["model_config"])
    options = new_batch(tree)
    options["model"] = lambda: told_its_mode(tree["model"](copy.deepcopy(model_config)))
    callbacks = {
        base.__name__: one for one in tree.get("callbacks") or () for base in type(one).__mro__
    }
    loss = _loss(tree.get("loss", "MAE"), where)
    options["loss"] = Loss(loss, {}, callbacks.get("AddAuxiliaryLoss"))
    if tree.get("optimizer") is not None:
        node = {"_target_": tree["optimizer"], **(tree.get("optimizer_params") or {})}
        options["optimizer"] = optimizer_factory(node, f"{where}optimizer_params")
    if tree.get("lr_scheduler") is not None:
        node = {"_target_": tree["lr_scheduler"], **(tree.get("lr_scheduler_params") or {})}
        factory = scheduler_factory(node, f"{where}lr_scheduler_params")
        options["scheduler"] = held(factory) if tree.get("num_epochs") else factory
    if (clipping := callbacks.get("GradientClipping")) is not None:
        options["clip_norm"] = Clipping(clipping.max_norm, clipping.norm_type)
    if "GradAccumulation" in callbacks:
        options["accumulate"] = callbacks["GradAccumulation"].accumulation_steps
    return options


def _model_config(original: Any, fields: Mapping[str, Any]) -> Any:
    """An object of the original's class, with these fields."""
    if not isinstance(fields, Mapping):
        return fields
    kind: Any = type(original)
    if not dataclasses.is_dataclass(original):
        return kind(fields)
    declared = {field.name for field in dataclasses.fields(original) if field.init}
    config = kind(**{key: fields[key] for key in fields if key in declared})
    for key in fields.keys() - declared:
        setattr(config, key, fields[key])
    return config


def _loss(loss: Any, where: str) -> Callable[..., Any]:
    if isinstance(loss, str):
        metrics = import_module("basicts.metrics").ALL_METRICS
        if loss not in metrics:
            near = did_you_mean(loss.upper(), metrics)
            raise ModelHealthError(f"{where}loss is {loss!r}, which BasicTS does not have.{near}")
        loss = metrics[loss]
    return loss  # type: ignore[no-any-return]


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
