"""A Hugging Face `config.json` with random weights. Fields that depend on an override follow it."""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from inspect import Parameter
from itertools import cycle, islice
from typing import Any

from pytest_modelhealth.errors import ModelHealthError, did_you_mean, import_extra
from pytest_modelhealth.hookimpl import hookimpl
from pytest_modelhealth.spec.config.arguments import as_declared
from pytest_modelhealth.spec.config.overrides import Override, overridden
from pytest_modelhealth.spec.config.source import ConfigSource
from pytest_modelhealth.spec.config.tree import copied

_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": None, "auto": None, "None": None}
_DTYPES = ("dtype", "torch_dtype")
# These describe the published weights. Random ones are made in float32.
_ABOUT_WEIGHTS = (*_DTYPES, "quantization_config")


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


def declared_dtype(source: ConfigSource) -> str:
    """The dtype that an override, the config or its text model names."""
    asked = [one.value for one in map(Override.parse, source.overrides) if one.key in _DTYPES]
    sections = (source.data or {}, (source.data or {}).get("text_config") or {})
    written = (section[key] for section in sections for key in _DTYPES if section.get(key))
    return str(asked[-1] if asked else next(written, None)).removeprefix("torch.")


def build_config(config_class: Any, source: ConfigSource) -> Any:
    saved = _built(config_class, _without_weights(source.data), source.name)
    given = map(Override.parse, source.overrides)
    overrides = [_by_own_name(one, saved) for one in given if one.key not in _DTYPES]
    if not overrides:
        return saved
    wanted = overridden(_fields(saved), overrides, source.name)
    return _built(
        config_class, _consistent(saved, wanted, {key for key, _ in overrides}), source.name
    )


def _built(config_class: Any, fields: Mapping[str, Any], name: str) -> Any:
    try:
        return config_class.from_dict(copied(fields))
    except Exception as error:  # each release has its own classes of validation error
        raise ModelHealthError(f"{name} is not a valid {config_class.__name__}: {error}") from None


def _without_weights(node: Any) -> Any:
    if not isinstance(node, Mapping):
        return node
    return {key: _without_weights(one) for key, one in node.items() if key not in _ABOUT_WEIGHTS}


def _fields(config: Any) -> dict[str, Any]:
    """Every field, the class's defaults included."""
    fields = {**config.to_dict(), "num_labels": config.num_labels}
    return {**fields, **{key: _fields(sub) for key, sub in _sub_configs(config).items()}}


def _sub_configs(config: Any) -> dict[str, Any]:
    return {key: value for key, value in vars(config).items() if hasattr(value, "attribute_map")}


def _own_name(config: Any, name: str) -> str:
    return str(getattr(config, "attribute_map", {}).get(name, name))


def _by_own_name(override: Override, config: Any) -> tuple[str, Any]:
    """GPT-2 answers to `num_hidden_layers`, and stores it as `n_layer`."""
    path = []
    for part in override.path:
        path.append(_own_name(config, part))
        config = getattr(config, part, None)
    value = override.value
    if isinstance(value, str):  # the field's present value says whether a number is meant
        field = Parameter("field", Parameter.KEYWORD_ONLY, default=config)
        value = as_declared(value, field, override.key)
    return override.action + ".".join(path), value


def _consistent(saved: Any, wanted: dict[str, Any], asked: set[str]) -> dict[str, Any]:
    """The wanted fields, with those that the user did not set brought into line."""
    asked = {key.lstrip("+~") for key in asked}
    before = _fields(saved)
    own = {key.partition(".")[0] for key in asked}
    fields = dict(wanted)
    for key, sub in _sub_configs(saved).items():
        if key in own and isinstance(fields.get(key), Mapping):
            below = {one.removeprefix(f"{key}.") for one in asked if one.startswith(f"{key}.")}
            below |= {name for name, one in _fields(sub).items() if fields[key].get(name) != one}
            changed = _consistent(sub, fields[key], below)
            fields[key] = _built(type(sub), changed, key).to_dict()
    _drop_label_counts(fields, own)
    free = [key for key in fields if key not in own and key not in _sub_configs(saved)]
    for key in free:
        fields[key] = _following(key, saved, before, wanted)
    for key in _derived(saved, [key for key in free if fields[key] == wanted[key]]):
        del fields[key]
    return fields


def _drop_label_counts(fields: dict[str, Any], own: set[str]) -> None:
    """`num_labels` and the label names say the same thing, so only one of them may stay."""
    for key in {"id2label", "label2id"} - own if "num_labels" in own else {"num_labels"}:
        fields.pop(key, None)


def _derived(saved: Any, keys: list[str]) -> list[str]:
    """The keys that the class works out itself, like `head_dim`: dropping them loses nothing."""
    full = saved.to_dict()
    dropped: list[str] = []
    with _quiet():
        for key in keys:
            rest = {name: one for name, one in full.items() if name not in (*dropped, key)}
            with suppress(Exception):
                if key != "model_type" and type(saved).from_dict(copied(rest)).to_dict() == full:
                    dropped.append(key)
    return dropped


def _following(key: str, saved: Any, before: Mapping[str, Any], wanted: Mapping[str, Any]) -> Any:
    """A field that is stored in full, and must fit the new depth, heads or vocabulary."""
    value = wanted[key]
    depth, heads = (_own_name(saved, name) for name in ("num_hidden_layers", "num_attention_heads"))
    if key.endswith("_token_id") and isinstance(wanted.get("vocab_size"), int):
        if isinstance(value, list):
            return [one % wanted["vocab_size"] for one in value]
        return value % wanted["vocab_size"] if isinstance(value, int) and value > 0 else value
    if key == "num_key_value_heads" and isinstance(value, int) and type(wanted.get(heads)) is int:
        return math.gcd(value, wanted[heads])
    is_per_layer = "layer" in key and isinstance(value, list) and len(value) == before.get(depth)
    if is_per_layer and isinstance(wanted.get(depth), int):
        return list(islice(cycle(value), max(wanted[depth], 0)))
    return value


@contextmanager
def _quiet() -> Iterator[None]:
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
