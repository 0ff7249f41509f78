"""Terms of the loss that train nothing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pytest_modelhealth.checks.check import Check
from pytest_modelhealth.checks.evidence import Evidence
from pytest_modelhealth.checks.kinds.no_gradient import MissingGradient
from pytest_modelhealth.dump.facts import Fact, LossCall, Site
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import is_under

KIND = "detached-loss"


@dataclass(frozen=True, kw_only=True)
class DetachedTerm(Site, Fact):
    """The site is where it lost its gradient, or else where it is computed."""

    table = "detached_terms"
    is_constant: bool  # it never had one


class DetachedLoss(Check):
    kind, order = KIND, 125
    summary = "A term of the loss passes no gradient, or is computed and left out."

    def judge(self, run: Evidence) -> Iterator[Finding]:
        idle = run.facts(MissingGradient)
        named = {one.cut.location for one in idle if one.cut and one.cut.reaches_loss}
        for term in dict.fromkeys(run.facts(DetachedTerm)):
            if term.is_constant:
                message = f"the term `{term.operation}` of the loss depends on no trainable weight"
                yield Finding(KIND, term.layer, None, message, location=term.location, level="note")
            elif term.location not in named:  # else it starves layers, which `no-gradient` says
                yield run.finding(
                    KIND,
                    term.layer,
                    f"`{term.operation}` cuts a term of the loss from the graph, so it changes "
                    "the loss's value and no gradient",
                    "add the tensor itself. Keep item() and detach() for the logs.",
                    location=term.location,
                )
        unused = [one for one in idle if one.in_output and not (one.woken_by or one.cut)]
        yield from _left_out(run, [one.parameter for one in unused])


def _left_out(run: Evidence, unused: list[str]) -> Iterator[Finding]:
    """A head that nothing scores may be spare. One that has a loss of its own is meant to learn."""
    unused = [name for name in unused if not run.was_measured(name, "grad")]
    calls = (
        one for one in run.facts(LossCall) if one.function.endswith(("_loss", "entropy", "logits"))
    )
    heads = {head: call.location for call in calls for head in call.sources if head}
    for head, location in heads.items():
        if any(is_under(name, head) for name in unused):
            yield run.finding(
                KIND,
                head,
                "its loss is computed, but is no part of the one that is trained on",
                "add this term to the total, or call backward() on it.",
                location=location,
            )
