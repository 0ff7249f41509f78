"""Reads a Hugging Face model's task and sizes, without importing transformers."""

from __future__ import annotations

from typing import Any

from torch import nn

from pytest_modelhealth.backends.torch.inference.calling import called_module
from pytest_modelhealth.dump.names import base_named


def pretrained_core(model: nn.Module) -> Any:
    """The `PreTrainedModel` that this model is or wraps, or None."""
    core = called_module(model)
    return core if base_named(core, "transformers.modeling_utils.PreTrainedModel") else None


def has_head(core: Any, *tasks: str) -> bool:
    """transformers states a model's task only in its class name, as in `BertForMaskedLM`."""
    return any(task in base.__name__ for base in type(core).__mro__ for task in tasks)


def setting(config: Any, *names: str, default: Any = None) -> Any:
    """The first of these settings that the config has."""
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if value is not None), default)


def part(config: Any, *names: str) -> Any:
    """The first of these sub-configs, or the config itself where it has no such part."""
    parts = (getattr(config, name, None) for name in names)
    return next((one for one in parts if hasattr(one, "model_type")), config)


def vocabulary(config: Any, side: str) -> int | None:
    """The number of token ids of the "encoder" or the "decoder"."""
    text = part(config, "text_config", side)
    own = ("src_vocab_size",) if side == "encoder" else ("tgt_vocab_size", "decoder_vocab_size")
    size = setting(text, *own, "vocab_size")
    return size if isinstance(size, int) else None


def image_placeholder(config: Any) -> Any:
    """The id that holds an image's place in the text, or None."""
    return setting(config, "image_token_id", "image_token_index")


def special_ids(config: Any) -> set[int]:
    """Ids with a meaning of their own, such as padding or the place of an image."""
    found: set[int] = set()
    for one in (config, part(config, "text_config", "decoder")):
        for name, value in vars(one).items():
            if name.endswith(("_token_id", "_token_index", "pad_index")):
                found.update(value if isinstance(value, list | tuple) else [value])
    return {value for value in found if isinstance(value, int)}
