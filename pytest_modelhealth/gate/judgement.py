"""The verdict by bands, and notes on what a comparison could not see."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_modelhealth.checks.verdict import Waiver, apply_waivers
from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import lineage, selects
from pytest_modelhealth.dump.records import Node
from pytest_modelhealth.errors import did_you_mean
from pytest_modelhealth.gate.causes import Cause, Symptoms
from pytest_modelhealth.gate.comparison import Comparison
from pytest_modelhealth.gate.drift import drift_causes
from pytest_modelhealth.gate.profile import SEEDS, Profile
from pytest_modelhealth.gate.shifts import Shift, Tolerance
from pytest_modelhealth.gate.structure import structural_causes

Run = Callable[[int], Profile]  # the profile of the current code under one seed
Flow = Callable[[], Mapping[str, Node]]  # its nodes with their inputs, which may cost a pass

_SEEDS_BETWEEN_LOOKS = 4
_SEEDS_TO_SHOW_NO_EFFECT = 4
_UNSEEDED = {
    "weights": "the weights are not those of the baseline, and the seed does not draw them, so "
    "the band is widened to fit any draw and a small change can pass. Pass a factory as model=",
    "batch": "the batch is not that of the baseline, and the seed does not draw it, so the band "
    "is widened to fit any batch and a small change can pass. Use a synthetic recipe or fixed data",
}


@dataclass(frozen=True)
class Judgement:
    comparison: Comparison
    causes: list[Cause]  # those that stand, culprit first
    allowed: list[Cause]
    method: str = "bands"  # or "values"
    approximations: Sequence[Cause] = ()
    unjudged: str = ""  # what a pass says nothing of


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
    judgement = judge(comparison, waivers, flow)
    return replace(judgement, unjudged=_unjudged(comparison, judgement.allowed))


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


def caveats(comparison: Comparison, tolerance: Tolerance) -> list[Finding]:
    old, new = comparison.old, comparison.new
    notes = fixed_weights_note(old)
    if (unseeded := comparison.unseeded) and not old.has_values:
        notes = [_note(f"{_UNSEEDED[unseeded]}, then delete the baseline and write it again")]
    if new.seeds > 1 and (old.framework, old.device) != (new.framework, new.device):
        where = f"{old.framework} on {old.device}", f"{new.framework} on {new.device}"
        notes.append(_note("the baseline is from {}, and this run from {}".format(*where)))
    return notes + _idle_globs(new, tolerance)


def _unjudged(comparison: Comparison, allowed: Sequence[Cause]) -> str:
    if unseeded := comparison.unseeded:
        return f"the seed does not draw the {unseeded}, so only a large change would show"
    if wide := [cause.layer for cause in allowed if cause.place is not None]:
        return (
            f"what the allowed change in {wide[0]} feeds, and the gradients, until the baseline "
            "is updated"
        )
    return ""


def fixed_weights_note(profile: Profile) -> list[Finding]:
    if profile.weights.varies or profile.has_values:
        return []
    message = (
        "no seed initialises this model again (it is an instance, or it loads or seeds its own "
        "weights), so its band holds only the noise of data and dropout around these weights"
    )
    return [_note(message)]


def _idle_globs(profile: Profile, tolerance: Tolerance) -> list[Finding]:
    if not isinstance(tolerance, Mapping):
        return []
    names = [one.name for one in profile.layers] + [one.name for one in profile.parameters()]
    paths = {"loss", *(path for name in names for path in lineage(name))}
    return [
        _note(f"the tolerance for {glob!r} matches no layer.{did_you_mean(glob, sorted(paths))}")
        for glob in tolerance
        if not any(selects(glob, path) for path in paths)
    ]


def _note(message: str) -> Finding:
    return Finding("drift", message=message, level="note")
