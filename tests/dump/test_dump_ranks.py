"""Merging ranks into the view of one process."""

import numpy as np
import pytest

from pytest_modelhealth import DumpAnalyzer, Watchpoint
from pytest_modelhealth.dump.ranks import whole
from pytest_modelhealth.dump.statistics import measure_array, statistic
from tests.support.dumps import build


def merged(*ranks, sharded=()):
    records = [build(steps, rank=r, world_size=len(ranks)) for r, steps in enumerate(ranks)]
    for record in records:
        for name in sharded:
            record.header.parameters[name].sharded = True
    return whole(DumpAnalyzer._of(records))


def assert_describes(record, owner, role, expected):
    index = record.tensor_id(owner, role)
    np.testing.assert_allclose(record.step(0).rows[index], measure_array(np.array(expected)))
    np.testing.assert_allclose(record.store.value(index, 0), expected)


def test_one_rank_is_its_own_whole():
    record = build([{"fc.weight": [1.0]}])
    assert whole(DumpAnalyzer._of([record])) is record


def test_pieces_pool_and_copies_count_once():
    record = merged(
        [{"a.weight": [1.0, 2.0], "b.weight": [3.0], "a:output": [1.0], "a:output_grad": [6.0]}],
        [{"a:output_grad": [3.0], "a:output": [-5.0], "b.weight": [4.0], "a.weight": [1.0, 2.0]}],
        [{"a.weight": [1.0, 2.0], "b.weight": [], "only_here:output": [7.0]}],
        sharded=["b.weight"],
    )
    assert_describes(record, "a.weight", "weight", [1, 2])
    assert_describes(record, "b.weight", "weight", [3, 4])
    assert_describes(record, "a", "output", [1, -5])
    assert_describes(record, "a", "output_grad", [2, 1])
    assert_describes(record, "only_here", "output", [7])
    assert record.step(0).losses == {0: 2.0}


def test_a_nan_in_one_ranks_copy_shows():
    record = merged(*([{"a.weight": [value]}] for value in (1.0, np.nan, 1.0)))
    np.testing.assert_array_equal(record.step(0).rows[0], measure_array(np.array([np.nan])))


def test_only_steps_that_every_rank_finished_count():
    step = {"a.weight": [1.0]}
    assert merged([step] * 3, [step] * 2).store.steps() == [0, 1]


def test_many_saved_ranks_merge_to_numpy_on_the_whole(tmp_path):
    batch = np.random.default_rng(0).normal(size=(64, 5))
    for rank, share in enumerate(batch):
        build([{"fc:output": share}], folder=tmp_path, rank=rank, world_size=64, run_id="a")
    dump = DumpAnalyzer(tmp_path)
    assert whole(dump) is whole(dump)
    assert whole(dump).step(0).rows[0] == pytest.approx(measure_array(batch))


def test_a_small_spread_beside_a_large_mean_survives_saving_and_merging(tmp_path):
    batch = 1e10 + np.random.default_rng(0).normal(size=(3, 50))
    for rank, share in enumerate(batch):
        build([{"fc:output": share}], folder=tmp_path, rank=rank, world_size=3, run_id="a")
    dump = DumpAnalyzer(tmp_path)
    hits = dump.check_watchpoints([Watchpoint("fc:output", std_gt=0)])
    assert [hit.get_hit_detail()["std_gt"] for hit in hits] == pytest.approx(batch.std(axis=1))
    assert statistic("std", whole(dump).step(0).rows[0]) == pytest.approx(batch.std())
