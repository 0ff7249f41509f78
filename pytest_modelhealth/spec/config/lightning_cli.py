"""Lightning's configs: a model, with the trainer, optimizer and scheduler beside it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.hookimpl import hookimpl
from pytest_modelhealth.spec.config.formats import PARSERS
from pytest_modelhealth.spec.config.hydra import needs_composing
from pytest_modelhealth.spec.config.load import existing_config
from pytest_modelhealth.spec.config.native import model_factory
from pytest_modelhealth.spec.config.optimizers import (
    Clipping,
    held,
    optimizer_factory,
    scheduler_factory,
)
from pytest_modelhealth.spec.config.overrides import overridden
from pytest_modelhealth.spec.config.source import ConfigSource
from pytest_modelhealth.spec.config.targets import is_call
from pytest_modelhealth.spec.config.tree import clear, key_path, nodes_where

_SECTIONS = ("model", "trainer", "optimizer", "lr_scheduler")
_PRECISIONS = {
    **dict.fromkeys(("32", "32-true")),
    **dict.fromkeys(("16", "16-mixed"), "fp16"),
    **dict.fromkeys(("bf16", "bf16-mixed"), "bf16"),
}


@hookimpl
def pytest_modelhealth_load_config(source: ConfigSource) -> Mapping[str, Any] | None:
    if source.data is None or source.supplies_options or source.is_hugging_face:
        return None
    if needs_composing(source):
        return None
    where = f"{source.name}: "
    if _is_trainer(source.data.get("trainer")):  # as in a Hydra project
        data = source.overridden()
        return {"model": model_factory(data, source, where), **_trainer_options(data, where)}
    # A file for the whole command line keeps each subcommand's config under its name.
    fit = source.data.get("fit")
    section = "fit" if isinstance(fit, Mapping) and "model" in fit else ""
    written = source.data[section] if section else source.data
    if not _is_for_the_cli(written, source):
        return None
    data = _written_out(written, source)
    whole = overridden({section: data} if section else data, source.overrides, source.name)
    data, where = dict(whole[section] if section else whole), where + section
    if not is_call(data["model"]):  # the program gives LightningCLI the class
        if "." not in (source.component or ""):
            raise ModelHealthError(
                f"{source.name} gives the model's arguments and not its class. Name it with "
                "component='package.module.Class', or write a class_path or _target_ under 'model'."
            )
        data["model"] = {"class_path": source.component, "init_args": data["model"]}
        source = replace(source, component=None)
    options = {"model": model_factory(data, source, where), **_trainer_options(data, where)}
    if data.get("optimizer"):
        node = _in_full(data["optimizer"], "torch.optim")
        options["optimizer"] = optimizer_factory(node, key_path(where, "optimizer"))
        if data.get("lr_scheduler"):
            node = _in_full(data["lr_scheduler"], "torch.optim.lr_scheduler")
            options["scheduler"] = held(scheduler_factory(node, key_path(where, "lr_scheduler")))
    return options


def _is_trainer(node: Any) -> bool:
    target = str(node.get("_target_")) if isinstance(node, Mapping) else ""
    return target.startswith(("lightning.", "pytorch_lightning.")) and target.endswith("Trainer")


def _is_for_the_cli(data: Mapping[str, Any], source: ConfigSource) -> bool:
    model = data.get("model")
    if is_call(data) or "model" not in data:
        return False
    if is_call(model):
        return "class_path" in data["model"]
    if nodes_where(lambda node: is_call(node) and "_target_" in node, data):
        return False
    names_a_class = "." in (source.component or "") or (isinstance(model, str) and "." in model)
    return names_a_class or "trainer" in data or "seed_everything" in data


def _written_out(data: Mapping[str, Any], source: ConfigSource) -> dict[str, Any]:
    """With the sections that have files of their own read in, and `a.b: 1` as `a: {b: 1}`."""
    folder = source.root if source.path is None else source.path.parent
    result: dict[str, Any] = {}
    for key, value in data.items():
        if key in _SECTIONS and isinstance(value, str) and Path(value).suffix.lower() in PARSERS:
            value = replace(source, path=existing_config(value, folder), mapping=None).data
        elif key == "model" and isinstance(value, str):
            value = {"class_path": value}
        *above, last = str(key).split(".")
        node = result
        for part in above:
            node[part] = dict(node[part]) if isinstance(node.get(part), Mapping) else {}
            node = node[part]
        node[last] = value
    return result


def _trainer_options(data: Mapping[str, Any], where: str) -> dict[str, Any]:
    """What the trainer's settings change in a step."""
    trainer = data.get("trainer")
    if not isinstance(trainer, Mapping):
        return {}
    options: dict[str, Any] = {}
    if (precision := clear(trainer.get("precision"))) is not None:
        if str(precision) not in _PRECISIONS:
            key = key_path(where, "trainer.precision")
            raise ModelHealthError(
                f"{key} is {precision!r}, which needs the real Trainer. Pass train=, or "
                f"overrides={{{key.rpartition(': ')[2]!r}: '32-true'}}, "
                "or 'bf16-mixed' or '16-mixed'."
            )
        options["precision"] = _PRECISIONS[str(precision)]
    if limit := clear(trainer.get("gradient_clip_val")):
        by_value = str(trainer.get("gradient_clip_algorithm")).lower() == "value"
        options["clip_norm"] = Clipping(limit, "value") if by_value else limit
    if count := clear(trainer.get("accumulate_grad_batches")):
        options["accumulate"] = count
    return options


def _in_full(node: Any, package: str) -> Any:
    """LightningCLI lets `Adam` stand for `{class_path: torch.optim.Adam}`."""
    node = {"class_path": node} if isinstance(node, str) else node
    name = node.get("class_path") if isinstance(node, Mapping) else None
    is_short = isinstance(name, str) and "." not in name
    return {**node, "class_path": f"{package}.{name}"} if is_short else node
