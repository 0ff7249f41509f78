"""A block of a weight that never learns, since the code drops the outputs that it gives."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_modelhealth.checks.check import Check
from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.checks.kinds.no_gradient import KIND
from pytest_modelhealth.dump.facts import Fact
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import parent_of


@dataclass(frozen=True, kw_only=True)
class UnreadUnits(Fact):
    table = "unread_units"
    parameter: str
    units: int
    unread: int
    first: int
    last: int
    is_head: bool  # no layer with weights follows


class BlockCutOff(Check):
    kind, order = KIND, 121
    summary = "A layer's output is split or sliced, and one part is never read."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        facts = {fact.parameter: fact for fact in run.facts(UnreadUnits)}
        for name, fact in facts.items():
            zeros = run.series("zero_fraction", name, "grad")
            if any(share < 0.999 * fact.unread / fact.units for share in zeros):
                continue  # another step reads them
            layer = parent_of(name) if name.endswith(".weight") else name
            message = (
                f"{fact.unread} of its {fact.units} outputs, from {fact.first} to {fact.last}, "
                "are never read, so their weights get no gradient"
            )
            # A head may be wider than its task, and a stack's last block has outputs to spare.
            alike = re.compile(re.sub(r"\d+", r"\\d+", re.escape(name)))
            peers = (one for one in run.trainable if alike.fullmatch(one.name))
            shape = run.header.parameters[name].shape
            if fact.is_head or any(one.name not in facts and one.shape == shape for one in peers):
                yield run.note(KIND, layer, message, unread=fact.unread)
            else:
                hint = "after a split or a slice, one part is dropped or another is used twice."
                yield run.finding(KIND, layer, message, hint, unread=fact.unread)
