"""The gate's verdict: as few runs as settle it, then causes, waivers and notes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from pytest_modelhealth.checks.waivers import Waiver, apply_waivers
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.gate.causes import Cause
from pytest_modelhealth.gate.comparison import Comparison
from pytest_modelhealth.gate.drift import drift_causes
from pytest_modelhealth.gate.profile import SEEDS, Profile
from pytest_modelhealth.gate.shifts import Tolerance
from pytest_modelhealth.gate.structure import structural_causes

Run = Callable[[int], Profile]  # the profile of the current code under one seed

_SEEDS_BETWEEN_LOOKS = 4
_SEEDS_TO_SHOW_NO_EFFECT = 4


@dataclass(frozen=True)
class Judgement:
    comparison: Comparison
    causes: list[Cause]  # those that stand, culprit first
    notes: list[Finding]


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
    return judge(comparison, waivers)


def judge_structure(comparison: Comparison, waivers: Sequence[Waiver] = ()) -> Judgement:
    """What one run can settle."""
    return _waive(comparison, structural_causes(comparison, with_calls=False), waivers)


def judge(comparison: Comparison, waivers: Sequence[Waiver] = ()) -> Judgement:
    structural = structural_causes(comparison, with_calls=True)
    return _waive(comparison, structural + drift_causes(comparison, structural), waivers)


def _waive(comparison: Comparison, causes: list[Cause], waivers: Sequence[Waiver]) -> Judgement:
    findings = [Finding(cause.kind, cause.layer, message=cause.message) for cause in causes]
    standing, notes = apply_waivers(findings, waivers)
    kept = set(map(id, standing))
    pairs = zip(causes, findings, strict=True)
    return Judgement(comparison, [cause for cause, one in pairs if id(one) in kept], notes)
