"""However four gloo ranks share a model, their numbers are those of one process."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from pytest_modelhealth import DumpAnalyzer, Health, ModelHealthError, record
from pytest_modelhealth.dump.ranks import whole
from pytest_modelhealth.dump.statistics import COUNT, statistic
from pytest_modelhealth.run.hooks import current_hooks
from pytest_modelhealth.run.judging import judge
from tests.support.loops import named
from tests.support.ranks_script import CAN_SHARD

if sys.platform != "linux" or not torch.distributed.is_available() or not CAN_SHARD:
    pytest.skip("needs gloo on Linux, and FSDP on the CPU", allow_module_level=True)

from tests.support import parallel_script

FSDP1 = [
    f"{strategy.name}-{use_orig_params}"
    for strategy in parallel_script.ShardingStrategy
    for use_orig_params in (False, True)
]
OTHERS = ["fsdp2", "hsdp", "tensor", "sequence", "2d", "one-batch", "zero"]
AVERAGED = ["averaged", "clipped", "scaled", "fused"]
# Each rank has one term of these sums, and only statistics of the terms are recorded.
TABLE = {"positions:output_grad"}
UNKNOWN = {
    "tensor": set(),
    "sequence": set(),
    "one-batch": set(),
    "by-hand": {"down:output"},
    "by-hand-2d": {"down:output", *TABLE},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, parallel_script.__file__, folder]
    subprocess.run(command, check=True, timeout=280, env=environment)
    return folder


def alone(**how):
    with record(model := parallel_script.Net(), keep="**") as run:
        parallel_script.train(model, **how)
    return run.health


def health_of(folder, waived=()):
    dump = DumpAnalyzer(folder)
    whole(dump).header.run.allow = [
        {"kind": "rank-divergence", "layers": [layer], "reason": "meant"} for layer in waived
    ]
    return Health(dump, judge(dump, current_hooks()))


def numbers(health):
    merged = whole(health.dump)
    rows = np.stack([merged.step(step).rows for step in range(3)], axis=1)
    names = ("count", "norm", "abs_max", "std")
    return {
        tensor.name: np.array([statistic(name, own[own[:, COUNT] > 0]) for name in names])
        for tensor, own in zip(merged.header.tensors, rows, strict=True)
        if own[:, COUNT].any()
    }


def assert_same_numbers(health, expected, unknown, kinds=()):
    assert [finding.kind for finding in health.findings] == list(kinds)
    assert health.loss.to_numpy() == pytest.approx(expected.loss.to_numpy(), rel=1e-5)
    ours, theirs = numbers(health), numbers(expected)
    assert theirs.keys() - ours.keys() == unknown
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=2e-3, atol=1e-7, err_msg=name)


@pytest.mark.parametrize("scenario", [*FSDP1, *OTHERS, *AVERAGED])
def test_every_number_is_that_of_one_process_or_is_not_given(folder, scenario):
    expected = alone(after_backward=parallel_script.clip if scenario == "clipped" else None)
    health = health_of(folder / scenario)
    kinds = ["repeated-data"] * (scenario == "one-batch")
    assert_same_numbers(health, expected, UNKNOWN.get(scenario, TABLE), kinds)
    assert not health.notes


@pytest.mark.parametrize("scenario", parallel_script.KEPT)
def test_watchpoints_see_the_values_of_one_process(folder, scenario):
    def values(health):
        tensors = DumpAnalyzer._of([whole(health.dump)]).select_tensors("", iterations=1)
        return {tensor.name: np.sort(tensor.value(), axis=None) for tensor in tensors}

    theirs = values(alone())
    for name, value in values(health_of(folder / scenario)).items():
        np.testing.assert_allclose(value, theirs[name], atol=1e-5, err_msg=name)


def test_an_unused_layer_is_found_in_a_flat_parameter(folder):
    assert named(health_of(folder / "unused")) == [("no-gradient", "spare")]


@pytest.mark.parametrize("scenario", ["by-hand", "by-hand-2d"])
def test_tensors_split_by_hand_are_shards(folder, scenario):
    health = health_of(folder / scenario)
    assert not health.findings
    ours, theirs = numbers(health), numbers(alone())
    assert theirs.keys() - ours.keys() == UNKNOWN[scenario]
    for name in ours.keys() - {"down.bias"}:  # each rank adds a share of it
        np.testing.assert_allclose(ours[name][:, 0], theirs[name][:, 0], rtol=2e-3, err_msg=name)
    (note,) = health.notes
    assert (note.kind, note.layer) == ("rank-divergence", "up")
    with pytest.raises(ModelHealthError, match="no measurement"):
        health.activation_rms("down")


@pytest.mark.parametrize(
    ("scenario", "layer"),
    [
        ("unrelated", "positions"),
        ("never-broadcast", "positions"),
        ("hsdp-never-broadcast", "positions"),
        ("added-late", "act"),
    ],
)
def test_copies_that_start_apart_are_not_taken_for_shards(folder, scenario, layer):
    health = health_of(folder / scenario)
    assert named(health) == [("rank-divergence", layer)]
    assert "its weights differ" in health.findings[0].message


@pytest.mark.parametrize(
    ("waived", "left"),
    [([], [("norm", 0)]), (["norm"], [("head", 2)]), (["head"], [("norm", 0)]), (["*"], [])],
)
def test_a_waiver_hides_only_its_own_divergence(folder, waived, left):
    findings = health_of(folder / "two-faults", waived).findings
    assert [(one.layer, one.step) for one in findings] == left


def test_a_waiver_does_not_hide_the_layers_that_diverge_in_the_same_step(folder):
    assert named(health_of(folder / "unrelated", ["positions"])) == [("rank-divergence", "up")]
