"""Two real gloo processes on loopback."""

import socket
import subprocess
import sys

import pytest
import torch

from pytest_modelhealth import DumpAnalyzer, Health, ModelHealthError, examine, record
from pytest_modelhealth.cli import main
from pytest_modelhealth.run.hooks import current_hooks
from pytest_modelhealth.run.judging import judge
from tests.support import ranks_script
from tests.support.loops import named, values

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.distributed.is_available(), reason="needs gloo on Linux"
)
sharding = pytest.mark.skipif(not ranks_script.CAN_SHARD, reason="needs FSDP2 on the CPU")


@pytest.fixture(scope="module")
def torchrun():
    def command(*arguments):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        launcher = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *flags]
        return [*launcher, ranks_script.__file__, *map(str, arguments)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield command


@pytest.fixture(scope="module")
def folder(torchrun, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run(torchrun("scenarios", folder), check=True, timeout=300)
    return folder


@pytest.fixture(scope="module")
def alone():
    with record(model := ranks_script.build()) as run:
        ranks_script.train(model)
    return run.health


def health_of(folder):
    dump = DumpAnalyzer(folder)
    assert (dump.get_ranks(), dump.partial) == ([0, 1], None)
    return Health(dump, judge(dump, current_hooks()))


def assert_like(health, alone):
    health.assert_healthy()
    for measure in ("grad_norm", "weight_norm", "activation_rms"):
        ours, theirs = (getattr(one, measure)(["1", "2", "4"]) for one in (health, alone))
        assert values(ours) == pytest.approx(values(theirs), rel=1e-4)
    assert values(health.loss) == pytest.approx(values(alone.loss), rel=1e-5)


@pytest.mark.parametrize("wrapper", ["ddp", pytest.param("fsdp", marks=sharding)])
def test_two_ranks_give_the_numbers_of_one_process_on_the_whole_batch(folder, alone, wrapper):
    assert_like(health_of(folder / wrapper), alone)


@sharding
def test_a_sharded_model_lists_the_probes_that_it_cannot_run(folder):
    assert "sharded" in health_of(folder / "fsdp").skipped["batch-mixing"]
    assert "batch-mixing" not in health_of(folder / "ddp").skipped


def test_only_rank_0_reports_a_bypassed_wrapper(folder):
    assert (folder / "bypassed-0.txt").read_text() == "[('rank-divergence', '1')] [0, 1]"
    assert (folder / "bypassed-1.txt").read_text() == "[] [1]"


@pytest.mark.parametrize(
    ("scenario", "layer", "what"), [("ignored", "4", "gradients"), ("unsynced", "2", "weights")]
)
def test_the_layer_that_differs_is_named(folder, scenario, layer, what):
    health = health_of(folder / scenario)
    assert named(health) == [("rank-divergence", layer)]
    assert f"its {what} differ between rank 0 and rank 1" in health.findings[0].message


def test_gradients_averaged_by_hand_are_no_divergence(folder):
    health_of(folder / "by-hand").assert_healthy()


@pytest.mark.parametrize(
    ("scenario", "rank"), [("nan", 1), pytest.param("fsdp-nan", 1, marks=sharding), ("talking", 0)]
)
def test_a_nan_is_reported_with_its_rank(folder, scenario, rank):
    (finding,) = health_of(folder / scenario).findings
    assert (finding.kind, finding.layer, finding.step) == ("nonfinite", "0", 1)
    assert finding.message.startswith(f"on rank {rank}, ")
    assert scenario != "nan" or finding.source == "return torch.log(x + 20)"


def test_a_model_that_talks_to_other_ranks_is_not_run_again(folder):
    assert "every rank" in health_of(folder / "chatty").skipped["batch-mixing"]


@sharding
def test_train_stops_a_sharded_program_under_torchrun(torchrun, alone):
    health = examine(train=torchrun("fsdp"))
    assert health.dump.get_ranks() == [0, 1]
    assert_like(health, alone)


def test_a_rank_that_dies_is_named_and_its_finished_steps_can_be_read(torchrun, tmp_path, capsys):
    assert main(["run", "--dump", str(tmp_path), "--", *torchrun("dies")]) == 2
    assert "Rank 1 died first" in capsys.readouterr().err
    dump = DumpAnalyzer(tmp_path)
    assert dump.get_iterations(ranks=1) == [0, 1]
    assert "did not finish" in dump.partial


def test_rank_0_waits_only_so_long_for_a_rank_that_is_missing(tmp_path, monkeypatch):
    launched = {"TORCHELASTIC_RUN_ID": "none", "RANK": "0", "WORLD_SIZE": "2"}
    for name, value in {**launched, "MODELHEALTH_TIMEOUT": "0.1"}.items():
        monkeypatch.setenv(name, value)
    with record(model := ranks_script.build(), to=tmp_path) as run:
        ranks_script.train(model)
    with pytest.raises(ModelHealthError, match="rank 1 wrote nothing"):
        run.health  # noqa: B018
    assert run.dump.get_iterations() == [0, 1, 2]
