"""A Hugging Face `config.json`, or its folder, built with random weights."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pytest_modelhealth.errors import ModelHealthError, did_you_mean, import_extra
from pytest_modelhealth.hookspecs import hookimpl
from pytest_modelhealth.spec.config.huggingface_overrides import build_config, declared_dtype
from pytest_modelhealth.spec.config.source import ConfigSource

_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": None, "auto": None, "None": None}


@hookimpl
def pytest_modelhealth_load_config(source: ConfigSource) -> Mapping[str, Any] | None:
    if source.path is not None and (source.path / "config.json").is_file():
        source = replace(source, path=source.path / "config.json")
    if source.data is None or not source.is_hugging_face:
        return None
    transformers = import_extra("transformers", "transformers")
    config = build_config(_config_class(transformers, source), source)
    model_class = _model_class(transformers, config, source)
    build = getattr(model_class, "from_config", model_class)
    options: dict[str, Any] = {"model": lambda: build(copy.deepcopy(config))}
    if (dtype := declared_dtype(source)) not in _PRECISIONS:
        raise ModelHealthError(
            f"{source.name}: a run cannot compute in the dtype {dtype!r}. Pass "
            "overrides={'dtype': 'float32'}, or 'bfloat16' or 'float16', or pass a factory."
        )
    return options | {"precision": _PRECISIONS[dtype]} if _PRECISIONS[dtype] else options


def _config_class(transformers: Any, source: ConfigSource) -> Any:
    kind, known = str((source.data or {})["model_type"]), transformers.CONFIG_MAPPING
    if kind not in known:
        raise ModelHealthError(
            f"{source.name}: transformers {transformers.__version__} has no model_type {kind!r}."
            f"{did_you_mean(kind, known.keys())} For a model with code of its own, register it "
            "with AutoConfig and AutoModel in a user_dir package, or pass a factory."
        )
    return known[kind]


def _model_class(transformers: Any, config: Any, source: ConfigSource) -> Any:
    """The class that `component` names, else the first of `architectures`, else the bare model."""
    name = source.component or next(iter(config.architectures or ()), "AutoModel")
    found = getattr(transformers, str(name), None)
    if isinstance(found, type):
        supported = getattr(found, "_model_mapping", None)  # only the Auto classes have one
        if supported is not None and type(config) not in supported:
            raise ModelHealthError(
                f"{source.name}: transformers {transformers.__version__} has no {name} for the "
                f"model_type {config.model_type!r}. Name another class with component=."
            )
        return found
    for mapping in ("MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_MAPPING"):
        registered = getattr(transformers, mapping).get(type(config), None)
        if getattr(registered, "__name__", None) == name:
            return registered
    raise ModelHealthError(
        f"{source.name}: transformers has no model class {name!r}."
        f"{did_you_mean(name, dir(transformers))} "
        "Name one with component=, such as 'AutoModelForCausalLM'."
    )
