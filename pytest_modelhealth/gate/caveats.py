"""Notes on what a comparison could not see, or saw through a wider band."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pytest_modelhealth.dump.finding import Finding
from pytest_modelhealth.dump.names import lineage, selects
from pytest_modelhealth.errors import did_you_mean
from pytest_modelhealth.gate.causes import Cause
from pytest_modelhealth.gate.comparison import Comparison
from pytest_modelhealth.gate.profile import Profile
from pytest_modelhealth.gate.shifts import Tolerance

_UNSEEDED = {
    "weights": "the weights are not those of the baseline, and the seed does not draw them, so "
    "the band is widened to fit any draw and a small change can pass. Pass a factory as model=",
    "batch": "the batch is not that of the baseline, and the seed does not draw it, so the band "
    "is widened to fit any batch and a small change can pass. Use a synthetic recipe or fixed data",
}


def caveats(comparison: Comparison, tolerance: Tolerance) -> list[Finding]:
    old, new = comparison.old, comparison.new
    notes = fixed_weights_note(old)
    if unseeded := comparison.unseeded:
        notes = [_note(f"{_UNSEEDED[unseeded]}, then delete the baseline and write it again")]
    if new.seeds > 1 and (old.framework, old.device) != (new.framework, new.device):
        where = f"{old.framework} on {old.device}", f"{new.framework} on {new.device}"
        notes.append(_note("the baseline is from {}, and this run from {}".format(*where)))
    return notes + _idle_globs(new, tolerance)


def unjudged(comparison: Comparison, allowed: Sequence[Cause]) -> str:
    """What a pass says nothing of, if anything."""
    if unseeded := comparison.unseeded:
        return f"the seed does not draw the {unseeded}, so only a large change would show"
    if wide := [cause.layer for cause in allowed if cause.place is not None]:
        return (
            f"what the allowed change in {wide[0]} feeds, and the gradients, until the baseline "
            "is updated"
        )
    return ""


def fixed_weights_note(profile: Profile) -> list[Finding]:
    if profile.weights.varies:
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
