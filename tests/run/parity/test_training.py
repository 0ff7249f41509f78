"""`parity.training`: two trainings give the same weights, or the stage that differs is named."""

import copy
import itertools
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_modelhealth import ModelHealthError, examine, parity
from pytest_modelhealth.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def data(step):
    source = torch.Generator().manual_seed(step)
    labels = torch.randint(4, (8, 6), generator=source)
    is_padding = torch.arange(6) > torch.arange(8)[:, None]
    return torch.randn(8, 6, 16, generator=source), labels.masked_fill(is_padding, -100)


def fit(until=9, saved=None, lost=None, dropout=0.0, parts=1, averages=False, **settings):
    block = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)
    model = nn.Sequential(block, nn.Dropout(dropout), nn.Linear(16, 4))
    optimizer = torch.optim.AdamW(model.parameters(), **settings)
    if saved:
        kept = {name: one for name, one in saved["model"].items() if name != lost}
        model.load_state_dict(kept, strict=False)
        if lost != "moments":
            optimizer.load_state_dict(saved["optimizer"])
        if lost != "random":
            torch.set_rng_state(saved["random"])
    first = saved["step"] if saved else 0
    for step in range(first, until):
        optimizer.zero_grad()
        x, labels = data(step - first * (lost == "place"))
        for rows in torch.arange(8).chunk(parts):
            scores, wanted = model(x[rows]).flatten(0, 1), labels[rows].flatten()
            count = (wanted >= 0).sum() * parts if averages else (labels >= 0).sum()
            (F.cross_entropy(scores, wanted, reduction="sum") / count).backward()
        optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": until}
    return copy.deepcopy(state) | {"random": torch.get_rng_state()}


def mismatches(train, other, **options):
    options = {"checks": ["mismatch"], "steps": 4, **options}
    findings = examine(train=train, compare=[parity.training(other)], **options).findings
    return [(one.layer, one.step) for one in findings]


@pytest.mark.parametrize(
    ("lost", "layer"),
    [(None, None), ("moments", "optimizer"), ("place", "data"), ("random", "1"), ("2.bias", "2")],
)
def test_a_resumed_run_is_told_what_its_checkpoint_lost(lost, layer):
    def resumed():
        fit(saved=fit(2, dropout=0.1), lost=lost, dropout=0.1)

    assert mismatches(lambda: fit(dropout=0.1), resumed) == [(layer, 2)] * bool(lost)


def test_accumulation_is_quiet_though_adam_magnifies_rounding():
    assert not mismatches(lambda: fit(parts=4), fit, steps=6)


def test_a_mean_of_means_is_the_fault_of_the_loss():
    assert mismatches(lambda: fit(parts=2, averages=True), fit) == [("loss", 0)]


@pytest.mark.parametrize(
    ("train", "expected"),
    [
        (lambda: fit(parts=2), []),
        (lambda: fit(parts=2, averages=True), [("loss", 0)]),
        (lambda: fit(saved=fit(2), lost="moments"), [("optimizer", 2)]),
    ],
)
def test_in_half_precision(train, expected):
    half = torch.autocast("cpu", cache_enabled=False)
    assert mismatches(half(train), half(fit)) == expected


def test_another_weight_decay_is_the_fault_of_the_optimizer():
    assert mismatches(lambda: fit(weight_decay=0.0), fit) == [("optimizer", 0)]


def test_the_further_runs_leave_no_checkpoint_to_resume_from():
    def train():
        assert not Path("out").exists()
        Path("out").mkdir()
        Path("out/last.pt").touch()
        fit()

    assert not mismatches(train, train)
    assert Path("out/last.pt").exists()


def test_a_training_that_does_not_repeat_itself_is_an_error():
    seeds = itertools.count(1)
    with pytest.raises(ModelHealthError, match="does not repeat itself"):
        mismatches(lambda: (torch.manual_seed(next(seeds)), fit()), fit)


def test_one_that_ends_early_is_an_error():
    with pytest.raises(ModelHealthError, match=r"make \[4\] steps, and those of the other \[2\]"):
        mismatches(fit, lambda: fit(2))


def test_one_that_raises_shows_its_own_error():
    with pytest.raises(ZeroDivisionError) as raised:
        mismatches(fit, lambda: 1 / 0)
    assert "Raised in parity.training(<lambda>)." in raised.value.__notes__


def test_a_function_cannot_be_sent_to_a_command():
    with pytest.raises(ModelHealthError, match="dotted name"):
        examine(train="train.py", compare=[parity.route(lambda model, x: model(x))])


SCRIPT = """
import sys, torch
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Softmax(0), torch.nn.Linear(16, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=float(sys.argv[1]))
while True:
    optimizer.zero_grad()
    model(torch.randn(8, 8)).square().mean().backward()
    optimizer.step()
"""


def test_commands_are_compared_and_their_dump_gives_the_same_findings(capsys):
    Path("train.py").write_text(SCRIPT)
    flags = ["--compare=parity.training('train.py 0.5')", "--compare=parity.accumulated()"]
    command = ["--", sys.executable, "train.py", "0.9"]
    for words in ["run", "--checks=mismatch", "--dump=dump", *flags, *command], ["check", "dump"]:
        assert main(words) == 1
        printed = capsys.readouterr().out
        assert "mismatch in optimizer: under parity.training(...)" in printed
        assert "mismatch in 1: under parity.accumulated(parts=2)" in printed
