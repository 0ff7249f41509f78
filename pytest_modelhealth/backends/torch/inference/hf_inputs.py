"""Infers the inputs of a Hugging Face model from its config and its `forward`."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from pytest_modelhealth.backends.torch.inference.calling import Forward
from pytest_modelhealth.backends.torch.inference.guess import Guess
from pytest_modelhealth.backends.torch.inference.hf_labels import ordinary_ids
from pytest_modelhealth.backends.torch.inference.hf_models import (
    has_head,
    image_placeholder,
    part,
    pretrained_core,
    setting,
    vocabulary,
)
from pytest_modelhealth.backends.torch.inference.placing import Placer
from pytest_modelhealth.backends.torch.inference.tryouts import Tryout
from pytest_modelhealth.backends.torch.trees import tensors_in
from pytest_modelhealth.spec import synthetic
from pytest_modelhealth.spec.recipes import Recipe

ROWS, LENGTH = 4, 16
_CHOICES = 2
_SIDE = 64  # for a model that takes images of any size
_SAMPLES = 8000  # half a second of speech
_FRAMES = 64


def hf_inputs(model: nn.Module, placer: Placer, padded: bool) -> Guess | None:
    """None for any other model, and for one whose `forward` has none of the customary names."""
    core = pretrained_core(model)
    if core is None:
        return None
    forward, config = Forward(model), core.config
    rows = _rows(core)
    inputs: dict[str, Any] = {
        name: make(config, rows) for name, make in _SIGNALS.items() if name in forward.names
    }
    if "input_ids" in forward.names and (vocab := vocabulary(config, "encoder")):
        is_contrastive = "return_loss" in forward.names
        text = _text(core, vocab, rows, placer, ends=is_contrastive)
        if padded and "attention_mask" in forward.names:
            text |= _padding(text["input_ids"], config, placer)
        if is_contrastive:
            return Guess(text | inputs | {"return_loss": True}, batch_dim=None)
        required = {name: inputs[name] for name in forward.required if name in inputs}
        inputs = _with_images(model, text, inputs.get("pixel_values"), placer) or text | required
    return Guess(inputs) if inputs else None


def _rows(core: Any) -> int:
    """A decoder that classifies finds each row's end by the pad token, or refuses a batch."""
    text = part(core.config, "text_config")
    reads_last_token = has_head(core, "SequenceClassification") and hasattr(core, "score")
    return 1 if reads_last_token and setting(text, "pad_token_id") is None else ROWS


def _text(core: Any, vocab: int, rows: int, placer: Placer, ends: bool) -> dict[str, Tensor]:
    config = part(core.config, "text_config", "encoder")
    positions = setting(config, "max_position_embeddings", default=0)
    if hasattr(getattr(core.base_model, "embeddings", None), "padding_idx"):
        positions -= 2  # its positions count from after the pad token's id
    length = min(LENGTH, positions) if positions > 0 else LENGTH
    shape = (rows, _CHOICES, length) if has_head(core, "MultipleChoice") else (rows, length)
    ids = ordinary_ids(core.config, vocab, shape, lambda recipe: placer.place(recipe, "inputs"))
    end = setting(config, "eos_token_id")
    ends = ends or getattr(core.config, "is_encoder_decoder", False)
    if ends and isinstance(end, int) and 0 <= end < vocab:
        ids[..., -1] = end  # such a model sums up a text at its end
    return {"input_ids": ids}


def _padding(ids: Tensor, config: Any, placer: Placer) -> dict[str, Tensor]:
    recipe = synthetic.tokens(ids[..., 0].numel(), ids.shape[-1], padding=True)
    mask = placer.place(recipe, "inputs")["attention_mask"].reshape(ids.shape)
    pad_id = setting(part(config, "text_config"), "pad_token_id", default=0)
    return {"input_ids": ids.masked_fill(mask == 0, max(pad_id, 0)), "attention_mask": mask}


