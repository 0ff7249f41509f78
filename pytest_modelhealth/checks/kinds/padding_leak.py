"""An output that depends on what stands in the padding."""

from __future__ import annotations

from dataclasses import dataclass, replace

from pytest_modelhealth.checks.evidence import Evidence, Hint
from pytest_modelhealth.checks.leaks import Leak, LeakCheck, LeakProbe
from pytest_modelhealth.dump.finding import Finding


@dataclass(frozen=True, kw_only=True)
class PaddingLeak(Leak):
    about = "whether the padding matters"
    kind: str = "padding-leak"


class OtherPadding(LeakProbe):
    kind, gives, edit = PaddingLeak.kind, PaddingLeak, "padding"


class ReadsPadding(LeakCheck):
    kind, order, needs, probe = PaddingLeak.kind, 180, (PaddingLeak,), OtherPadding
    summary = "A real position's output depends on the padding."
    message = "a real position's output changes when the padding does"
    hint = "the mask is inverted, is not passed on, or is left out of a mean."

    def finding(self, run: Evidence, leak: Leak, message: str = "", hint: Hint = "") -> Finding:
        finding = super().finding(run, leak)
        return replace(finding, level="note") if leak.is_usual else finding
