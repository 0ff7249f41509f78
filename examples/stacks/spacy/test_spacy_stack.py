"""Each component of a spaCy config, shrunk, and one with a bug in a layer of our own."""

from pathlib import Path

import pytest

pytest.importorskip("spacy")

import spacy
from thinc.api import Model, Softmax, chain, with_array

from pytest_modelhealth import examine, model_health

CONFIG = Path(__file__).parent / "config.cfg"
SMALL = {"components.tok2vec.model.encode.width": 32, "components.tok2vec.model.encode.depth": 2}


@pytest.mark.parametrize(
    "name",
    [pytest.param(one, marks=model_health(component=one)) for one in ("tagger", "ner", "textcat")],
)
@model_health(model=CONFIG, overrides=SMALL)
def test_the_component_trains_its_tok2vec(name, health):
    # The output layer starts at zero, so the layers before it learn from step 1 on.
    assert health.grad_norm("tok2vec.encode.residual_*", step=-1) > 0


def clip_forward(model, X, is_train):
    inside = abs(X) < 3

    def backprop(dY):
        return dY * (inside & ~inside)  # the bug: this should be dY * inside

    return X.clip(-3, 3), backprop


@spacy.registry.architectures("example.ClippedTagger.v1")
def clipped_tagger(tok2vec):
    softmax = Softmax(nI=tok2vec.get_dim("nO"))
    model = chain(tok2vec, with_array(chain(Model("clip", clip_forward), softmax)))
    model.set_ref("tok2vec", tok2vec)
    return model


def test_a_backprop_that_loses_the_gradient_is_named():
    clipped = {"components.tagger.model.@architectures": "example.ClippedTagger.v1"}
    [finding] = examine(CONFIG, component="tagger", overrides=SMALL | clipped).findings
    assert (finding.kind, finding.layer) == ("no-gradient", "clip")
