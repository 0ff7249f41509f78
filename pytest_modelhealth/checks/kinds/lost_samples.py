"""A batch that holds one sample where it should hold many."""

from __future__ import annotations

from pytest_modelhealth.checks.mistakes import MistakeCheck

KIND = "lost-samples"
_WORDING = {
    "collate keeps one": (
        "the collate function is given {samples:.0f} samples, and keeps one",
        "look for a zip of unequal lists, or a list that is nested once too often.",
    ),
    "rows are copies": (
        "the {samples:.0f} rows of each batch are copies of one sample",
        "look for a wrong index, or a dataset that returns one buffer again and again.",
    ),
}


class LostSamples(MistakeCheck):
    kind, order, wording = KIND, 190, _WORDING
    summary = "Collating or indexing keeps one sample of each batch, or fills the batch with it."
