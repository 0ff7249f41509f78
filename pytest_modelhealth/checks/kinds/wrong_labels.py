"""Labels that are not those of their inputs."""

from __future__ import annotations

from pytest_modelhealth.checks.mistakes import MistakeCheck

KIND = "wrong-labels"
_WORDING = {
    "shifted twice": (
        "each position is trained to predict the token after the next",
        "the labels are shifted twice. Shift them in the data or in the loss, not in both.",
    ),
    "padding scored": (
        "{wrong:,.0f} of the {labels:,.0f} labels that the loss scores are padding",
        "set the labels to ignore_index, which is -100, where the mask marks padding.",
    ),
    "shuffled apart": (
        "{wrong:,.0f} of {labels:,.0f} samples come with another label in the next epoch",
        "inputs and labels are shuffled apart. Index both with one permutation.",
    ),
}


class WrongLabels(MistakeCheck):
    kind, order, wording = KIND, 191, _WORDING
    summary = "Labels are shifted twice, shuffled apart from their inputs, or include the padding."
