"""Reads the signature of a model's `forward`, and fits drawn values to it."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Mapping
from inspect import Parameter
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from pytest_modelhealth.adapters import private
from pytest_modelhealth.adapters.torch.layout import unwrapped
from pytest_modelhealth.errors import ArgumentError
from pytest_modelhealth.spec.fields import IGNORED, Fields
from pytest_modelhealth.spec.options import Options

# The names that a `forward` tends to give to each field of a recipe.
MASK = re.compile(r"mask|pad|valid|keep|^(\w+_)?len(gth)?s?$")
LABELS = re.compile(r"label|target|^ys?$")
EDGES = re.compile(r"edge_index|edges|adj|^A$")
_ALIASES = {
    "attention_mask": MASK,
    "labels": LABELS,
    "future_values": LABELS,
    "edge_index": EDGES,
    "batch": re.compile(r"batch|graph"),
    "token_type_ids": re.compile(r"type|segment"),
}
_MARKS_PADDING = re.compile(r"(?<!non)(?<!non_)(?<!no_)(?<!not_)pad")
_STATE = re.compile(r"hidden|state|cache|past|mem|pos|^h\w?$")
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def called_module(model: nn.Module) -> nn.Module:
    """The model inside wrappers that only pass arguments on, PEFT's among them."""
    model = unwrapped(model)
    get_base_model = getattr(type(model), "get_base_model", None)
    return called_module(get_base_model(model)) if callable(get_base_model) else model


def arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, tuple) and not isinstance(inputs, PackedSequence):
        return tuple(inputs), {}
    return (inputs,), {}


class Forward:
    """The parameters of a model's `forward`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._signature = _signature(called_module(model))
        every = self._signature.parameters.values()
        named = [one for one in every if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        self.names = [one.name for one in named]
        self.positional = [one.name for one in named if one.kind in _POSITIONAL]
        self.required = [one.name for one in named if one.default is Parameter.empty]
        self.defaults_to_none = [one.name for one in named if one.default is None]
        self.takes_any_name = any(one.kind is one.VAR_KEYWORD for one in every)

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self.positional, args, strict=False)), **kwargs}

    def spreads(self, items: list[Any]) -> bool:
        """Whether a list, which is all that a config file or a loader can give, means a tuple."""
        if any(isinstance(item, str) for item in items):
            return False
        if len(self.required) > 1:
            return len(self.required) <= len(items) <= len(self.positional)
        return 1 < len(items) == len(self.positional)

    def check(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if private.forward_pre_hooks(self._model):  # a hook may change the arguments
            return
        signature = _signature(self._model)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(
                f"The inputs do not fit {type(self._model).__name__}.forward"
                f"({', '.join(signature.parameters)}): {error}. A tuple in inputs means "
                "model(*inputs) and a mapping model(**inputs); to pass either whole, "
                "write inputs=(value,). Labels go in targets=, and a shape in "
                "synthetic.normal(...)."
            ) from None


def _signature(model: nn.Module) -> inspect.Signature:
    try:
        return inspect.signature(model.forward)
    except (TypeError, ValueError):  # a scripted or built-in forward
        return inspect.signature(lambda *args, **kwargs: None)


class Fitted(NamedTuple):
    inputs: Any
    targets: Any
    padding_mask: str | int | None
    mask_name: str | None = None  # the parameter that takes the recipe's mask


def fit_fields(fields: Fields, model: nn.Module, options: Options) -> Fitted:
    """A recipe's fields under the names that this model's `forward` has for them."""
    forward = Forward(model)
    if "edge_index" in fields and len(forward.names) == 1:
        return Fitted(_graph_object(fields), None, options.padding_mask)
    names = _names_for(fields, forward, options.padding_mask)
    inputs = {name: _as_expected(fields, key, name, names, options) for key, name in names.items()}
    if "labels" in inputs and not survives_shift(inputs["labels"]):
        inputs = {key: inputs[key] for key in inputs if key != "labels" or key in forward.required}
    padding_mask = options.padding_mask
    if padding_mask in ("attention_mask", 1):
        padding_mask = names.get("attention_mask", padding_mask)
    targets = fields.targets
    if not forward.names and not forward.takes_any_name:
        return Fitted(next(iter(fields.values())), targets, padding_mask)
    if len(inputs) == 1 and list(inputs) == forward.positional[:1]:
        return Fitted(next(iter(inputs.values())), targets, padding_mask)
    return Fitted(inputs, targets, padding_mask, names.get("attention_mask"))


def survives_shift(labels: Tensor) -> bool:
    """Whether a causal model has anything to predict: its loss is NaN on a text of one token."""
    return bool((labels[..., 1:] != IGNORED).any())


def _graph_object(fields: Fields) -> Any:
    """A model that wants a torch_geometric graph has already imported that library."""
    return getattr(sys.modules.get("torch_geometric.data"), "Data", SimpleNamespace)(**fields)


def _names_for(fields: Fields, forward: Forward, mask_name: object) -> dict[str, str]:
    """For each field that the model takes, the parameter that takes it."""
    first, *others = fields
    if not forward.names:
        return {key: key for key in fields}
    names = {key: key for key in fields if key in forward.names}
    names.setdefault(first, forward.names[0])
    if isinstance(mask_name, str) and mask_name in forward.names and "attention_mask" in fields:
        names["attention_mask"] = mask_name

    def assign(key: str, candidates: list[str]) -> None:
        free = [name for name in candidates if name not in names.values()]
        if free and key not in names:
            names[key] = free[0]

    # A model that speaks the customary names has said which of them it wants.
    is_customary = names[first] == "input_ids" and forward.takes_any_name
    for key in filter(_ALIASES.__contains__, others):
        likely = [name for name in forward.names if _ALIASES[key].search(name)]
        likely.sort(key=lambda name: "padding" not in name)
        assign(key, [name for name in likely if not is_customary or name in forward.required])
    for key in others:
        assign(key, forward.required)
    if "attention_mask" in fields and len(forward.names) == 2:
        unexplained = (n for n in forward.defaults_to_none if not _STATE.search(n))
        assign("attention_mask", [name for name in unexplained if not LABELS.search(name)])
    return {key: names[key] for key in fields if key in names}


def _as_expected(
    fields: Fields, key: str, name: str, names: dict[str, str], options: Options
) -> Any:
    """The field in the form that a parameter of this name takes by convention."""
    value = fields[key]
    if key == "labels":
        shifts_by_itself = name == "labels" and names["input_ids"] == "input_ids"
        return value if shifts_by_itself else fields.targets
    if key == "attention_mask" and name != key:
        is_promised = options.padding_mask in ("attention_mask", 1) and not is_settled(name)
        is_promised |= name == options.padding_mask
        return value.bool() if is_promised else mask_for(name, value)
    if key == "edge_index" and re.search(r"adj(?!_t)|^A$", name):
        adjacency = torch.eye(len(fields["x"])).to(fields["x"])
        adjacency[value[0], value[1]] = 1
        return adjacency / adjacency.sum(1, keepdim=True)
    return value


def is_settled(name: str) -> bool:
    """Whether every library means the same by a mask of this name."""
    return name == "attention_mask" or "len" in name or "key_padding" in name


def mask_for(name: str, mask: Tensor) -> Tensor:
    """A mask whose zeros mark padding, in the form that a parameter of this name takes."""
    if name == "attention_mask":
        return mask
    if "len" in name:
        return mask.sum(1)
    return mask == 0 if _MARKS_PADDING.search(name) else mask != 0
