"""A position that reads later ones, in a model that predicts them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from pytest_modelhealth.checks.check import Evaluation
from pytest_modelhealth.checks.evidence import Evidence, Hint
from pytest_modelhealth.checks.leaks import Leak, LeakCheck, LeakProbe
from pytest_modelhealth.checks.relations import Pair
from pytest_modelhealth.dump.finding import Finding


@dataclass(frozen=True, kw_only=True)
class FutureLeak(Leak):
    about = "what a position's output depends on"
    kind: str = "causal-leak"


class OtherFuture(LeakProbe):
    kind, gives, edit = FutureLeak.kind, FutureLeak, "future"

    def at_end(self, trained: Evaluation) -> Iterator[Leak]:
        is_clean = True
        for leak in super().at_end(trained):
            is_clean = False
            yield leak
        if is_clean and trained.model.uses_batch_statistics:
            forward = partial(trained.model.forward, mode="no_dropout")
            reference = forward()
            variant = next(trained.model.variants("common_future", reference))
            if doubt := self.doubt(forward, reference, variant):
                yield from (replace(one, in_training=True) for one in self.sources(forward, doubt))


class CausalLeak(LeakCheck):
    kind, order, needs, probe = FutureLeak.kind, 170, (FutureLeak,), OtherFuture
    summary = "A position reads later ones, in a model that must not."
    message = "an output changes when later positions do"
    hint = "a causal mask that is missing or shifted, padding on both sides, or a mean over time."

    def finding(self, run: Evidence, leak: Leak, message: str = "", hint: Hint = "") -> Finding:
        if leak.in_training:
            message = f"in training, {self.message}"
            hint = "a norm takes its statistics over time. Normalise each position by itself."
        return super().finding(run, leak, message, hint)

    def explains(self, pair: Pair) -> bool:
        return pair.effect_is("padding-leak") and pair.cause.layer == pair.effect.layer
