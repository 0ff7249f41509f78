"""The labels with which a Hugging Face model computes its own loss."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from pytest_modelhealth.backends.torch.inference.calling import Forward, survives_shift
from pytest_modelhealth.backends.torch.inference.hf_models import (
    has_head,
    image_placeholder,
    pretrained_core,
    special_ids,
    vocabulary,
)
from pytest_modelhealth.backends.torch.inference.placing import Placer
from pytest_modelhealth.backends.torch.trees import tensors_in
from pytest_modelhealth.spec import synthetic
from pytest_modelhealth.spec.fields import IGNORED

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