def _with_images(
    model: nn.Module, text: dict[str, Tensor], images: Recipe | None, placer: Placer
) -> dict[str, Any] | None:
    """Text with an image in each row, in the first form that the model takes."""
    if images is None:
        return None
    tryout = Tryout(model)
    pixels = placer.place(images, "inputs")
    placeholder = image_placeholder(pretrained_core(model).config)
    candidates = [text]
    if isinstance(placeholder, int) and (count := _image_tokens(tryout, pixels)):
        ids = text["input_ids"]
        marked = {"input_ids": torch.cat([ids.new_full((len(ids), count), placeholder), ids], 1)}
        if "attention_mask" in text:
            marked["attention_mask"] = nn.functional.pad(
                text["attention_mask"], (count, 0), value=1
            )
        candidates.insert(0, marked)
    for candidate in candidates:
        for form in (pixels, pixels[:, None]):  # some take several images a row
            inputs = candidate | {"pixel_values": form}
            if tryout(inputs, len(pixels)).error is None:
                return inputs
    return None


def _image_tokens(tryout: Tryout, pixels: Tensor) -> int:
    """How many places in the text one image fills, or 0."""
    for form in (pixels[:1], pixels[:1, None]):
        with tryout.model() as model:
            try:
                features = _image_features(model, form)
            except Exception:  # it needs more than pixels, or has no such method
                continue
        found = tensors_in(getattr(features, "pooler_output", features))
        return sum(one[..., 0].numel() for one in found)
    return 0


def _image_features(model: Any, pixels: Tensor) -> Any:
    # In transformers 4, `forward` hands this method some of the config's own fields.
    _, *others = inspect.signature(model.get_image_features).parameters.values()
    required = [one.name for one in others if one.default is one.empty]
    fields = {name: getattr(model.config, name) for name in required if hasattr(model.config, name)}
    return model.get_image_features(pixels, **fields)


def _pixels(config: Any, rows: int) -> Recipe:
    vision = part(config, "vision_config", "encoder")
    channels = setting(vision, "num_channels", default=3)
    size = setting(vision, "image_size", default=_SIDE)
    sides = (size, size) if isinstance(size, int) else tuple(size)
    if frames := setting(vision, "num_frames"):
        return synthetic.normal(rows, frames, channels, *sides)
    return synthetic.images(rows, channels, size)


def _waveform(config: Any, rows: int) -> Recipe:
    audio = part(config, "audio_config", "encoder")
    if hasattr(audio, "num_mel_bins") and hasattr(audio, "frequency_stride"):
        return synthetic.normal(rows, audio.max_length, audio.num_mel_bins)
    if hasattr(audio, "audio_channels"):
        return synthetic.normal(rows, audio.audio_channels, _SAMPLES)
    return synthetic.normal(rows, _SAMPLES)


def _spectrogram(config: Any, rows: int) -> Recipe:
    audio = part(config, "audio_config", "encoder_config", "encoder")
    if hasattr(audio, "num_mel_bins") and hasattr(audio, "max_source_positions"):
        return synthetic.normal(rows, audio.num_mel_bins, 2 * audio.max_source_positions)
    names = ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins")
    shape = (_FRAMES, setting(audio, *names, default=80))
    return synthetic.normal(rows, *((1, *shape) if hasattr(audio, "spec_size") else shape))


def _history(config: Any, rows: int) -> Recipe:
    length = setting(config, "context_length", default=_FRAMES)
    return synthetic.series(rows, length, setting(config, "num_input_channels", default=1))


_SIGNALS = {
    "pixel_values": _pixels,
    "input_values": _waveform,
    "input_features": _spectrogram,
    "past_values": _history,
}


def unfed_towers(model: nn.Module, given: dict[str, Any]) -> dict[str, nn.Parameter]:
    """The trainable parameters outside the language model, if a multimodal one gets text alone."""
    core = pretrained_core(model)
    signals = [name for name in Forward(model).names if name.startswith(tuple(_SIGNALS))]
    if core is None or not signals or given.get("input_ids") is None:
        return {}
    if any(given.get(name) is not None for name in signals):
        return {}
    text = type(part(core.config, "text_config"))
    language = [one for one in core.modules() if type(getattr(one, "config", None)) is text]
    if language and (head := core.get_output_embeddings()) is not None:
        language.append(head)
    fed = {id(parameter) for module in language for parameter in module.parameters()}
    # A head lies outside the base model, and text reaches it.
    outside = set(map(id, core.base_model.parameters())) - fed if fed else set()
    named = model.named_parameters()
    return {name: one for name, one in named if one.requires_grad and id(one) in outside}
