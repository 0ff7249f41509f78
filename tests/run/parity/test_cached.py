"""`parity.cached()` on hand-written decoders of several conventions, and on `transformers`."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_modelhealth import ModelHealthError, examine, parity, synthetic
from tests.support.paths import ROOT

TOKENS = synthetic.tokens(3, 12, vocab=40, labels="next")


class Attention(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.qkv, self.out, self.bug = nn.Linear(16, 48), nn.Linear(16, 16), bug

    def forward(self, x, past, mask):
        q, k, v = self.qkv(x).chunk(3, -1)
        if past is not None:
            old = past[::-1] if self.bug == "swap" else past
            k, v = torch.cat([old[0], k], 1), torch.cat([old[1], v], 1)
        start = 0 if self.bug == "corner" and q.shape[1] > 1 else k.shape[1] - q.shape[1]
        visible = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(start)
        if mask is not None and not (self.bug == "mask" and past is not None):
            visible = visible & mask[:, None].bool()
        weights = (q @ k.mT / 4).masked_fill(~visible, -1e9).softmax(-1)
        return self.out(weights @ v), (k, v)


class Decoder(nn.Module):
    def __init__(self, bug=None, pack=lambda logits, cache: (logits, tuple(cache))):
        super().__init__()
        self.words, self.places = nn.Embedding(40, 16), nn.Embedding(16, 16)
        self.layers = nn.ModuleList([Attention(None), Attention(bug)])
        self.head, self.bug, self.pack = nn.Linear(16, 40), bug, pack

    def forward(
        self, ids, attention_mask=None, position_ids=None, past_key_values=None, use_cache=False
    ):
        seen = past_key_values[0][0].shape[1] if past_key_values and self.bug != "offset" else 0
        if position_ids is None:
            position_ids = torch.arange(seen, seen + ids.shape[1])
        x, cache = self.words(ids) + self.places(position_ids), []
        for layer, past in zip(self.layers, past_key_values or [None] * 2, strict=True):
            mixed, present = layer(x, past, attention_mask)
            x, cache = x + mixed, [*cache, present]
        return self.pack(self.head(x), cache) if use_cache else self.head(x)


def mismatches(model, inputs=TOKENS, **options):
    options = {"checks": ["mismatch"], "steps": 1, "compare": parity.cached(), **options}
    return examine(model, inputs=inputs, **options).findings


@pytest.mark.parametrize(
    "pack",
    [
        lambda logits, cache: (logits, cache),
        lambda logits, cache: (logits, None, tuple(cache)),
        lambda logits, cache: {"past_key_values": cache, "logits": logits},
    ],
)
def test_a_sound_cache_is_quiet_in_any_container(pack):
    assert not mismatches(lambda: Decoder(pack=pack))


@pytest.mark.parametrize(
    ("bug", "layer", "words"),
    [
        ("swap", "layers.1", ["by one token", "all samples and positions 6 to 11"]),
        ("corner", "layers.1", ["by several tokens", "positions 6 to 11"]),
        ("mask", "layers.1", ["left padding", "samples 1 to 2"]),
        ("offset", "", ["the input of places", "6:12"]),
    ],
)
def test_a_fault_is_found_where_it_first_shows(bug, layer, words):
    (found,) = mismatches(lambda: Decoder(bug))
    assert (found.kind, found.layer) == ("mismatch", layer)
    assert [word for word in words if word not in found.message] == []
    assert "test_cached.py" in found.location and "self." in found.source
    assert found.evidence["distance"] > 100 * found.evidence["rounding"]


def test_a_batch_that_is_padded_on_the_right_is_quiet():
    mask = torch.arange(12) < torch.tensor([[12], [7], [4]])
    ids = torch.randint(1, 40, (3, 12)) * mask
    assert not mismatches(Decoder, {"ids": ids, "attention_mask": mask.long()}, targets=ids)


class Recurrent(nn.Module):
    def __init__(self, forgets, batch_first):
        super().__init__()
        self.words, self.head = nn.Embedding(40, 16), nn.Linear(16, 40)
        self.rnn, self.forgets = nn.LSTM(16, 16, batch_first=batch_first), forgets

    def forward(self, ids, hidden=None):
        x, (h, c) = self.rnn(self.words(ids), hidden)
        return self.head(x), (h, c * 0 if self.forgets else c)


@pytest.mark.parametrize("batch_dim", [0, 1])
@pytest.mark.parametrize("forgets", [False, True])
def test_a_recurrent_state(forgets, batch_dim):
    ids = torch.randint(40, (3, 12)).movedim(0, batch_dim)
    found = mismatches(lambda: Recurrent(forgets, not batch_dim), ids, batch_dim=batch_dim)
    assert [one.layer for one in found] == ["rnn"] * forgets
    assert all("all samples and positions 6 to 11" in one.message for one in found)


class Translator(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.encoder, self.decoder = nn.Embedding(40, 40), Decoder(bug)

    def forward(self, src, tgt, cache=None):
        logits, cache = self.decoder(tgt, past_key_values=cache, use_cache=True)
        return logits + self.encoder(src).mean(1, keepdim=True), cache


@pytest.mark.parametrize("bug", [None, "swap"])
def test_an_encoder_decoder_decodes_its_targets_alone(bug):
    found = mismatches(lambda: Translator(bug), tuple(torch.randint(40, (2, 3, 12))))
    assert [one.layer for one in found] == ["decoder.layers.1"] * bool(bug)


@pytest.mark.parametrize("bug", [None, "swap"])
def test_a_model_that_gives_only_the_last_position(bug):
    class Last(Decoder):
        def forward(self, ids, past_key_values=None):
            logits, cache = super().forward(ids, None, None, past_key_values, True)
            return logits[:, -1:], cache

    found = mismatches(lambda: Last(bug), torch.randint(40, (3, 12)))
    assert [one.layer for one in found] == ["layers.1"] * bool(bug)


@pytest.mark.parametrize(
    ("model", "inputs", "words"),
    [
        (lambda: nn.Embedding(40, 40), TOKENS, "takes no past_key_values.*parity.route"),
        (lambda: Decoder(pack=lambda logits, _: logits), TOKENS, "does not return.*parity.route"),
        (Decoder, synthetic.tokens(3, 2, vocab=40), "4 positions or more.*inputs="),
    ],
)
def test_what_cannot_be_decoded_is_an_error(model, inputs, words):
    with pytest.raises(ModelHealthError, match=rf"parity.cached\(\) cannot run: .*{words}"):
        mismatches(model, inputs)


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_model_of_transformers(is_broken):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=40, num_hidden_layers=2, **sizes)

    class Llama(transformers.LlamaForCausalLM):
        def __init__(self):
            super().__init__(config)
            if is_broken:  # it normalises over the positions
                self.model.layers[1].mlp.register_forward_hook(lambda *io: F.normalize(io[2]))

    assert [one.layer for one in mismatches(Llama)] == ["model.layers.1.mlp"] * is_broken


def test_the_broken_example_fails_as_the_manual_shows(pytester, monkeypatch):
    monkeypatch.chdir(ROOT)
    printed = pytester.runpytest("examples/broken_cache.py", "-p", "no:cacheprovider").stdout.str()
    shown = (
        (ROOT / "docs/parity.md").read_text(encoding="utf-8").split("```text")[1].split("```")[0]
    )
    assert re.sub(r"[E\d\s]", "", shown) in re.sub(r"[E\d\s]", "", printed)
