"""Labels that are not those of their inputs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pytest_modelhealth.checks.check import Check
from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.dump.facts import DataFact, at_the_loss
from pytest_modelhealth.dump.finding import Finding

KIND = "wrong-labels"
_CAUSES = {
    "shift": (
        "each position is trained to predict the token after the next",
        "the labels are shifted twice. Shift them in the data or in the loss, not in both.",
    ),
    "padding": (
        "{wrong} of the {labels} labels that the loss scores are padding",
        "set the labels to ignore_index, which is -100, where the mask marks padding.",
    ),
    "order": (
        "{wrong} of {labels} samples come with another label in the next epoch",
        "inputs and labels are shuffled apart. Index both with one permutation.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class LabelFault(DataFact):
    table = "label_faults"
    cause: str  # a key of `_CAUSES`
    wrong: int
    labels: int


class WrongLabels(Check):
    kind, order = KIND, 191
    summary = "Labels are shifted twice, shuffled apart from their inputs, or include the padding."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        for one in run.facts(LabelFault):
            message, hint = _CAUSES[one.cause]
            counts = {"wrong": one.wrong, "labels": one.labels}
            yield at_the_loss(one, run.header).finding(
                KIND, message.format(**counts), hint, **counts
            )
