"""Leaks are looked for with no option given, wherever the batch shows what must not leak."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_modelhealth import ModelHealthError, examine, synthetic
from tests.support.parts import (
    CLASSES,
    LENGTH,
    VOCAB,
    WIDTH,
    Apply,
    classifier,
    dense,
    language_model,
    token_loss,
)

LENGTHS = torch.tensor([5, 9, 3, 7, 4, 8])
REAL = torch.arange(LENGTH) < LENGTHS[:, None]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def kinds(health):
    return [finding.kind for finding in health.findings]


def attention(is_causal):
    return Apply(lambda x: x + F.scaled_dot_product_attention(x, x, x, is_causal=is_causal) / 3)


def next_token(is_causal):
    options = language_model(mix=attention(is_causal))
    del options["causal"]
    return options


NEXT_TOKEN_LOSSES = {
    "flat": token_loss,
    "classes second": lambda y, t: F.cross_entropy(y.mT, t),
    "gathered": lambda y, t: -y.log_softmax(-1).gather(-1, t[..., None]).mean(),
    "one-hot": lambda y, t: -(y.log_softmax(-1) * F.one_hot(t, VOCAB)).sum(-1).mean(),
    "last dropped": lambda y, t: token_loss(y[:, :-1], t[:, :-1]),
}


@pytest.mark.parametrize("loss", NEXT_TOKEN_LOSSES.values(), ids=NEXT_TOKEN_LOSSES)
def test_next_token_labels_imply_causal(loss):
    assert kinds(examine(**next_token(False) | {"loss": loss})) == ["causal-leak"]
    health = examine(**next_token(True) | {"loss": loss})
    assert not health.findings and "causal-leak" not in health.skipped


def test_they_do_in_the_users_own_loop():
    def train():
        options = next_token(False)
        optimizer = torch.optim.Adam(options["model"].parameters())
        for _ in range(3):
            optimizer.zero_grad()
            token_loss(options["model"](options["inputs"]), options["targets"]).backward()
            optimizer.step()

    assert kinds(examine(train=train)) == ["causal-leak"]


def test_other_labels_and_an_explicit_false_skip_the_check():
    options = next_token(False)
    for changed in ({"causal": False}, {"targets": options["inputs"]}):
        health = examine(**options | changed)
        assert not health.findings and "causal" in health.skipped["causal-leak"]


def test_a_prefix_with_no_labels_may_be_read_both_ways():
    visible = torch.ones(LENGTH, LENGTH).tril().bool() | (torch.arange(LENGTH) < 4)
    options = language_model(mix=Apply(lambda x: F.scaled_dot_product_attention(x, x, x, visible)))
    options["targets"] = options["targets"].masked_fill(torch.arange(LENGTH) < 3, -100)
    assert kinds(examine(**options)) == ["causal-leak"]
    assert kinds(examine(**options | {"causal": None})) == []


@pytest.mark.parametrize("is_causal", [True, False])
def test_the_decoder_of_two_sequences_is_the_causal_one(is_causal):
    options = next_token(is_causal)
    model = Apply(
        lambda source, ids, m: m.decoder(ids) + m.encoder(source).mean(1, keepdim=True),
        decoder=options["model"],
        encoder=nn.Embedding(VOCAB, VOCAB),
    )
    inputs = torch.randint(VOCAB, options["inputs"].shape), options["inputs"]
    found = kinds(examine(**options | {"model": model, "inputs": inputs}))
    assert found == ["causal-leak"] * (not is_causal)


class Pooler(nn.Module):
    def __init__(self, real_of, uses_it, padding_idx=None):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCAB, WIDTH, padding_idx), dense(outputs=CLASSES)
        self.real_of, self.uses_it = real_of, uses_it

    def forward(self, *args, **kwargs):
        given = [*args, *kwargs.values()]
        ids = next(one for one in given if torch.is_tensor(one) and one.max() > LENGTH)
        real = self.real_of(next(one for one in given if one is not ids))[:, : ids.shape[1], None]
        return self.head((self.embed(ids) * (real if self.uses_it else 1)).sum(1) / real.sum(1))


def below(lengths):
    return torch.arange(LENGTH) < torch.as_tensor(lengths)[:, None]


MARKERS = {
    "attention_mask": (REAL.long(), lambda mask: mask),
    "mask": (REAL.float(), lambda mask: mask),
    "padding_mask": (~REAL, lambda mask: ~mask),
    "attn_mask": (torch.where(REAL, 0.0, -torch.inf)[:, None, None], lambda m: m[:, 0, 0] == 0),
    "lengths": (LENGTHS, below),
    "seq_lens": (LENGTHS.tolist(), below),
}


@pytest.mark.parametrize("is_filled", [True, False], ids=["pad id", "any ids"])
@pytest.mark.parametrize("name", MARKERS)
def test_padding_is_found_in_each_form(name, is_filled):
    (marker, real_of), ids = MARKERS[name], torch.randint(1, VOCAB, REAL.shape)
    inputs = {name: marker, "ids": ids * REAL if is_filled else ids}
    assert kinds(examine(Pooler(real_of, False), inputs=inputs)) == ["padding-leak"]
    health = examine(Pooler(real_of, True), inputs=inputs)
    assert not health.findings and "padding-leak" not in health.skipped


@pytest.mark.parametrize("name", ["attention_mask", "padding_mask", "lengths"])
def test_padding_with_a_pad_id_needs_no_name(name):
    (marker, real_of), ids = MARKERS[name], torch.randint(1, VOCAB, REAL.shape) * REAL
    assert kinds(examine(Pooler(real_of, False), inputs=(marker, ids))) == ["padding-leak"]


def test_a_model_may_count_on_padding_that_is_zero_unless_a_mask_is_promised():
    inputs = {"ids": torch.randint(1, VOCAB, REAL.shape) * REAL, "mask": REAL}
    model = Pooler(lambda mask: mask, False, padding_idx=0)
    assert kinds(examine(model, inputs=inputs)) == []
    assert kinds(examine(model, inputs=inputs, padding_mask="mask")) == ["padding-leak"]


@pytest.mark.parametrize("name", ["token_type_ids", "loss_mask", "flags"])
def test_what_only_looks_like_a_mask_is_not_taken_for_one(name):
    inputs = {"ids": torch.randint(1, VOCAB, REAL.shape), name: REAL.long()}
    health = examine(Pooler(lambda mask: mask, False), inputs=inputs)
    assert not health.findings and "padding_mask=" in health.skipped["padding-leak"]


def test_an_explicit_none_turns_the_padding_check_off():
    inputs = {"ids": torch.randint(1, VOCAB, REAL.shape) * REAL, "mask": REAL}
    health = examine(Pooler(lambda mask: mask, False), inputs=inputs, padding_mask=None)
    assert not health.findings and "turns it off" in health.skipped["padding-leak"]


def test_a_batch_axis_that_no_input_has_is_refused():
    with pytest.raises(ModelHealthError, match=r"batch_dim=2 is an axis that no input has"):
        examine(classifier()["model"], inputs=synthetic.normal(8, 12), batch_dim=2)
