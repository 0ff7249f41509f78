"""How findings are folded, waived, selected and skipped."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_modelhealth import Allow, ModelHealthError, examine
from tests.support.parts import Apply, chain, classifier, dense, language_model, padded, residual


def kinds_and_layers(findings):
    return [(finding.kind, finding.layer) for finding in findings]


def dead_block(bias=-9):
    return residual(chain(up=dense(bias=bias), act=nn.ReLU(), down=dense()))


def detached():
    return Apply(lambda x: x.detach())


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_symptoms_fold_under_their_cause():
    (finding,) = examine(**classifier(a=dense(bias=-9), act=nn.ReLU(), b=dense())).findings
    assert (finding.kind, finding.layer) == ("dead-units", "act")
    assert {symptom.kind for symptom in finding.symptoms} == {"collapsed-output", "no-gradient"}
    assert finding.evidence["share"] == 1


def test_two_bugs_of_two_kinds_are_two_findings():
    forgetful = Apply(lambda x: F.dropout(x, 0.1))
    health = examine(**classifier(a=dead_block(), b=forgetful))
    assert kinds_and_layers(health.findings) == [
        ("dead-units", "a.branch.act"),
        ("eval-nondeterminism", "b"),
    ]


def test_a_dead_layer_does_not_hide_a_cut_elsewhere():
    cut = residual(chain(inner=dense(), cut=detached()))
    health = examine(**classifier(a=dead_block(), b=cut))
    assert [finding.kind for finding in health.findings] == ["dead-units", "no-gradient"]


def test_two_bugs_of_one_kind_are_two_findings():
    blocks = nn.Sequential(*(dead_block(-9 if i in (1, 3) else 0) for i in range(5)))
    health = examine(**classifier(blocks=blocks))
    assert [f.layer for f in health.findings] == ["blocks.1.branch.act", "blocks.3.branch.act"]


def test_one_bug_in_every_block_is_one_finding():
    blocks = nn.Sequential(*(dead_block() for _ in range(5)))
    (finding,) = examine(**classifier(blocks=blocks)).findings
    assert finding.layer == "blocks.0.branch.act"
    assert "4 more" in finding.message


def test_a_cut_in_the_root_names_the_layer_whose_output_is_cut():
    model = Apply(lambda x, m: m.head(m.body(x).detach()), body=dense(12), head=dense())
    (finding,) = examine(model, inputs=torch.randn(8, 12)).findings
    assert finding.layer == "body"
    assert re.fullmatch(r"(.*/)?test_verdicts\.py:\d+", finding.location)


@pytest.mark.parametrize(
    "layers", ["a", "a.branch.*", "**", nn.ReLU, re.compile("act$"), ["x", "a"]]
)
def test_a_waiver_hides_the_cause_and_its_symptoms(layers):
    health = examine(**classifier(a=dead_block()), allow=[Allow("dead-units", layers, reason="ok")])
    assert health.findings == ()
    assert "allowed (ok)" in health.notes[0].message


def test_a_waiver_for_a_symptom_does_not_hide_the_cause():
    health = examine(**classifier(a=dead_block()), allow=[Allow("no-gradient", reason="ok")])
    assert [finding.kind for finding in health.findings] == ["dead-units"]
    assert "no longer needed" in health.notes[0].message


def test_a_waiver_covers_only_its_own_layers():
    options = classifier(a=dead_block(), b=dead_block())
    health = examine(**options, allow=[Allow("dead-units", "a", reason="ok")])
    assert [finding.layer for finding in health.findings] == ["b.branch.act"]


def test_a_cut_is_waived_once_every_starved_layer_is():
    def findings(*layers):
        allow = [Allow("no-gradient", layer, reason="ok") for layer in layers]
        return examine(**classifier(a=dense(), cut=detached()), allow=allow).findings

    assert findings("a")
    assert findings("stem", "a") == findings("cut") == ()


def test_an_unknown_kind_suggests_the_nearest():
    with pytest.raises(ModelHealthError, match="Did you mean 'dead-units'"):
        Allow("dead_units", reason="typo")


def test_checks_selects_kinds():
    options = classifier(a=dead_block())
    assert examine(**options, checks=()).findings == ()
    assert {f.kind for f in examine(**options, checks=["no-gradient"]).findings} == {"no-gradient"}


def test_a_named_check_that_cannot_run_is_an_error():
    options = classifier()
    options |= {"inputs": options["inputs"][:1], "targets": options["targets"][:1]}
    assert examine(**options).skipped["batch-mixing"] == "the batch has one sample"
    with pytest.raises(ModelHealthError, match=r"'batch-mixing' was asked for.*one sample"):
        examine(**options, checks=["batch-mixing"])


@pytest.mark.parametrize(
    ("kind", "option"), [("causal-leak", "causal"), ("padding-leak", "padding_mask")]
)
def test_a_named_leak_check_needs_its_promise(kind, option):
    with pytest.raises(ModelHealthError, match=option):
        examine(**classifier(), checks=[kind])


def test_a_model_that_raises_in_eval_mode_is_a_finding_and_skips_the_other_probes():
    def only_in_training(x, m):
        assert m.training, "no eval mode"
        return x

    health = examine(**classifier(a=Apply(only_in_training, unused=None)))
    assert kinds_and_layers(health.findings) == [("eval-error", "a")]
    assert "no eval mode" in health.findings[0].message
    assert "no eval mode" in health.skipped["batch-mixing"]
    with pytest.raises(AssertionError, match="no eval mode"):
        _ = health.prediction


def test_nan_voids_the_checks_of_scale():
    health = examine(**classifier(a=Apply(torch.sqrt)))
    assert [finding.kind for finding in health.findings] == ["nonfinite"]
    assert "NaN" in health.skipped["exploding"]


def test_an_unknown_padding_mask_lists_the_inputs():
    options = padded(lambda x, mask: x[:, 0]) | {"padding_mask": "masc"}
    with pytest.raises(ModelHealthError, match="padding_mask='masc' must name an input"):
        examine(**options)


def test_output_picks_what_probes_compare():
    options = language_model()
    options["model"].append(Apply(lambda x: {"reversed": x.flip(1), "logits": x}))
    options["loss"] = lambda y, t: F.cross_entropy(y["logits"].mT, t)
    assert [finding.kind for finding in examine(**options).findings] == ["causal-leak"]
    assert examine(**options, output="logits").findings == ()
    assert examine(**options, output="head").findings == ()
    with pytest.raises(ModelHealthError, match="Did you mean 'logits'"):
        examine(**options, output="logit")


def test_a_model_that_returns_only_its_loss_is_probed_at_its_last_layer():
    options = classifier(odd=Apply(lambda x: x - x.mean(0)))
    model = Apply(lambda x, y, m: F.cross_entropy(m.net(x), y), net=options["model"])
    health = examine(model, inputs=(options["inputs"], options["targets"]))
    assert kinds_and_layers(health.findings) == [("batch-mixing", "net.odd")]


def test_probes_do_not_change_what_is_recorded():
    options = classifier(norm=nn.BatchNorm1d(32), drop=nn.Dropout(0.3), a=dead_block())
    probed, bare = examine(**options), examine(**options, checks=())
    assert probed.loss.to_numpy().tolist() == bare.loss.to_numpy().tolist()
    assert probed.grad_norm().to_numpy().tolist() == bare.grad_norm().to_numpy().tolist()
    assert torch.equal(probed.prediction, bare.prediction)


def test_a_fault_inside_a_library_is_located_at_the_users_call_of_it():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 32}
    bert = transformers.BertModel(
        transformers.BertConfig(**sizes, vocab_size=40, num_hidden_layers=1)
    )
    options = padded(lambda x, mask, m: m.bert(inputs_embeds=x).pooler_output, bert=bert)
    (finding,) = examine(**options, checks=["padding-leak"]).findings
    assert finding.layer.startswith("encoder.bert.encoder.layer.0.attention")
    assert "m.bert(inputs_embeds=x)" in finding.source


def test_an_optimizers_fault_is_located_at_its_factory():
    def far_too_fast(model):
        return torch.optim.Adam(model.parameters(), lr=10)

    (finding,) = examine(**classifier(), optimizer=far_too_fast).findings
    assert (finding.layer, finding.source) == ("optimizer", "def far_too_fast(model):")


def test_a_waiver_for_a_misspelt_layer_says_so():
    (note,) = examine(**classifier(), allow=[Allow("dead-units", "haed", reason="ok")]).notes
    assert "matches no layer" in note.message
