"""A user's project for pytester: a few tiny models, and a way to run tests of them."""

import textwrap

# pytester drops what a run imports first, so each run would compile all of this again.
import pytest_modelhealth.adapters.torch.runner
import pytest_modelhealth.checks.builtin
import pytest_modelhealth.plugin.examination  # noqa: F401

MODELS = """
from torch import nn

def mlp(width=16):
    return nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Linear(width, 4))

class Cut(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 16)
        self.last = nn.Linear(16, 4)

    def forward(self, x):
        return self.last(self.first(x).detach())

class Raises(Cut):
    def forward(self, x):
        raise RuntimeError("my model broke")
"""
IMPORTS = """
import pytest
import torch
from nets import Cut, Raises, mlp
from pytest_modelhealth import Allow, Health, model_health, synthetic
"""


def write(pytester, tests):
    pytester.makepyfile(nets=MODELS, test_it=IMPORTS + textwrap.dedent(tests))


def run(pytester, tests, *arguments):
    write(pytester, tests)
    return pytester.runpytest(*arguments)


def section(result, title):
    """The lines under a `=== title ===` rule."""
    lines = result.outlines
    start = next(i for i, line in enumerate(lines) if f"= {title} =" in line) + 1
    return lines[start : next(i for i in range(start, len(lines)) if lines[i].startswith("=="))]
