"""Refactors that store the same weights otherwise, and changes that no size shows."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import gate_changes
from benchmarks.gate_changes import Change, judged
from pytest_modelhealth import synthetic


class Transposed(nn.Module):
    def __init__(self, fan_in, fan_out):
        super().__init__()
        linear = nn.Linear(fan_in, fan_out)
        self.weight, self.bias = nn.Parameter(linear.weight.data.T.clone()), linear.bias

    def forward(self, x):
        return x @ self.weight + self.bias


class Net(nn.Module):
    def __init__(self, edits):
        super().__init__()
        self.edits, linear = edits, Transposed if "transposed" in edits else nn.Linear
        self.stem = linear(8, 16)
        if "library" in edits:
            self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
            for weight in self.attention.parameters():
                nn.init.uniform_(weight, -0.25, 0.25)  # as nn.Linear starts
        elif edits & {"by head", "transposed"}:
            self.qkv, self.proj = linear(16, 48), linear(16, 16)
        else:
            self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))
        self.head = linear(16, 4)
        scale = torch.full([16], 2.0)
        if "buffer" in edits:
            self.register_buffer("scale", scale)
        else:
            self.scale = nn.Parameter(scale, requires_grad=False)
        self.temperature = nn.Parameter(torch.tensor(0.8 if "cooler" in edits else 1.0))

    def attend(self, x):
        if "library" in self.edits:
            return self.attention(x, x, x)[0]
        if "by head" in self.edits:
            parts = self.qkv(x).unflatten(-1, (2, 3, 8)).unbind(-2)
        else:
            fused = "transposed" in self.edits
            parts = self.qkv(x).chunk(3, -1) if fused else (self.q(x), self.k(x), self.v(x))
            parts = [part.unflatten(-1, (2, 8)) for part in parts]
        mixed = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in parts))
        mixed = mixed if "heads mixed" in self.edits else mixed.transpose(1, 2)
        return (self.out if hasattr(self, "out") else self.proj)(mixed.reshape(x.shape))

    def forward(self, x):
        x = self.stem(x) * self.scale
        x = F.gelu(x + self.attend(x), approximate="tanh" if "tanh" in self.edits else "none")
        if "turned dropout" in self.edits:
            x = F.dropout(x.transpose(0, 1).contiguous(), 0.1, self.training).transpose(0, 1)
        else:
            rate = 0.15 if "more dropout" in self.edits else 0.1
            x = F.dropout(x, rate, self.training or "always dropout" in self.edits)
        return self.head(x) / self.temperature


@pytest.fixture
def judge(monkeypatch, tmp_path_factory):
    options = {"inputs": synthetic.normal(4, 6, 8), "targets": synthetic.normal(4, 6, 4)}
    monkeypatch.setitem(gate_changes.FAMILIES, "net", (Net, options))
    return lambda *edits: judged(Change("net", edits), 0, tmp_path_factory.getbasetemp())


@pytest.mark.parametrize("edit", ["library", "by head", "transposed", "buffer"])
def test_weights_that_are_stored_otherwise_match(judge, edit):
    result, findings = judge(edit)
    assert not findings and "matches" in result["message"], result


@pytest.mark.parametrize(
    ("edits", "layer", "said"),
    [
        (["heads mixed"], "", "passes to out"),
        (["heads mixed", "by head"], "", "eval mode"),
        (["more dropout"], "", "train mode"),
        (["always dropout"], "", "eval mode"),
        (["cooler"], "temperature", "initial rms"),
    ],
    ids=str,
)
def test_a_change_that_sizes_hide_is_named(judge, edits, layer, said):
    _, (finding,) = judge(*edits)
    assert finding.layer == layer and said in finding.message


def test_an_approximation_passes_and_is_not_called_a_match(judge):
    result, findings = judge("tanh")
    assert (findings, result["outcome"]) == ((), "approximated")
    assert "matches" not in result["message"] and 2e-5 < result["distance"] < 1e-3


def test_other_dropout_masks_leave_the_steps_to_the_bands_and_say_so(judge):
    result, findings = judge("turned dropout")
    assert (findings, result["status"]) == ((), "partly compared")
    assert "draw other numbers" in result["message"]
