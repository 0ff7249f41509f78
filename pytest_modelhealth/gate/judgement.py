"""The gate's verdict: as few runs as settle it, then causes, waivers and notes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from pytest_modelhealth.checks.waivers import Waiver, apply_waivers
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.records import Node
from pytest_modelhealth.gate.causes import Cause
from pytest_modelhealth.gate.comparison import Comparison
from pytest_modelhealth.gate.drift import drift_causes
from pytest_modelhealth.gate.profile import SEEDS, Profile
from pytest_modelhealth.gate.shifts import Shift, Tolerance
from pytest_modelhealth.gate.structure import structural_causes
from pytest_modelhealth.gate.symptoms import Symptoms

Run = Callable[[int], Profile]  # the profile of the current code under one seed
Flow = Callable[[], Mapping[str, Node]]  # its nodes with their inputs, which may cost a pass

_SEEDS_BETWEEN_LOOKS = 4
_SEEDS_TO_SHOW_NO_EFFECT = 4


@dataclass(frozen=True)
class Judgement:
    comparison: Comparison
    causes: list[Cause]  # those that stand, culprit first
    allowed: list[Cause]


def further_seeds(profile: Profile, total: int) -> Iterator[int]:
    return (((profile.seed or 0) + offset) % 2**32 for offset in range(profile.seeds, total))


def sample(profile: Profile, run: Run) -> Profile:
    """Widen one run into a baseline. Code that no seed affects keeps to that one run."""
    alone = profile.own_run()
    for seed in further_seeds(profile, SEEDS):
        profile.include(run(seed))
        if profile.seeds == _SEEDS_TO_SHOW_NO_EFFECT and profile.ignores_seed():
            return alone
    return profile


def judge_with_reruns(
    baseline: Profile,
    current: Profile,
    run: Run,
    tolerance: Tolerance = None,
    waivers: Sequence[Waiver] = (),
    flow: Flow = dict,
) -> Judgement:
    """`current` is one run under the baseline's own seed. It takes in each further run."""
    comparison = Comparison(baseline, current, tolerance)
    judgement = judge_structure(comparison, waivers)
    if judgement.causes or comparison.repeats():
        return judgement
    for seed in further_seeds(current, baseline.seeds):
        current.include(run(seed))
        if current.seeds % _SEEDS_BETWEEN_LOOKS == 0 or current.seeds == baseline.seeds:
            comparison = Comparison(baseline, current, tolerance)
            # Stopping early can only pass a model, so it adds no false failure.
            if comparison.is_settled(baseline.seeds):
                break
    return judge(comparison, waivers, flow)


def judge_structure(comparison: Comparison, waivers: Sequence[Waiver] = ()) -> Judgement:
    """What one run can settle."""
    return Judgement(comparison, *_split(structural_causes(comparison, with_calls=False), waivers))


def judge(comparison: Comparison, waivers: Sequence[Waiver] = (), flow: Flow = dict) -> Judgement:
    """What an allowed cause can have moved is set aside, and the rest is traced again."""

    def structural() -> tuple[list[Cause], list[Cause]]:
        return _split(structural_causes(comparison, with_calls=True), waivers)

    def is_allowed(layer: str) -> bool:
        return not apply_waivers([Finding("drift", layer)], waivers)[0]

    standing, fresh = structural()
    allowed: list[Cause] = []
    explained: set[Shift] = set()
    while True:
        if fresh:
            symptoms = Symptoms(comparison, flow())
            explained.update(*(symptoms.of(cause, is_allowed) for cause in fresh))
            allowed += fresh
        drift, fresh = _split(drift_causes(comparison.without(explained), standing), waivers)
        if not fresh:
            return Judgement(comparison, standing + drift, allowed)
        standing = structural()[0]  # the tracing has added rows to them


def waiver_notes(allowed: Sequence[Cause], waivers: Sequence[Waiver]) -> list[Finding]:
    """One for each allowed cause, and one for each waiver that was not needed."""
    return apply_waivers([cause.finding() for cause in allowed], waivers)[1]


def _split(causes: list[Cause], waivers: Sequence[Waiver]) -> tuple[list[Cause], list[Cause]]:
    """Those that stand, and those that are allowed."""
    standing = [cause for cause in causes if apply_waivers([cause.finding()], waivers)[0]]
    return standing, [cause for cause in causes if cause not in standing]
