"""What a failure says beyond its own table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from pytest_modelhealth.dump.finding import Verdict
from pytest_modelhealth.report.findings import verdict_text
from pytest_modelhealth.report.style import Style


@dataclass
class Context:
    """Shared by a `Health` and its series. The plugin fills in what only pytest knows."""

    verdict: Verdict = field(default_factory=Verdict)
    inferred: Mapping[str, str] = field(default_factory=dict)
    style: Style = field(default_factory=Style)
    reproduce: str = ""
    accept: str = ""  # the command that takes the gate's findings into the baseline

    def text(self) -> str:
        parts = [verdict_text(self.verdict, self.inferred, self.style)]
        if self.accept:
            parts.append(self.style.plain(f"To accept the change: {self.accept}"))
        if self.reproduce:
            parts.append(self.style.plain(f"Reproduce: {self.reproduce}"))
        return "\n".join(filter(None, parts))
