"""The nine rules against numpy, and what happens when a check cannot be made."""

import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from pytest_modelhealth import (
    DumpAnalyzer,
    ModelHealthError,
    OperatorOverflowWatchpoint,
    TensorAllZeroWatchpoint,
    TensorChangeAboveThresholdWatchpoint,
    TensorChangeBelowThresholdWatchpoint,
    TensorOverflowWatchpoint,
    TensorRangeWatchpoint,
    TensorTooLargeWatchpoint,
    TensorTooSmallWatchpoint,
    TensorUnchangedWatchpoint,
    Watchpoint,
)
from pytest_modelhealth.checks.watch import watch_findings
from tests.support.dumps import analyzer, build

vectors = arrays(float, 4, elements=st.integers(-8, 8).map(lambda n: n / 4))
NAN, INF = np.nan, np.inf


def hits_of(dump, watchpoint, **options):
    hits = dump.check_watchpoints([watchpoint], **options)
    return [(hit.tensor.name, hit.tensor.iteration, hit.error_code) for hit in hits]


def trained(*weights, keep=False):
    """A dump of one parameter that takes these values in turn."""
    weights = np.array(weights, dtype=float)
    updates = np.diff(weights, axis=0, append=weights[-1:])
    steps = [{"fc.weight": w, "fc.weight:update": u} for w, u in zip(weights, updates, strict=True)]
    return analyzer(steps, keep=keep)


@given(x=vectors, limit=st.integers(-4, 4).map(lambda n: n / 4))
def test_thresholds_agree_with_numpy(x, limit):
    dump = analyzer([{"w": x}])
    inside, percent = 100 * ((x >= -1) & (x <= 0.5)).mean(), abs(limit) * 100
    cases = [
        (TensorRangeWatchpoint("w", max_min_gt=limit), np.ptp(x) > limit),
        (TensorRangeWatchpoint("w", max_min_lt=limit), np.ptp(x) < limit),
        (TensorRangeWatchpoint("w", -1, 0.5, range_percentage_gt=percent), inside > percent),
        (TensorRangeWatchpoint("w", -1, 0.5, range_percentage_lt=percent), inside < percent),
        (TensorAllZeroWatchpoint("w", percent), 100 * (x == 0).mean() >= percent),
        (TensorTooLargeWatchpoint("w", max_gt=9, mean_gt=limit), x.mean() > limit),
    ]
    values = {"abs_mean": abs(x).mean(), "max": x.max(), "min": x.min(), "mean": x.mean()}
    for name, value in values.items():
        cases.append((TensorTooLargeWatchpoint("w", **{f"{name}_gt": limit}), value > limit))
        cases.append((TensorTooSmallWatchpoint("w", **{f"{name}_lt": limit}), value < limit))
    for watchpoint, expected in cases:
        assert hits_of(dump, watchpoint) == [("w", 0, 0)] * bool(expected), watchpoint


@given(p=vectors, x=vectors, keep=st.booleans())
def test_change_rules_agree_with_numpy_with_or_without_values(p, x, keep):
    dump, ratio = trained(p, x, keep=keep), abs(x - p).mean() / (abs(p).mean() + 0.5)
    for watchpoint, expected in [
        (TensorChangeAboveThresholdWatchpoint("fc.weight", 0.9, epsilon=0.5), ratio > 0.9),
        (TensorChangeBelowThresholdWatchpoint("fc.weight", 0.9, epsilon=0.5), ratio < 0.9),
        (TensorUnchangedWatchpoint("fc.weight"), np.allclose(x, p)),
    ]:
        assert hits_of(dump, watchpoint) == [("fc.weight", 1, 0)] * bool(expected)


def test_unchanged_asks_for_values_only_when_statistics_cannot_tell():
    watchpoint = TensorUnchangedWatchpoint("fc.weight", rtol=0.1, atol=0)
    with pytest.raises(ModelHealthError, match="keep='fc'"):
        hits_of(trained([1, 100], [1, 105]), watchpoint)
    assert hits_of(trained([1, 100], [1, 105], keep=True), watchpoint) == [("fc.weight", 1, 0)]
    assert hits_of(trained([1, 100], [6, 100], keep=True), watchpoint) == []


