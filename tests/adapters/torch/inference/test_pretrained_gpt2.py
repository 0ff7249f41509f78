"""The main job, end to end, on a real pretrained model and its own tokenizer."""

import json

import pytest
import torch

from pytest_modelhealth import synthetic

hf = pytest.importorskip("transformers")

NAME = "distilbert/distilgpt2"

TESTS = f"""
import json
from pathlib import Path

from transformers import AutoModelForCausalLM
from pytest_modelhealth import model_health, synthetic

DOCS = synthetic.docs(2, {NAME!r}, max_length=12)

def pretrained():
    return AutoModelForCausalLM.from_pretrained({NAME!r})

def detached():
    model = pretrained()
    model.transformer.h[2].register_forward_hook(
        lambda block, args, out: (out[0].detach(), *out[1:]) if type(out) is tuple else out.detach()
    )
    return model

@model_health(model=pretrained, inputs=DOCS)
def test_pretrained(health):
    assert 1e-4 < health.grad_norm("transformer.h.*") < 1e3
    Path("norms.json").write_text(json.dumps(health.grad_norm("transformer.h.*").to_numpy().tolist()))

@model_health(model=detached, inputs=DOCS, steps=1, checks=["no-gradient"])
def test_detached(health):
    assert 1e-4 < health.grad_norm("transformer.h.*") < 1e3
"""


@pytest.fixture(scope="module")
def tokenizer():
    try:
        return hf.AutoTokenizer.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"{NAME} cannot be fetched: {error}")


def test_a_tokenizer_with_no_pad_token_is_left_unchanged(tokenizer):
    batch = synthetic.docs(4, tokenizer).draw()
    rows = zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
    assert [tokenizer.decode(ids[real]) for ids, real in rows] == synthetic.docs(4).draw()
    assert not batch["attention_mask"].all()
    assert tokenizer.pad_token is None
    assert repr(synthetic.docs(4, tokenizer)) == f"synthetic.docs(4, tokenizer={NAME!r})"


def plain_loop(tokenizer):
    """Each block's gradient norm at each of three steps."""
    batch = synthetic.docs(2, tokenizer, max_length=12).draw()
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    torch.manual_seed(0)
    try:
        model = hf.AutoModelForCausalLM.from_pretrained(NAME).train()
    except OSError as error:
        pytest.skip(f"{NAME} cannot be fetched: {error}")
    optimizer, norms = torch.optim.Adam(model.parameters(), lr=1e-3), []
    for _ in range(3):
        optimizer.zero_grad()
        model(**batch, labels=labels).loss.backward()
        for block in model.transformer.h:
            norms.append(sum(one.grad.double().square().sum() for one in block.parameters()).sqrt())
        optimizer.step()
    return torch.stack(norms).reshape(3, -1).T


def test_gradient_norms_equal_a_plain_loops_and_a_cut_shows_in_the_table(tokenizer, pytester):
    expected = plain_loop(tokenizer)
    pytester.makepyfile(TESTS)
    result = pytester.runpytest("--modelhealth")
    result.assert_outcomes(passed=1, failed=1)
    norms = json.loads((pytester.path / "norms.json").read_text())
    torch.testing.assert_close(torch.tensor(norms).double(), expected, rtol=1e-5, atol=0)
    result.stdout.fnmatch_lines(
        ["*fails for 3 of 6 layers*", *(f"E*- transformer.h.{index} *" for index in range(3))]
    )
    result.stdout.no_fnmatch_line("E*- transformer.h.3 *")
