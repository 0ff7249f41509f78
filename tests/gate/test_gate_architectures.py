import pytest

from benchmarks.gate_changes import HARMS, REFACTORS, Change, judged

SLOW = "24 layers"  # left to the benchmark


@pytest.fixture(scope="module")
def baselines(tmp_path_factory):
    return tmp_path_factory.mktemp("baselines")


@pytest.mark.parametrize("change", [one for one in REFACTORS if one.family != SLOW], ids=str)
def test_a_refactor_passes_by_value(change, baselines):
    result, findings = judged(change, 0, baselines)
    assert [(one.layer, one.message) for one in findings] == []
    assert (result["method"], result["outcome"]) == ("values", "unchanged")


@pytest.mark.parametrize("seed", [4, 7])
@pytest.mark.parametrize("edits", [("renamed",), ("renamed", "wrapped", "fused")], ids=str)
def test_experts_keep_their_partners_where_other_ones_are_called(edits, seed, baselines):
    result, findings = judged(Change("experts", edits), seed, baselines)
    assert (findings, result["outcome"]) == ((), "unchanged")


@pytest.mark.parametrize("change", [one for one in HARMS if one.family != SLOW], ids=str)
def test_a_harmful_change_is_blocked_with_its_culprit_first(change, baselines):
    result, findings = judged(change, 0, baselines)
    assert change.blames(findings[0].layer), findings[0]
    assert result["runs"] <= 4
