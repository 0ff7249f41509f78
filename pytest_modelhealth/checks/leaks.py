"""Edits what an output must not depend on, and looks whether it moves.

The kinds for other samples, for the future and for padding differ only in the edit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from pytest_modelhealth.checks.check import Check, Evaluation, Probe
from pytest_modelhealth.checks.evidence import Evidence, Hint
from pytest_modelhealth.compare.adapter import (
    CannotProbe,
    Edit,
    Variant,
)
from pytest_modelhealth.compare.culprits import (
    ROUNDINGS,
    UNCHANGED,
    Pairing,
    limit,
    rounding,
)
from pytest_modelhealth.compare.distances import Region
from pytest_modelhealth.compare.traces import Array, Event, Trace
from pytest_modelhealth.dump.facts import Fact, Site
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.records import Header

MOST_SOURCES = 64
_HIDDEN = "a further leak would not show behind the one that is allowed"
Forward = Callable[..., Trace]  # `Adapter.forward`, perhaps in another mode


class Doubt(NamedTuple):
    variant: Variant
    output: int
    region: Region
    change: float


@dataclass(frozen=True, kw_only=True)
class Leak(Site, Fact):
    """The first call that let an edit through."""

    table = "leaks"
    kind: str = ""  # the three kinds share a table
    change: float  # the largest, over the output's RMS
    rounding: float  # measured only where the two passes ran different kernels
    moved: bool = False  # it is the sample's place in the batch that matters
    output: int = 0  # which of the model's
    in_training: bool = False  # through the batch's statistics
    is_inferred: bool = False  # nobody promised that there is no such leak

    @property
    def is_usual(self) -> bool:
        """Published speech and text models let a window reach over the edge of their padding."""
        return self.is_inferred and "conv" in (self.operation or "")

    @classmethod
    def key(cls) -> str:
        return cls.kind

    @classmethod
    def stored(cls, header: Header) -> list[dict[str, Any]]:
        rows = [row for row in super().stored(header) if row.get("kind") == cls.kind]
        if header.measured is None:  # such dumps hold the dtype's epsilon, of which 16 may differ
            return [row | {"rounding": row.get("rounding", 0) * 16 / ROUNDINGS} for row in rows]
        return rows


class LeakProbe(Probe):
    gives: ClassVar[type[Leak]]
    edit: ClassVar[Edit]

    def at_end(self, trained: Evaluation) -> Iterable[Leak]:
        model, reference, _ = trained.model, trained.reference, trained.prediction
        for variant in model.variants(self.edit, reference):
            is_unsteady = reference.keeps_state and trained.repeat_change
            doubt = None if is_unsteady else self.doubt(model.forward, reference, variant)
            if is_unsteady or (doubt and trained.repeat_change):
                raise CannotProbe("two calls on one batch already differ")
            if doubt:
                return self.sources(model.forward, doubt)
            trained.has_repeated = True
        return ()

    def doubt(self, forward: Forward, reference: Trace, variant: Variant) -> Doubt | None:
        """The first protected part of an output that moves, unless a gentler edit moves none."""
        doubts, errors = [], []
        for one in (variant, *variant.gentler):
            try:
                doubt = _moved(reference, forward(one.batch), one)
            except CannotProbe as reason:
                errors.append(reason)
                continue
            if doubt is None:
                return None
            doubts.append(doubt)
        if not doubts:
            raise errors[0]
        return doubts[0]

    def sources(self, forward: Forward, doubt: Doubt) -> Iterator[Leak]:
        """Trace both batches. Past a waiver, mend each source in turn to see the next."""
        first, mended = forward(trace=True), dict[object, Array]()
        variant, inner = doubt.variant, doubt.variant.region or doubt.region
        measure = (doubt.region if doubt.region.moved_to else inner).change

        def mend(event: Event) -> Array | None:
            if event.value is None or event.key not in mended:
                return None
            return inner.restored(mended[event.key], event.value)

        second = forward(variant.batch, trace=True)
        # Other shapes or rows mean other kernels, which round differently.
        noise = 0.0
        if doubt.region.moved_to or first.forms() != second.forms():
            noise = rounding(first, forward(weights="nudged"), doubt.output)
        while True:
            least = min(max(UNCHANGED, noise), doubt.change / 2)
            source = Pairing(first, second).culprit(first.results[doubt.output], measure, least)
            if source.key in mended or len(mended) == MOST_SOURCES:
                raise CannotProbe(_HIDDEN)
            yield self.gives(
                **source.site(),
                change=doubt.change,
                rounding=noise,
                moved=doubt.region.moved_to is not None,
                output=doubt.output,
                is_inferred=variant.is_inferred,
            )
            if not self.is_waived or doubt.change <= limit(noise):
                return
            if source.value is None or doubt.region.moved_to:
                raise CannotProbe(_HIDDEN)
            mended[source.key] = source.value
            second = forward(variant.batch, trace=True, patch=mend)
            further = _moved(first, second, variant)
            if further is None or further.region.moved_to:
                return
            doubt = further


class LeakCheck(Check):
    probe: ClassVar[type[LeakProbe]]
    message: ClassVar[str]
    hint: ClassVar[Hint]

    def judge(self, run: Evidence) -> Iterator[Finding]:
        for leak in run.facts(self.probe.gives):
            if leak.change > limit(leak.rounding):
                yield self.finding(run, leak)

    def finding(self, run: Evidence, leak: Leak, message: str = "", hint: Hint = "") -> Finding:
        size = f"by {leak.change:.2g} of its size, from `{leak.operation}` on"
        which = f" (in the model's output number {leak.output + 1})" if leak.output else ""
        return run.finding(
            self.kind,
            leak.layer,
            f"{message or self.message}, {size}{which}",
            hint or self.hint,
            step=run.indices[-1],
            location=leak.location,
            change=leak.change,
            limit=limit(leak.rounding),
        )


def _moved(reference: Trace, edited: Trace, variant: Variant) -> Doubt | None:
    for index, pair in enumerate(zip(reference.outputs, edited.outputs, strict=False)):
        for region in variant.protected(index, pair[1]):
            # Copies of one sample must agree with each other, unless each draws its own noise.
            if region.moved_to and reference.draws:
                continue
            if (size := region.change(*pair) or 0.0) > UNCHANGED:
                return Doubt(variant, index, region, size)
    return None