def test_a_frozen_parameter_is_unchanged():
    dump = analyzer([{"fc.weight": [1.0, 2.0]}] * 2, keep=False)
    assert hits_of(dump, TensorUnchangedWatchpoint("**")) == [("fc.weight", 1, 0)]


@pytest.mark.parametrize("update", [0.0, 0.01])
def test_a_change_outside_the_optimizer_is_not_taken_for_the_update(update):
    steps = [{"fc.weight": [value], "fc.weight:update": [update]} for value in (1.0, 5.0)]
    with pytest.raises(ModelHealthError, match="keep='fc'"):
        hits_of(analyzer(steps, keep=False), TensorChangeAboveThresholdWatchpoint("**", 0.5))


def test_a_first_step_is_an_error_hit_when_asked_for_or_alone():
    dump = trained([1], [2])
    listed = TensorUnchangedWatchpoint(dump.select_tensors(r"weight$", use_regex=True))
    assert hits_of(dump, listed) == [("fc.weight", 0, 4)]
    assert hits_of(dump, TensorUnchangedWatchpoint("**")) == []
    assert hits_of(trained([1]), TensorUnchangedWatchpoint("**")) == [("fc.weight", 0, 4)]


def test_nan_and_inf_are_errors_for_all_but_the_overflow_rule():
    dump = analyzer([{"w": value} for value in ([1.0], [NAN], [-INF], [NAN, INF])])
    hits = dump.check_watchpoints([TensorTooLargeWatchpoint("w", max_gt=5)])
    assert [(hit.error_code, hit.get_hit_detail()) for hit in hits] == [
        (c, None) for c in (1, 2, 3)
    ]
    assert hits[2].error_msg == ["it holds NaN", "it holds Inf"]
    assert hits_of(dump, TensorOverflowWatchpoint("w")) == [("w", step, 0) for step in (1, 2, 3)]


def test_operator_overflow_names_the_innermost_source():
    step = {
        "a:input": [1.0],
        "a.exp:input": [1.0],
        "a.exp:output": [INF],
        "a:output": [INF],
        "b:input": [INF],
        "b:output": [NAN],
        "c:input": [1.0],
        "c.weight": [NAN],
        "c:output": [NAN],
    }
    dump = analyzer([step], keep=False)
    for tensors in "**:output", "**", dump.select_tensors(""):
        assert hits_of(dump, OperatorOverflowWatchpoint(tensors)) == [("a.exp:output", 0, 0)]
    assert hits_of(dump, OperatorOverflowWatchpoint("*:output")) == [("a:output", 0, 0)]


def test_missing_values_name_the_keep_to_add():
    dump = analyzer([{"a.b:output": [1.0]}], keep=False)
    watchpoint = TensorRangeWatchpoint("**:output", 0, 1, range_percentage_gt=50)
    with pytest.raises(ModelHealthError, match=r"a\.b:output.*keep='a\.b'"):
        dump.check_watchpoints([watchpoint])
    (hit,) = dump.check_watchpoints([watchpoint], error_on_no_value=True)
    assert hit.error_code == 32 and "keep='a.b'" in hit.error_msg[0]


def test_a_tensor_over_the_memory_limit_is_not_loaded(tmp_path):
    build([{"w": np.zeros(200_000)}], folder=tmp_path)
    watchpoint = TensorRangeWatchpoint("w", 0, 1, range_percentage_gt=50)
    assert hits_of(DumpAnalyzer(tmp_path, mem_limit=1), watchpoint) == [("w", 0, 8)]
    assert hits_of(DumpAnalyzer(tmp_path, mem_limit=2048), watchpoint) == [("w", 0, 0)]


