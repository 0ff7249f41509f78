"""An argument of `forward` that `parity.differs` says must matter, and that does not."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_modelhealth.checks.check import Check
from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.checks.kinds.mismatch.declared import Compared, made, not_made
from pytest_modelhealth.dump.finding import Finding

KIND = "ignored-option"


class IgnoredOption(Check):
    kind, order = KIND, 200
    summary = "An argument that `parity.differs` passes changes nothing."

    def why_not(self, run: Evidence) -> str | None:
        is_idle = run.info.checks is not None and not run.facts(Compared)
        return "compare= has no parity.differs(...)" if is_idle else None

    def judge(self, run: Evidence) -> Iterator[Finding]:
        yield from not_made(run, KIND)
        for one in made(run, KIND):
            if one.distance is None:
                yield run.finding(
                    KIND,
                    one.layer,
                    f"under {one.comparison}, the prediction is the same as without",
                    "the value gets as far as this layer, which neither uses it nor passes it on.",
                    location=one.location,
                )
