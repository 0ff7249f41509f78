import shutil

import pytest
import torch
from hypothesis import find, given
from hypothesis import strategies as st
from torch import nn

from pytest_modelhealth import ModelHealthError, examine, strategies, synthetic
from pytest_modelhealth.adapters.torch.trees import tensors_in
from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples" / "search"
LINEAR = {"model": {"_target_": "torch.nn.Linear", "in_features": 3, "out_features": 2}}
PADDED = synthetic.tokens(4, 9, vocab=50, padding=True, labels="next")


@pytest.mark.parametrize(
    ("recipe", "is_wanted"),
    [
        (PADDED, lambda batch: batch["input_ids"].shape == (1, 1)),
        (PADDED, lambda batch: batch["input_ids"].shape[1] == 7),
        (PADDED, lambda batch: not batch["attention_mask"].any(1).all()),
        (synthetic.tokens(4, 9, vocab=10**6), lambda ids: ids.max() == 10**6 - 1),
        (synthetic.images(4, 1, 4), lambda x: not x.any()),
        (synthetic.series(4, 9), lambda x: x.abs().max() > 50),
        (synthetic.normal(4, 3), lambda x: len(x) > 1 and x.any() and torch.equal(x[0], x[1])),
        (synthetic.graphs(), lambda g: len(g["x"]) > 4 and not g["edge_index"].numel()),
    ],
)
def test_batches_reach_each_edge(recipe, is_wanted):
    found = find(strategies.batches(recipe), lambda varied: is_wanted(varied.draw()))
    assert is_wanted(eval(repr(found)).draw())


@given(strategies.batches(PADDED))
def test_every_varied_batch_is_valid_and_has_something_to_learn(recipe):
    batch = recipe.draw()
    assert all(one.shape == recipe.sizes for one in tensors_in(batch))
    assert 0 <= batch["input_ids"].min() <= batch["input_ids"].max() < 50
    assert (batch.targets != -100).any()


@given(
    strategies.batches(
        (synthetic.series(4, 9, 3), synthetic.labels(4, 9), synthetic.normal(5, 9)), without="zeros"
    )
)
def test_equal_sizes_vary_together(varied):
    series, labels, other = varied
    assert series.sizes == (*labels.sizes, 3) and other.sizes == (5, 9)
    assert "zeros" not in series.edges


@pytest.mark.parametrize("from_file", [False, True])
def test_a_drawn_config_builds_the_varied_model(from_file, tmp_path):
    path = tmp_path / "linear.yaml"
    path.write_text(str(LINEAR))
    varied = strategies.configs(path if from_file else LINEAR, {"model.out_features": st.just(5)})
    config = find(varied, lambda _: True)
    assert examine(config, checks=()).prediction.shape == (8, 5)
    assert LINEAR["model"]["out_features"] == 2


def test_an_unknown_key_is_an_error():
    config = find(strategies.configs(LINEAR, {"model.out_feature": 5}), lambda _: True)
    with pytest.raises(ModelHealthError, match=r"Did you mean 'model\.out_features'"):
        examine(config)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: strategies.configs(nn.Linear, {}), "config path or mapping"),
        (lambda: strategies.configs(LINEAR, st.integers()), "dotted keys to strategies"),
        (lambda: strategies.batches(torch.ones(2)), "varies a recipe"),
        (lambda: strategies.batches(PADDED, without="lenght"), "Did you mean 'length'"),
    ],
)
def test_bad_arguments_are_explained(make, message):
    with pytest.raises(ModelHealthError, match=message):
        make()


def test_the_marker_spells_the_options_of_the_smallest_failure():
    @strategies.settings
    @given(strategies.batches(synthetic.normal(6, 3)), st.integers(2, 9))
    def search(batch, steps):
        examine(lambda: nn.Linear(3, 2), inputs=batch, steps=steps, checks=())
        assert batch.sizes[0] < 3

    with pytest.raises(AssertionError) as failure:
        search()
    assert (
        "@model_health(model=lambda: nn.Linear(3, 2), inputs=synthetic.normal(3, 3), steps=2, "
        "checks=())"
    ) in failure.value.__notes__


def test_the_examples_find_their_bugs_and_each_marker_reproduces_one(pytester):
    shutil.copytree(EXAMPLES, pytester.path, dirs_exist_ok=True)
    searched = pytester.runpytest("--runxfail", "--tb=short")
    searched.assert_outcomes(passed=2, failed=2)
    lines = (line.removeprefix("E").strip() for line in searched.outlines)
    depth, padding = dict.fromkeys(line for line in lines if line.startswith("@model_health("))
    assert depth.startswith("@model_health(model='deep_mlp.toml', overrides={'model.layers': ")
    assert padding == (
        "@model_health(model=MeanPooler, "
        "inputs=synthetic.tokens(2, 1, vocab=50, padding=True).at_edge('padded-row'))"
    )
    pasted = pytester.makepyfile(
        test_pasted="from searched_models import MeanPooler\n"
        "from pytest_modelhealth import model_health, synthetic\n"
        f"{depth}\ndef test_depth(): ...\n{padding}\ndef test_padding(): ..."
    )
    reproduced = pytester.runpytest(pasted)
    reproduced.assert_outcomes(failed=2)
    reproduced.stdout.fnmatch_lines(["E *exploding*", "E *nonfinite*"])
