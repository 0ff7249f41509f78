from functools import cache, partial

import pytest

from benchmarks.gate_changes import HARMS, REFACTORS, profile
from pytest_modelhealth.gate.judgement import judge_with_reruns, sample

SLOW = "24 layers"  # left to the benchmark


@cache
def baseline(family):
    run = partial(profile, family, ())
    return sample(run(0), run)


def causes(change):
    run = partial(profile, change.family, change.edits)
    return judge_with_reruns(baseline(change.family), run(0), run).causes


@pytest.mark.parametrize("change", [one for one in REFACTORS if one.family != SLOW], ids=str)
def test_a_refactor_passes(change):
    assert [(cause.layer, cause.message) for cause in causes(change)] == []


@pytest.mark.parametrize("change", [one for one in HARMS if one.family != SLOW], ids=str)
def test_a_harmful_change_is_blocked_with_its_culprit_first(change):
    first = causes(change)[0]
    assert change.blames(first.layer), first
