"""A batch that holds one sample where it should hold many."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pytest_modelhealth.checks.check import Check
from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.dump.facts import DataFact
from pytest_modelhealth.dump.finding import Finding

KIND = "lost-samples"


@dataclass(frozen=True, kw_only=True)
class OneSample(DataFact):
    table = "one_sample"
    samples: int
    by_collate: bool = False  # else the model is given copies of one row


class LostSamples(Check):
    kind, order = KIND, 190
    summary = "Collating or indexing keeps one sample of each batch, or fills the batch with it."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        for one in run.facts(OneSample)[:1]:
            if one.by_collate:
                message = f"the collate function is given {one.samples} samples, and keeps one"
                hint = "look for a zip of unequal lists, or a list that is nested once too often."
            else:
                message = f"the {one.samples} rows of each batch are copies of one sample"
                hint = (
                    "look for a wrong index, or a dataset that returns one buffer again and again."
                )
            yield one.finding(KIND, message, hint, samples=one.samples)
