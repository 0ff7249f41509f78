"""A user's gated project for pytester. `edit` changes its model, as a pull request would."""

import json
import textwrap

import numpy as np
import torch

NETS = """
from pathlib import Path

import torch
from torch import nn

HERE = Path(__file__).parent
EDITS = (HERE / "edits.txt").read_text().split()

class Block(nn.Module):
    def __init__(self, residual=True):
        super().__init__()
        self.norm, self.linear, self.residual = nn.LayerNorm(16), nn.Linear(16, 16), residual

    def forward(self, x):
        update = torch.tanh(self.linear(self.norm(x)))
        if self.residual == "detached":
            return x.detach() + update
        if self.residual == "flipped":
            return x - update
        return x + update if self.residual else update

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        with (HERE / "builds.txt").open("a") as log:
            log.write("x")
        if "reordered" in EDITS:
            torch.rand(3)
        self.stem = nn.Linear(8, 16)
        blocks = [Block(), Block("residual" not in EDITS), Block()]
        if "skip" in EDITS:
            blocks[1].residual = "detached"
        if "flipped" in EDITS:
            blocks[2].residual = "flipped"
        self.blocks = nn.Sequential(*([blocks[0]] * 3 if "shared" in EDITS else blocks))
        self.head = nn.Linear(16, 4)
        self.stem.requires_grad_("frozen" not in EDITS)
        if "stem" in EDITS:
            nn.init.normal_(self.stem.weight, std=1.0)
            nn.init.zeros_(self.stem.bias)
        self.head.weight.data *= 3 if "init" in EDITS else 1

    def forward(self, x):
        x = self.blocks(self.stem(x))
        if "nan" in EDITS:
            x = x / 0 * 0
        return self.head(x.detach() if "cut" in EDITS else x)
"""
HEADER = """
import pytest
import torch
from nets import Net
from pytest_modelhealth import Allow, model_health, synthetic

pytestmark = model_health(model=Net, inputs=synthetic.normal(32, 8))
"""


class Project:
    def __init__(self, pytester, monkeypatch):
        for name in ("GITHUB_ACTIONS", "GITHUB_STEP_SUMMARY", "GITHUB_WORKSPACE", "CI"):
            monkeypatch.delenv(name, raising=False)
        # A test file that is rewritten within a second would be read from its stale bytecode.
        monkeypatch.setattr("sys.dont_write_bytecode", True)
        # As in a new process: a baseline notes whether anything drew numbers before its run.
        torch.manual_seed(0)
        np.random.seed(0)
        self.pytester, self.path = pytester, pytester.path
        self.folder = self.path / "__modelhealth__"
        pytester.makepyfile(nets=NETS)
        self.edit()
        self.mark()

    def edit(self, *edits):
        (self.path / "edits.txt").write_text(" ".join(edits))

    def mark(self, options=""):
        self.write(f"@model_health({options})\ndef test_net(): ...")

    def write(self, tests, name="test_it"):
        self.pytester.makepyfile(**{name: HEADER + textwrap.dedent(tests)})

    def run(self, *arguments):
        (self.path / "builds.txt").write_text("")
        return self.pytester.runpytest("--modelhealth-report=report.json", *arguments)

    def gate(self, *arguments):
        return self.run("--modelhealth", *arguments)

    def update(self, *arguments):
        return self.gate("--modelhealth-update", *arguments)

    @property
    def builds(self):
        """How many models the last run built."""
        return len((self.path / "builds.txt").read_text())

    @property
    def runs(self):
        return self.report()[0]["gate"]["runs"]

    @property
    def baseline(self):
        (path,) = self.folder.iterdir()
        return path

    def baselines(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir()}

    def report(self):
        return json.loads((self.path / "report.json").read_text())["tests"]

    def findings(self):
        return [(one["kind"], one["layer"]) for one in self.report()[0]["findings"]]
