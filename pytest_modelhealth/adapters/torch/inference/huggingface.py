"""The inputs and labels of a Hugging Face model, from its config. transformers is not imported."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from pytest_modelhealth.adapters.torch.inference.calling import (
    Forward,
    called_module,
    survives_shift,
)
from pytest_modelhealth.adapters.torch.inference.placing import Guess, Placer
from pytest_modelhealth.adapters.torch.inference.tryouts import Tryout
from pytest_modelhealth.adapters.torch.trees import tensors_in
from pytest_modelhealth.dump.names import base_named
from pytest_modelhealth.spec import synthetic
from pytest_modelhealth.spec.fields import IGNORED
from pytest_modelhealth.spec.recipes import Recipe

ROWS, LENGTH = 4, 16
_CHOICES = 2
_SIDE = 64  # for a model that takes images of any size
_SAMPLES = 8000  # half a second of speech
_FRAMES = 64
_DECODER_LENGTH = 8
_TRANSCRIPT_LENGTH = 4  # CTC needs fewer labels than frames
_LANGUAGE_MODELS = ("MaskedLM", "CausalLM", "LMHead", "BertForPreTraining")
_ROW_CLASSIFIERS = (
    "SequenceClassification",
    "ImageClassification",
    "AudioClassification",
    "VideoClassification",
    "XVector",
)
_DECODER_INPUTS = ("decoder_input_ids", "decoder_inputs_embeds")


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


def labels_for(
    model: nn.Module, given: dict[str, Any], targets: Any, placer: Placer
) -> dict[str, Tensor]:
    """The arguments to add to those `given`. Labels only if the user gave no targets."""
    core, names = pretrained_core(model), Forward(model).names
    tensors = tensors_in(given)
    if core is None or not tensors or not tensors[0].ndim or given.get("labels") is not None:
        return {}
    maker = _Labels(core, given, len(tensors[0]), placer)
    extra = maker.for_task(names) if targets is None else {}
    decodes = "decoder_input_ids" in names and not any(name in given for name in _DECODER_INPUTS)
    if decodes and maker.needs_decoder_inputs(has_labels="labels" in extra):
        if _are_ids(targets) and "labels" in names and maker.can_shift():
            return {"labels": targets}
        extra["decoder_input_ids"] = maker.decoder_ids()
    return {name: value for name, value in extra.items() if name not in given}


def ordinary_ids(config: Any, vocab: int, shape: tuple[int, ...], drawn: Any) -> Tensor:
    """Token ids, of which none is special. `drawn` draws a recipe."""
    allowed = torch.tensor(sorted(set(range(vocab)) - special_ids(config)) or [0])
    choices = drawn(synthetic.labels(shape, classes=len(allowed)))
    return allowed.to(choices.device)[choices]


def _are_ids(targets: Any) -> bool:
    return isinstance(targets, Tensor) and targets.ndim == 2 and not targets.is_floating_point()


class _Labels:
    def __init__(self, core: Any, given: dict[str, Any], rows: int, placer: Placer) -> None:
        self._core, self._config, self._given = core, core.config, given
        self._rows, self._placer = rows, placer
        self._ids = given.get("input_ids")

    def for_task(self, names: list[str]) -> dict[str, Tensor]:
        if "start_positions" in names and self._ids is not None:
            ends = self._draw(synthetic.labels(2, self._rows, classes=self._shortest_row()))
            return {"start_positions": ends.amin(0), "end_positions": ends.amax(0)}
        if "labels" not in names or (labels := self._labels()) is None:
            return {}
        if "next_sentence_label" in names:
            return {"labels": labels, "next_sentence_label": self._classes(2)}
        return {"labels": labels}

    def needs_decoder_inputs(self, has_labels: bool) -> bool:
        """A model with a head makes its decoder's inputs from its labels or its input ids."""
        is_seq2seq = getattr(self._config, "is_encoder_decoder", False)
        if (has_labels or self._decodes_its_input()) and self.can_shift():
            return False
        return is_seq2seq and vocabulary(self._config, "decoder") is not None

    def can_shift(self) -> bool:
        names = ("decoder_start_token_id", "pad_token_id")
        return all(getattr(self._config, name, None) is not None for name in names)

    def decoder_ids(self) -> Tensor:
        if self._decodes_its_input() and isinstance(self._ids, Tensor):
            return self._ids
        return self._ordinary(self._decoder_length())

    def _decodes_its_input(self) -> bool:
        return self._has("QuestionAnswering", "Classification")

    def _decoder_length(self) -> int:
        ids = self._given.get("decoder_input_ids", self._ids)
        return _DECODER_LENGTH if ids is None else int(ids.shape[-1])

    def _ordinary(self, length: int) -> Tensor:
        vocab = vocabulary(self._config, "decoder") or 2
        return ordinary_ids(self._config, vocab, (self._rows, length), self._draw)

    def _labels(self) -> Tensor | None:
        ids = self._ids
        if self._has("ForCTC"):
            return self._ordinary(_TRANSCRIPT_LENGTH)
        if self._has("MultipleChoice") and ids is not None:
            return self._classes(ids.shape[1])
        if self._has("TokenClassification") and ids is not None:
            return self._unpadded(self._classes(self._config.num_labels, *ids.shape[1:]))
        if self._has("SemanticSegmentation") and "pixel_values" in self._given:
            return self._classes(self._config.num_labels, *self._given["pixel_values"].shape[-2:])
        if self._has(*_ROW_CLASSIFIERS):
            return self._row_labels()
        if not (self._core.can_generate() or self._has(*_LANGUAGE_MODELS)):
            return None
        if getattr(self._config, "is_encoder_decoder", False):
            return self._ordinary(self._decoder_length())
        labels = None if ids is None else self._unpadded(ids)
        return labels if labels is not None and survives_shift(labels) else None

    def _row_labels(self) -> Tensor:
        classes, problem = self._config.num_labels, getattr(self._config, "problem_type", None)
        if problem == "multi_label_classification":
            return self._classes(2, classes).to(self._core.dtype)
        if problem == "regression" or classes == 1:
            return self._draw(synthetic.normal(self._rows, classes)).squeeze(-1)
        return self._classes(classes)

    def _unpadded(self, labels: Tensor) -> Tensor:
        mask = self._given.get("attention_mask")
        if isinstance(mask, Tensor) and mask.shape == labels.shape:
            labels = labels.masked_fill(mask == 0, IGNORED)
        placeholder = image_placeholder(self._config)
        if isinstance(placeholder, int):
            labels = labels.masked_fill(self._given["input_ids"] == placeholder, IGNORED)
        return labels.long().clone()

    def _shortest_row(self) -> int:
        mask = self._given.get("attention_mask")
        real = torch.ones_like(self._given["input_ids"]) if mask is None else mask != 0
        return max(1, int(real.sum(-1).min()))

    def _classes(self, classes: int, *shape: int) -> Tensor:
        return self._draw(synthetic.labels(self._rows, *shape, classes=classes))

    def _has(self, *tasks: str) -> bool:
        return has_head(self._core, *tasks)

    def _draw(self, recipe: Any) -> Tensor:
        drawn: Tensor = self._placer.place(recipe, "targets")
        return drawn
