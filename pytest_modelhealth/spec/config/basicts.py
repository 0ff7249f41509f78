"""BasicTS configs: the `CFG` of 0.x, and the config objects of 1.x."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from pytest_modelhealth.errors import ModelHealthError, did_you_mean
from pytest_modelhealth.hookspecs import hookimpl
from pytest_modelhealth.spec.config import basicts_calls as calls
from pytest_modelhealth.spec.config.basicts_script import config_in_script, is_basicts
from pytest_modelhealth.spec.config.optimizers import (
    Clipping,
    held,
    optimizer_factory,
    scheduler_factory,
)
from pytest_modelhealth.spec.config.overrides import overridden
from pytest_modelhealth.spec.config.source import ConfigSource
from pytest_modelhealth.spec.config.targets import instantiate, locate

# A 1.x config copies these top-level keys into the sections that take them.
_SHORTCUTS = {
    "input_len": ("model_config", "dataset_params"),
    "output_len": ("model_config", "dataset_params"),
    "lr": ("optimizer_params",),
}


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
        "model": lambda: calls.told_its_mode(
            instantiate(copy.deepcopy(node), f"{where}MODEL.PARAM")
        ),
        **calls.old_batch(tree),
    }
    if train.get("LOSS") is not None:
        null_value = tree.get("METRICS", {}).get("NULL_VAL", tree.get("NULL_VAL"))
        constants = {} if null_value is None else {"null_val": null_value}
        options["loss"] = calls.Loss(train["LOSS"], constants)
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
    options = calls.new_batch(tree)
    options["model"] = lambda: calls.told_its_mode(tree["model"](copy.deepcopy(model_config)))
    callbacks = {
        base.__name__: one for one in tree.get("callbacks") or () for base in type(one).__mro__
    }
    loss = _loss(tree.get("loss", "MAE"), where)
    options["loss"] = calls.Loss(loss, {}, callbacks.get("AddAuxiliaryLoss"))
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
