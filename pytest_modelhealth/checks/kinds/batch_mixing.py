"""A sample's output that depends on the other samples of its batch."""

from __future__ import annotations

from dataclasses import dataclass
from types import MappingProxyType

from pytest_modelhealth.checks.evidence import Evidence, Hint
from pytest_modelhealth.checks.leaks import Leak, LeakCheck, LeakProbe
from pytest_modelhealth.checks.relations import Pair
from pytest_modelhealth.dump.finding import Finding


@dataclass(frozen=True, kw_only=True)
class SampleLeak(Leak):
    about = "what a sample's output depends on"
    kind: str = "batch-mixing"


class OtherSamples(LeakProbe):
    kind, gives, edit = SampleLeak.kind, SampleLeak, "other_samples"


class BatchMixing(LeakCheck):
    kind, order, needs, probe = SampleLeak.kind, 60, (SampleLeak,), OtherSamples
    summary = "A sample's output depends on the other samples, or on its place among them."
    message = "a sample's output changes when the other samples do"
    hint = MappingProxyType(
        {
            "torch": "an axis mix-up: batch_first left off, a reshape in place of a transpose, or "
            "a reduction over the batch. If the batch is not axis 0, pass batch_dim.",
            "thinc": "a reduction or a reshape over the batch. If meant, pass batch_dim=None.",
        }
    )

    def finding(self, run: Evidence, leak: Leak, message: str = "", hint: Hint = "") -> Finding:
        moved = "a sample's output changes with its place in the batch"
        return super().finding(run, leak, moved if leak.moved else message)

    def explains(self, pair: Pair) -> bool:
        leaks_too = pair.effect_is("causal-leak", "padding-leak") and pair.is_near
        return leaks_too or pair.effect_is("collapsed-output")
