"""The real fairseq-train, which may live in an environment of its own: see FAIRSEQ_TRAIN."""

import os
import shutil
from pathlib import Path

import pytest

from pytest_modelhealth import examine

PROGRAM = shutil.which(os.environ.get("FAIRSEQ_TRAIN", "fairseq-train"))
FLAGS = [
    *("--user-dir", Path(__file__).with_name("user_models")),
    *("--task", "dummy_lm", "--dict-size", 96, "--tokens-per-sample", 16, "--batch-size", 4),
    *("--optimizer", "adam", "--adam-betas", "(0.9, 0.98)", "--adam-eps", 1e-6),
    *("--weight-decay", 0.001, "--clip-norm", 5, "--update-freq", 2),
    *("--lr", 3e-4, "--lr-scheduler", "polynomial_decay", "--warmup-updates", 10_000),
    *("--total-num-update", 1_000_000, "--seed", 1, "--num-workers", 0, "--cpu", "--no-save"),
]

pytestmark = pytest.mark.skipif(not PROGRAM, reason="no fairseq: run scripts/test-fairseq.sh")


def fairseq_train(architecture, folder):
    return [PROGRAM, "--arch", architecture, "--save-dir", folder, *FLAGS]


def test_a_language_model_is_healthy_while_its_rate_warms_up(tmp_path):
    health = examine(train=fairseq_train("small_lm", tmp_path), causal=True)
    health.assert_healthy()
    assert health.grad_norm("decoder.layers.*") > 0


def test_a_detached_branch_is_named(tmp_path):
    (finding,) = examine(train=fairseq_train("small_cut_lm", tmp_path)).findings
    assert (finding.kind, finding.layer) == ("no-gradient", "decoder.layers.0")
    assert "detach()" in finding.source
