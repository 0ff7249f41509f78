"""What two real ranks are fed. test_parallel.py has those that rightly share a batch."""

import os
import subprocess
import sys

import pytest
import torch

from pytest_modelhealth import DumpAnalyzer
from pytest_modelhealth.run.hooks import current_hooks
from pytest_modelhealth.run.judging import judge
from tests.support import ranks_data_script

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not torch.distributed.is_available(), reason="needs gloo on Linux"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, ranks_data_script.__file__, folder]
    subprocess.run(command, check=True, timeout=280, env=environment)
    return folder


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        ("same-batches", [("finding", "ranks 0 and 1 get the same batches")]),
        ("same-batches-sharded", [("finding", "ranks 0 and 1 get the same batches")]),
        ("same-noise", [("note", "ranks 0 and 1 draw the same random")]),
        ("own-noise", []),
        ("one-fixed-batch", []),
    ],
)
def test_ranks_are_compared_in_a_saved_dump(folder, scenario, expected):
    verdict = judge(DumpAnalyzer(folder / scenario), current_hooks())
    results = [*verdict.findings, *verdict.notes]
    assert [(one.level, one.message[:34]) for one in results] == expected
    assert all("model(noisy)" in one.source for one in results)
