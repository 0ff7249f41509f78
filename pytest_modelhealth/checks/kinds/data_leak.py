"""The model has seen the answer: in its input, or in training."""

from __future__ import annotations

from pytest_modelhealth.checks.mistakes import MistakeCheck
from pytest_modelhealth.checks.relations import Pair

KIND = "data-leak"
_OWN_TOKEN = "the label of each position is its own token, which the model can read"
_SHIFT = "to predict the next token, score logits[:, :-1] against tokens[:, 1:]."
_FEATURE = "the label is in the input, as feature {column:.0f} of each sample"
_WORDING = {
    "not shifted": (_OWN_TOKEN, _SHIFT),
    "shifted back": ("the label of each position is the token before it", _SHIFT),
    "not masked": (_OWN_TOKEN, "the masks are in the labels, but not in the model's input."),
    "may be an autoencoder": (_OWN_TOKEN, None),
    "label is a feature": (_FEATURE, "drop that column, or end the window before it."),
    "may be a toy task": (_FEATURE, None),
    "splits overlap": (
        "{shared:,.0f} of the {samples:,.0f} samples of an evaluation are also trained on",
        "split the data once, before any shuffle, and use that split for both.",
    ),
    "nothing held out": ("all {samples:,.0f} samples that are evaluated are also trained on", None),
}


class DataLeak(MistakeCheck):
    kind, order, wording = KIND, 192, _WORDING
    summary = "The labels can be read in the input, or training samples are in the evaluation."

    def explains(self, pair: Pair) -> bool:
        """One overlap can show both in the loaders' indices and in the samples."""
        return "splits_overlap" in pair.cause.evidence and pair.effect_is(KIND, having="shared")
