"""The engine that compares by value, on whole values and on sketches."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from pytest_modelhealth.adapters.locations import Locator
from pytest_modelhealth.adapters.torch.layout import Layout
from pytest_modelhealth.adapters.torch.probes import layers
from pytest_modelhealth.adapters.torch.probes.subject import InputSpec, Subject
from pytest_modelhealth.compare.canonical import canonical, noise
from pytest_modelhealth.compare.difference import compare, measure_rounding
from pytest_modelhealth.compare.distances import apart, sketches_apart
from pytest_modelhealth.compare.sketches import sketch
from pytest_modelhealth.dump.records import Header


class Block(nn.Module):
    def __init__(self, edit):
        super().__init__()
        self.edit = edit
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)
        self.act = nn.GELU("tanh" if edit == "tanh" else "none")

    def forward(self, x):
        inner = x.transpose(0, 1) if self.edit == "transposed" else x
        hidden = self.act(self.gate(inner)) * self.up(inner)
        if self.edit == "flipped":
            hidden = torch.cat([hidden[:, :3], hidden[:, 3:].flip(-1)], 1)
        out = self.down(hidden.detach() if self.edit == "detached" else hidden)
        return x + (out.transpose(0, 1) if self.edit == "transposed" else out)


def traced(edit, keep, direction=0):
    model, header = nn.Sequential(Block(None), Block(edit), nn.Linear(8, 3)), Header()
    layout = Layout(model, header, Locator(Path.cwd(), header))
    with Subject(layout, InputSpec(), torch.enable_grad).trial("eval") as trial:
        layers.set_canonical(layers.parameters_of(layout))
        layers.nudge(layers.parameters_of(layout), direction)
        with layers.LayerTracer(trial.stack, keep) as tracer:
            output = model(torch.from_numpy(noise("x", 160)).view(4, 5, 8))
        tracer.note_prediction(output)
        tracer.note_gradients(layers.pushed(output))
    return tracer.trace


def difference(edit, keep=np.asarray):
    old = traced(None, keep)
    return compare(old, traced(edit, keep), measure_rounding(old, traced(None, keep, 1)))


@pytest.mark.parametrize("keep", [np.asarray, sketch])
@pytest.mark.parametrize(
    ("edit", "verdict", "layer"),
    [
        (None, "same", ""),
        ("transposed", "same", ""),
        ("tanh", "approximate", "1.act"),
        ("flipped", "changed", "1"),
        ("detached", "changed", "1.up"),
    ],
)
def test_verdict_and_first_layer(edit, verdict, layer, keep):
    found = difference(edit, keep)
    assert (found.verdict, found.layer) == (verdict, layer)


def test_whole_values_show_which_part_differs():
    found = difference("flipped")
    assert found.where == "[:, 3:5, :]"
    assert found.rounding < 1e-4 < found.distance


def test_canonical_numbers_never_change():
    assert canonical("weight", (2, 2)).ravel().tolist() == pytest.approx(
        [-0.44804272, 1.20193255, -1.20473754, 1.12183976]
    )
    assert sketch(np.arange(3000.0)).projections[:2] == pytest.approx([-667.7836, -1958.5763])


@pytest.mark.parametrize("size", [5, 1000, 100_000])
def test_sketches_estimate_the_distance(size):
    first = noise("a", size)
    second = first + 0.01 * noise("b", size)
    assert 0.3 < sketches_apart(sketch(first), sketch(second)) / apart(first, second) < 3
