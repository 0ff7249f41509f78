"""The model has seen the answer: in its input, or in training."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from pytest_modelhealth.checks.check import Check
from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.dump.facts import DataFact, at_the_loss
from pytest_modelhealth.dump.finding import Finding

KIND = "data-leak"


@dataclass(frozen=True, kw_only=True)
class VisibleLabels(DataFact):
    table = "visible_labels"
    shift: int | None = None  # from a position to the token that is its label
    column: int | None = None  # or else the feature that is the label


@dataclass(frozen=True, kw_only=True)
class Overlap(DataFact):
    table = "overlaps"
    shared: int
    samples: int  # that are evaluated


class DataLeak(Check):
    kind, order = KIND, 192
    summary = "The labels can be read in the input, or training samples are in the evaluation."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        for one in run.facts(VisibleLabels):
            if one.shift is None:
                message = f"the label is in the input, as feature {one.column} of each sample"
                yield one.finding(KIND, message, "drop that column, or end the window before it.")
            else:
                which = "the token before it" if one.shift else "its own token"
                yield at_the_loss(one, run.header).finding(
                    KIND,
                    f"the label of each position is {which}, which the model can read",
                    "to predict the next token, score logits[:, :-1] against tokens[:, 1:]. "
                    "To predict masked ones, mask the input that the model is given.",
                )
        # Evaluating on nothing but training samples is often meant.
        overlaps = [replace(o, is_certain=o.shared < o.samples) for o in run.facts(Overlap)]
        for overlap in sorted(overlaps, key=lambda one: not one.is_certain)[:1]:
            shared, samples = overlap.shared, overlap.samples
            yield overlap.finding(
                KIND,
                f"{shared} of the {samples} samples of an evaluation are also trained on",
                "split the data once, before any shuffle, and use that split for both.",
                shared=shared,
                samples=samples,
            )
