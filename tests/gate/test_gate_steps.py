"""The real steps of a user's own loop, compared by value."""

import pytest

from tests.support.gated import Project

LOOP = """
import copy
import torch
from torch import nn
from nets import EDITS

def train():
    x, y = torch.randn(64, 8), torch.randn(64, 4)
    order = torch.arange(64) if "unshuffled" in EDITS else torch.randperm(64)
    torch.manual_seed(1)
    norm = nn.BatchNorm1d(16, momentum=0.0 if "momentum" in EDITS else 0.1)
    padding = [nn.Identity()] if "renamed" in EDITS else []
    model = nn.Sequential(*padding, nn.Linear(8, 16), norm, nn.Dropout(0.1), nn.Linear(16, 4))
    optimizer = torch.optim.AdamW(
        model.parameters(),
        betas=(0.9, 0.99 if "beta" in EDITS else 0.95),
        weight_decay=0.1 if "decay" in EDITS else 0.01,
        foreach="foreach" in EDITS,
    )
    average = copy.deepcopy(model)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98 if "rate" in EDITS else 0.99)
    for rows in order.split(16):
        optimizer.zero_grad()
        loss = (model(x[rows]) - y[rows]).square().mean()
        (loss * (1.02 if "weight" in EDITS else 1)).backward()
        if "unclipped" not in EDITS:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            model.eval()(x)
            for slow, live in zip(average.parameters(), model.parameters()):
                slow.lerp_(live, 0.1 if "average" in EDITS else 0.01)
        model.train("stays in eval" not in EDITS)

if __name__ == "__main__":
    train()
"""
TEST = "pytestmark = model_health(train={}, checks=[])\ndef test_net(): ..."
CHANGES = {
    "unshuffled": ("data", "the batch differs", 0),
    "stays in eval": ("", "another mode", 1),
    "weight": ("loss", "the loss differs", 0),
    "unclipped": ("optimizer", "the gradient differs", 0),
    "decay": ("optimizer", "the update differs", 0),
    "beta": ("optimizer", "the update differs", 1),
    "rate": ("optimizer", "the update differs", 1),
    "average": ("optimizer", "a copy of the model", None),
    "momentum": ("1", "running_mean", None),
}


@pytest.fixture
def project(pytester, monkeypatch):
    project = Project(pytester, monkeypatch)
    project.write("from loop import train\n" + TEST.format("train"))
    nets = project.path / "nets.py"
    nets.write_text(nets.read_text().replace(".split()", ".splitlines()"))
    pytester.makepyfile(loop=LOOP)
    return project


def test_each_change_of_the_loop_is_named_by_what_differs_first(project):
    project.update().assert_outcomes(passed=1)
    for edit, (layer, said, step) in CHANGES.items():
        project.edit(edit)
        project.gate()
        (test,) = project.report()
        assert project.findings() == [("drift", layer)], edit
        assert said in test["findings"][0]["message"] and test["findings"][0]["step"] == step, edit
        assert test["gate"]["runs"] == 1


def test_a_refactor_of_the_loop_matches_and_hides_no_change(project):
    project.update()
    for edit, runs in (("foreach", 1), ("renamed", 2)):
        project.edit(edit)
        project.gate().stdout.fnmatch_lines([f"*matches its baseline ({runs} run*"])
    project.edit("renamed\ndecay")
    project.gate()
    assert project.findings() == [("drift", "optimizer")]


def test_a_command_is_compared_by_value(project):
    project.write(TEST.format("'loop.py'"))
    project.update().assert_outcomes(passed=1)
    project.edit("decay")
    project.gate()
    assert project.findings() == [("drift", "optimizer")]


def test_a_loop_on_lazy_layers_is_gated_by_bands_and_says_why(project):
    lazy = LOOP.replace("nn.Linear(8, 16)", "nn.LazyLinear(16)")
    project.pytester.makepyfile(loop=lazy.replace("copy.deepcopy(model)", "nn.Identity()"))
    project.update().assert_outcomes(passed=1)
    project.gate().assert_outcomes(passed=1)
    gate = project.report()[0]["gate"]
    assert gate["method"] == "bands" and "makes its weights as it runs" in gate["message"]
