"""Puts findings into Thinc's terms where their advice names torch's. It imports no Thinc."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from dataclasses import replace

from pytest_modelhealth.dump.analyzer import DumpAnalyzer
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.ranks import whole
from pytest_modelhealth.hookspecs import hookimpl

# By a term in the torch hint that each replaces.
_HINTS = {
    "nn.ModuleList": "a layer is called, but is missing from Model(..., layers=[...]).",
    "requires_grad_": "a backprop must call inc_grad for each parameter, and that of each child.",
    "self.training": "the forward function does not look at is_train.",
    "batch_first": "a reduction or a reshape over the batch. If it is meant, pass batch_dim=None.",
}
Results = list[Iterable[Finding]]


@hookimpl(wrapper=True)
def pytest_modelhealth_check(dump: DumpAnalyzer) -> Generator[None, Results, Results]:
    results = yield
    if whole(dump).header.run.backend != "thinc":
        return results
    return [
        [_reworded(one) if isinstance(one, Finding) else one for one in found] for found in results
    ]


def _reworded(finding: Finding) -> Finding:
    hint = next((text for term, text in _HINTS.items() if term in finding.hint), finding.hint)
    message = finding.message.replace("model.parameters()", "model.walk()")
    return replace(finding, message=message, hint=hint)