@pytest.mark.parametrize(
    ("glob", "names"),
    [
        ("**", ["a.weight"]),
        ("a.*:grad", ["a.weight:grad"]),
        ("**:output", ["a:output", ":output"]),
        ("a:output*", ["a:output", "a:output_grad"]),
        ("**.relu():output", ["a.relu():output"]),
        (["**", "a.weight", re.compile("t:grad")], ["a.weight", "a.weight:grad"]),
    ],
)
def test_a_glob_matches_a_suffix_only_where_it_spells_one(glob, names):
    all_names = ["a.weight", "a.weight:grad", "a:output", "a:output_grad", "a.relu():output"]
    dump = analyzer([{name: [1.0] for name in [*all_names, ":output"]}])
    assert hits_of(dump, TensorTooLargeWatchpoint(glob, max_gt=0)) == [(n, 0, 0) for n in names]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TensorOverflowWatchpoint([]), "no tensors"),
        (lambda: TensorOverflowWatchpoint("fc.wieght"), "Did you mean 'fc.weight'"),
        (lambda: TensorOverflowWatchpoint(3), "watches a glob"),
        (lambda: TensorTooLargeWatchpoint("**"), "at least one threshold"),
        (lambda: TensorTooLargeWatchpoint("**", max_gt=NAN), "must be a number"),
        (lambda: TensorAllZeroWatchpoint("**", 101), "from 0 to 100"),
        (lambda: TensorRangeWatchpoint("**", 0, range_percentage_gt=1), "both"),
        (lambda: TensorRangeWatchpoint("**", 1, 0, range_percentage_gt=1), "range_end"),
        (lambda: Watchpoint("**", norm=1), "must end in"),
        (lambda: TensorOverflowWatchpoint, "not a watchpoint"),
    ],
)
def test_mistakes_are_clear_errors(make, message):
    with pytest.raises(ModelHealthError, match=message):
        trained([1]).check_watchpoints([make()])


def test_users_can_write_their_own():
    class Median(Watchpoint):
        def measure(self, tensor, quantity):
            return np.median(self.values(tensor))

    dump = trained([1, 2, 9], [1, 4, 9], keep=True)
    (hit,) = dump.check_watchpoints([Median("fc.weight", median_gt=3)])
    assert (hit.get_threshold(), hit.get_hit_detail()) == ({"median_gt": 3}, {"median_gt": 4})


def test_hits_print_as_a_table_with_enough_digits():
    hits = trained([0.10004], [2]).check_watchpoints([TensorTooLargeWatchpoint("**", 0.1)])
    assert str(hits).splitlines() == [
        "tensor     step  value             limit",
        "fc.weight  0     abs_mean 0.10004  > 0.1",
        "fc.weight  1     abs_mean 2        > 0.1",
    ]


def test_findings_are_one_a_rule_and_layer():
    rules = [TensorTooLargeWatchpoint("**", max_gt=1.5), TensorUnchangedWatchpoint("**")]
    (finding,) = watch_findings(trained([1], [2], [3]), rules)
    assert (finding.kind, finding.layer, finding.step) == ("watchpoint", "fc.weight", 1)
    assert finding.evidence == {"hits": 2, "max_gt": 1.5, "max": 2}
    assert finding.message.splitlines()[-1].split() == ["fc.weight", "2", "max", "3", ">", "1.5"]


def test_a_watch_that_checks_nothing_does_not_pass_in_silence():
    watch = [TensorUnchangedWatchpoint("**")]
    with pytest.raises(ModelHealthError, match="steps=2"):
        watch_findings(trained([1]), watch)
    (note,) = watch_findings(analyzer([{"a": [1.0], "b": [1.0]}, {"a": [2.0]}]), watch)
    assert (note.level, note.layer) == ("note", "b")


def test_watchpoints_need_no_numpy():
    code = (
        "import sys, pytest_modelhealth as m; m.TensorUnchangedWatchpoint('**');"
        "assert not {'numpy', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("globs", "names"),
    [
        (["**", "!b"], ["a.weight", "c.weight"]),
        (["!a", "!b"], ["c.weight"]),
        (["a.*", "**:grad", "!a"], None),
        (["b.*", "**:grad", "!b:grad"], ["a.weight:grad", "b.weight"]),
    ],
)
def test_an_exclusion_takes_layers_away(globs, names):
    step = {name: [1.0] for name in ("a.weight", "a.weight:grad", "b.weight", "b.weight:grad")}
    dump, watchpoint = analyzer([{**step, "c.weight": [1.0]}]), Watchpoint(globs, max_gt=0)
    if names is None:
        with pytest.raises(ModelHealthError, match="no tensors to watch"):
            hits_of(dump, watchpoint)
    else:
        assert [name for name, _, _ in hits_of(dump, watchpoint)] == names
