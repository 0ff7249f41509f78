import shutil
from functools import cache

import pytest
import spacy
from spacy.cli.init_config import init_config

from pytest_modelhealth import ModelHealthError, examine
from tests.support.paths import ROOT

EXAMPLE = ROOT / "examples" / "stacks" / "spacy"
ENCODE = "components.tok2vec.model.encode"
SMALL = {f"{ENCODE}.width": 16, f"{ENCODE}.depth": 2}
COMPONENTS = [
    "tagger",
    "ner",
    "textcat",
    "parser",
    "morphologizer",
    "textcat_multilabel",
    "spancat",
]
BARE = """
[sizes]
width = 32

[model]
@layers = "chain.v1"

[model.*.hidden]
@layers = "Relu.v1"
nO = ${sizes.width}
nI = 8

[model.*.output]
@layers = "Softmax.v1"
nO = 3
"""


@cache
def stock(optimize):
    return init_config(lang="en", pipeline=COMPONENTS, optimize=optimize).to_str()


@pytest.fixture
def write(tmp_path):
    def written(text, encoding="utf-8"):
        (tmp_path / "config.cfg").write_bytes(text.encode(encoding))
        return tmp_path / "config.cfg"

    return written


@pytest.mark.parametrize(
    ("optimize", "component"),
    [*(("efficiency", name) for name in [*COMPONENTS, "tok2vec"]), ("accuracy", "textcat")],
)
def test_stock_configs_raise_no_alarm(write, optimize, component):
    health = examine(write(stock(optimize)), component=component, overrides=SMALL)
    assert health.findings == ()
    assert set(health.skipped) <= {"initial-loss", "causal-leak", "padding-leak"}
    assert health.loss.spread() > 1


def test_the_prediction_is_the_annotated_sentences():
    health = examine(EXAMPLE / "config.cfg", component="tagger", inputs=["A cat sat.", "Go home"])
    assert [doc.text for doc in health.prediction] == ["A cat sat.", "Go home"]
    assert all(token.tag_ for token in health.prediction[0])


def test_the_configs_optimizer_and_frozen_components_count(write):
    path = write(stock("efficiency"))
    still = examine(
        path, component="tagger", overrides=SMALL | {"training.optimizer.learn_rate": 0}
    )
    assert [one.kind for one in still.findings] == ["not-updated"]
    overrides = SMALL | {"training.frozen_components": ["tok2vec"]}
    frozen = examine(path, component="tagger", overrides=overrides)
    assert frozen.findings == ()
    assert frozen.grad_norm("tok2vec") == 0


def test_a_pipeline_instance_is_left_as_it_was_found():
    nlp = spacy.blank("en")
    nlp.add_pipe("tagger").add_label("VERB")
    nlp.get_pipe("tagger").add_label("NOUN")
    nlp.initialize()
    before = nlp.to_bytes()
    health = examine(nlp)
    assert health.findings == ()
    assert {token.tag_ for token in health.prediction[0]} <= {"VERB", "NOUN"}
    assert nlp.to_bytes() == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_bare_model_takes_overrides_before_interpolation(write, encoding):
    health = examine(write(BARE.replace("\n", "\r\n"), encoding), overrides=["sizes.width=24"])
    assert health.findings == ()
    assert health.stat("count", of="weight", layers="relu.W") == 24 * 8


def test_a_bare_spacy_architecture_gets_documents(write):
    text = """
[model]
@architectures = "spacy.Tagger.v2"
[model.tok2vec]
@architectures = "spacy.HashEmbedCNN.v2"
width = 16
depth = 1
embed_size = 200
window_size = 1
maxout_pieces = 2
subword_features = true
pretrained_vectors = null
"""
    health = examine(write(text))
    assert health.findings == ()
    assert health.grad_norm("tok2vec", step=2) > 0


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "is empty"),
        ("width = 3", {}, r"line 1: a \[section\] must come first"),
        ("[model]\nnonsense\n", {}, "line 2: expected key = value"),
        (BARE + "nO = 4\n", {}, "line 16: duplicate key 'nO'"),
        (BARE + "[sizes]\n", {}, r"duplicate \[sizes\]"),
        (BARE.replace("32", "3,2"), {}, "line 3.*decimal point"),
        (BARE.replace("sizes.width", "sizes.wide"), {}, "wide"),
        (BARE.replace("Relu.v1", "Rellu.v1"), {}, "Did you mean 'Relu.v1'"),
        (BARE.replace("nI", "nX"), {}, "nX"),
        ("[a.b]\nc = 1", {}, "'a' is not defined"),
        ("[sizes]\nwidth = 1", {}, r"no \[model\]"),
        (BARE, {"overrides": {"sizes.widht": 1}}, "Did you mean 'sizes.width'"),
    ],
)
def test_a_broken_file_gets_one_clear_error(write, text, options, message):
    with pytest.raises(ModelHealthError, match=f"(?s)config.cfg.*{message}"):
        examine(write(text), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "3 trainable components.*tagger, ner, textcat"),
        ({"component": "taggr"}, "Did you mean 'tagger'"),
        ({"component": "tagger", "inputs": [1, 2]}, "is not text"),
        ({"component": "tagger", "targets": [1]}, "its own loss"),
        ({"component": "ner", "overrides": ["components.ner.factory=nerr"]}, "nerr"),
        ({"component": "ner", "overrides": ["components.ner.model.tok2vec.width=5"]}, "width 5"),
        ({"component": "ner", "overrides": ["nlp.pipeline=[ner]"]}, "no such tok2vec"),
    ],
)
def test_a_wrong_component_gets_one_clear_error(options, message):
    with pytest.raises(ModelHealthError, match=message):
        examine(EXAMPLE / "config.cfg", **options)


def test_the_example_passes_and_its_planted_bug_is_named(pytester):
    result = pytester.runpytest(EXAMPLE, "--modelhealth", "-p", "no:cacheprovider")
    result.assert_outcomes(passed=4)


def test_a_baseline_holds_for_another_seed_and_catches_a_change(pytester):
    shutil.copy(EXAMPLE / "config.cfg", pytester.path)
    test = """
        from pytest_modelhealth import model_health

        @model_health(model="config.cfg", component="tagger", overrides={!r})
        def test_tagger(): ...
    """
    pytester.makepyfile(test_it=test.format(SMALL))
    pytester.runpytest("--modelhealth-update").assert_outcomes(passed=1)
    pytester.runpytest("--modelhealth", "--modelhealth-seed=77").assert_outcomes(passed=1)
    pytester.makepyfile(test_it=test.format(SMALL | {f"{ENCODE}.depth": 3}) + "\n")
    result = pytester.runpytest("--modelhealth")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*structure*residual_2*"])
