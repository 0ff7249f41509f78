import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

from pytest_modelhealth import ModelHealthError, synthetic
from pytest_modelhealth.adapters.torch.trees import tensors_in
from pytest_modelhealth.spec.recipes import draw_all

CALLS = {
    "synthetic.tokens(3, 5, vocab=7)": [(3, 5)],
    "synthetic.tokens(3, 5, vocab=7, padding=True, pad_id=2, labels='same')": [(3, 5)] * 3,
    "synthetic.tokens(3, 5, vocab=7).at_edge('last-id')": [(3, 5)],
    "synthetic.images(2, 1, 6)": [(2, 1, 6, 6)],
    "synthetic.images(2, 3, size=(4, 5))": [(2, 3, 4, 5)],
    "synthetic.series(2, 9, 3)": [(2, 9, 3)],
    "synthetic.series(2, 9, 3, horizon=4)": [(2, 9, 3), (2, 4, 3)],
    "synthetic.graphs(2, 5, 3, edges=6)": [(10, 3), (2, 24), (10,)],
    "synthetic.normal(2, 3, std=2.0)": [(2, 3)],
    "synthetic.uniform(7, low=-1)": [(7,)],
    "synthetic.labels(4, 2, classes=5)": [(4, 2)],
}


def values(drawn):
    return [tensor.tolist() for tensor in tensors_in(drawn)]


@pytest.mark.parametrize(("call", "shapes"), CALLS.items())
def test_each_recipe_prints_as_its_call_and_depends_on_the_seed(call, shapes):
    recipe = eval(call)
    assert repr(recipe) == call
    assert pickle.loads(pickle.dumps(recipe)) == recipe
    assert [tuple(tensor.shape) for tensor in tensors_in(recipe.draw())] == shapes
    assert values(recipe.draw(1)) == values(recipe.draw(1)) != values(recipe.draw(2))


def test_making_recipes_and_strategies_imports_no_framework():
    script = (
        "import sys, pytest_modelhealth.synthetic\n"
        "from pytest_modelhealth import synthetic\n"
        f"print({', '.join(CALLS)}, synthetic.docs(2, 'gpt2'))\n"
        "from pytest_modelhealth import strategies\n"
        "strategies.batches(synthetic.tokens()), strategies.configs('gpt.yaml', {})\n"
        "assert not {'torch', 'numpy', 'transformers'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_recipes_are_drawn_independently():
    recipe = synthetic.normal(4, 4)
    alone = draw_all(recipe, 0, "inputs")
    _, first, second = draw_all((synthetic.normal(3), recipe, recipe), 0, "inputs")
    assert np.array_equal(first, alone)
    assert not np.array_equal(first, second)
    assert not np.array_equal(alone, draw_all(recipe, 0, "targets"))
    before = draw_all({"x": recipe}, 0, "inputs")
    after = draw_all({"new": recipe, "x": recipe}, 0, "inputs")
    assert np.array_equal(before["x"], after["x"])
    assert not np.array_equal(after["new"], after["x"])


def test_values_keep_to_their_ranges():
    assert synthetic.tokens(8, 64, vocab=3).draw().unique().tolist() == [0, 1, 2]
    assert synthetic.labels(6, classes=3).draw().bincount().tolist() == [2, 2, 2]
    spread = synthetic.uniform(shape=[999], low=2, high=3).draw()
    assert 2 <= spread.min() < 2.1 < 2.9 < spread.max() <= 3
    for recipe in (synthetic.normal((99, 99)), synthetic.images(32), synthetic.series(64, 64)):
        assert recipe.draw().dtype == torch.float32
        assert recipe.draw().std().item() == pytest.approx(1, abs=0.1)


def test_padding_matches_the_mask_and_is_never_a_label():
    batch = synthetic.tokens(6, 12, vocab=4, padding=True, pad_id=1, labels="next").draw()
    real = batch["attention_mask"].bool()
    assert torch.equal(batch["input_ids"] != 1, real)
    assert real[0].all() and real[:, 0].all() and not real[1:, -1].any()
    assert torch.equal(batch["labels"], batch["input_ids"].masked_fill(~real, -100))
    assert torch.equal(batch.targets[:, :-1], batch["labels"][:, 1:])


def test_graphs_are_undirected_and_separate():
    graph = synthetic.graphs(3, 6, 2).draw()
    source, target = graph["edge_index"]
    assert torch.equal(graph["batch"][source], graph["batch"][target])
    pairs = set(zip(source.tolist(), target.tolist(), strict=True))
    assert pairs == {(b, a) for a, b in pairs if a != b}
    assert source.unique().numel() == 18
    assert synthetic.graphs(1, 1).draw()["edge_index"].shape == (2, 0)


def test_docs_are_varied_sentences():
    sentences = synthetic.docs(16).draw()
    assert len(set(sentences)) == 16
    assert len({len(sentence.split()) for sentence in sentences}) > 5
    assert all(one[0].isupper() and one[-1] in ".?!" for one in sentences)


def word_lengths(text):
    return [len(word) for word in text.split()]


class Encoder:
    encode = staticmethod(word_lengths)


@pytest.mark.parametrize(
    "tokenizer",
    [
        word_lengths,
        Encoder(),
        lambda texts: [word_lengths(text) for text in list.__iter__(texts)],
        lambda texts: {"input_ids": [torch.tensor(word_lengths(t)) for t in list.__iter__(texts)]},
    ],
)
def test_docs_go_through_any_kind_of_tokenizer(tokenizer):
    batch = synthetic.docs(4, tokenizer, max_length=9).draw()
    pairs = zip(batch["input_ids"], batch["attention_mask"].bool(), strict=True)
    expected = [word_lengths(text)[:9] for text in synthetic.docs(4).draw()]
    assert [ids[mask].tolist() for ids, mask in pairs] == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("synthetic.tokens(0, 4)", "batch must be a whole number, 1 or more, not 0"),
        ("synthetic.tokens(4, 2.5)", "length must be"),
        ("synthetic.tokens(labels='previous')", "'next', 'same' or None"),
        ("synthetic.tokens(vocab=5, pad_id=5)", "below vocab=5"),
        ("synthetic.normal()", "needs one shape"),
        ("synthetic.normal(4, -1)", "each size must be"),
        ("synthetic.uniform(4, low=2)", "at least low=2"),
        ("synthetic.docs(labels='next')", "needs a tokenizer"),
        ("synthetic.docs(2, 5)", "a Hugging Face name"),
        ("synthetic.docs(2, str.split).draw()", "integer ids"),
        ("synthetic.normal(4).at_edge('zero')", "Did you mean 'zeros'"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(ModelHealthError, match=message):
        eval(call)
