"""Parameters of a user's loop that no recorded step covers."""

from __future__ import annotations

from collections.abc import Iterator

from pytest_modelhealth.checks.evidence import Evidence, skip
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import common_ancestor

KIND = "not-updated"


def check(evidence: Evidence) -> Iterator[Finding]:
    for facts in evidence.probes("unstepped"):
        names = facts["parameters"]
        layer = common_ancestor(names)
        if facts["has_gradient"]:
            yield evidence.finding(
                KIND,
                layer or "optimizer",
                f"{len(names)} parameters have gradients, but their optimizer never steps, "
                f"while another makes {facts['other_steps']} steps",
                "the loop does not call that optimizer's step().",
                parameters=len(names),
            )
        else:
            yield skip(KIND, f"no recorded step trains {layer or names[0]}")
