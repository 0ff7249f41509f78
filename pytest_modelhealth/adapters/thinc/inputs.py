"""A Thinc model's batch: the given one, the first kind that it takes, or annotated documents."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from thinc.api import Ragged

from pytest_modelhealth.adapters.devices import seeded
from pytest_modelhealth.adapters.tensors.unpacking import to_array
from pytest_modelhealth.adapters.thinc.layout import is_initialised, stock_module
from pytest_modelhealth.adapters.thinc.private import forward_of, preserved
from pytest_modelhealth.adapters.thinc.values import copied
from pytest_modelhealth.errors import ModelHealthError
from pytest_modelhealth.spec import synthetic
from pytest_modelhealth.spec.fields import Fields
from pytest_modelhealth.spec.recipes import draw_all

VECTOR_WIDTH = 32
_LABELS = ("A", "B", "C")
_PARTS_OF_SPEECH = ("NOUN", "VERB", "ADJ")
ROWS = 32
LENGTHS = (9, 5, 12, 6)
WIDTH = 8  # of inputs and outputs that the model leaves open
DOCS = 8


def as_docs(nlp: Any, inputs: Any) -> list[Any]:
    from spacy.tokens import Doc

    items = list(inputs) if isinstance(inputs, list | tuple) else []
    if not items or not all(isinstance(item, str | Doc) and len(item) for item in items):
        raise ModelHealthError(
            f"inputs={inputs!r:.80} is not text. A spaCy model takes synthetic.docs(8), or a list "
            "of sentences, Docs or Examples, none of them empty."
        )
    return [nlp.make_doc(item) if isinstance(item, str) else item.copy() for item in items]


def give_vectors(model: Any, docs: list[Any], seed: int, inferred: dict[str, str]) -> None:
    """Random word vectors stand in for a table that the config would download."""
    readers = [layer for layer in model.walk() if stock_module(layer) == "staticvectors"]
    vocab = docs[0].vocab
    if readers and not vocab.vectors.size:
        generator, width = np.random.default_rng(seed), readers[0].maybe_get_dim("nM")
        for word in sorted({token.text for doc in docs for token in doc}):
            vocab.set_vector(word, generator.normal(size=width or VECTOR_WIDTH).astype("f"))
        inferred["vectors"] = "random ones, as the vocabulary has none"


def annotated(docs: list[Any], labels: Sequence[str], spans_key: str) -> list[Any]:
    """Examples in which each label follows from the word, so that there is something to learn.

    `labels` are those that the component already has. It cannot be taught new ones.
    """
    from spacy.training import Example

    return [
        Example.from_dict(doc, _annotations(doc, number, labels, spans_key))
        for number, doc in enumerate(docs)
    ]


def _annotations(doc: Any, number: int, known: Sequence[str], spans_key: str) -> dict[str, Any]:
    labels = [label for label in known if label != "ROOT"] or _LABELS
    keys = [zlib.crc32(token.lower_.encode()) for token in doc]
    chosen = [labels[key % len(labels)] for key in keys]
    spans = [doc[start : start + 1 + start % 2] for start in range(0, len(doc), 3)]
    offsets = [(span.start_char, span.end_char, chosen[span.start]) for span in spans]
    # Two sentences, whose words each hang on their neighbour toward the middle.
    half = (len(doc) + 1) // 2
    roots = [half // 2 if i < half else (half + len(doc)) // 2 for i in range(len(doc))]
    return {
        "tags": chosen,
        "pos": [_PARTS_OF_SPEECH[key % len(_PARTS_OF_SPEECH)] for key in keys],
        "lemmas": [token.text[: max(1, len(token) - keys[token.i] % 2)] for token in doc],
        "heads": [i + (i < root) - (i > root) for i, root in enumerate(roots)],
        "deps": ["ROOT" if i == root else chosen[i] for i, root in enumerate(roots)],
        "entities": offsets,
        "spans": {spans_key: offsets},
        "cats": {label: float(label == labels[number % len(labels)]) for label in labels},
    }


def drawn(value: Any, seed: int, stream: str) -> Any:
    """An `inputs` or `targets` option, in numpy arrays."""
    return _for_thinc(draw_all(value, seed, stream))


def _for_thinc(value: Any) -> Any:
    if isinstance(value, Fields | torch.utils.data.DataLoader):
        raise ModelHealthError(
            "A Thinc model takes one batch: an array, a list of arrays, sentences or Docs. "
            "Padded tokens, graphs and DataLoaders are for torch models."
        )
    if type(value) in (list, tuple):
        return type(value)(map(_for_thinc, value))
    value = to_array(value) if isinstance(value, torch.Tensor) else value
    is_double = isinstance(value, np.ndarray) and value.dtype == np.float64
    return value.astype(np.float32) if is_double else value


def given_inputs(model: Any, option: Any, seed: int, inferred: dict[str, str]) -> Any:
    inputs = drawn(option, seed, "inputs")
    is_text = isinstance(inputs, list) and all(isinstance(item, str) for item in inputs)
    return _docs(model, inputs, seed, inferred) if is_text and _reads_docs(model) else inputs


def guessed_inputs(model: Any, targets: Any, seed: int, inferred: dict[str, str]) -> Any:
    errors = []
    for description, inputs in _candidates(model, seed, inferred):
        try:
            with seeded(seed), preserved(model):
                initialise(model, inputs, targets, {})
                model.predict(copied(inputs))
        except Exception as error:
            errors.append(f"With {description}: {type(error).__name__}: {str(error).strip():.300}")
        else:
            inferred["inputs"] = description
            return inputs
    raise ModelHealthError(
        f"The model runs on none of the usual kinds of batch. Pass inputs=. {errors[0]}"
    )


def initialise(model: Any, inputs: Any, targets: Any, inferred: dict[str, str]) -> None:
    """Weights that are already there stay. An output width that nothing fixes is made up."""
    __tracebackhide__ = True
    if is_initialised(model):
        return
    made_up = [np.zeros((2, WIDTH), np.float32), [np.zeros((2, WIDTH), np.float32)]]
    for example in [None, *made_up] if targets is None else [None, targets, [targets]]:
        try:
            with seeded(0), preserved(model):
                model.initialize(X=copied(inputs), Y=example)
        except Exception:
            continue
        if example is not None and targets is None:
            inferred["output width"] = f"{WIDTH}, as the model leaves nO open"
        model.initialize(X=copied(inputs), Y=example)
        return
    model.initialize(X=copied(inputs), Y=targets)  # for the model's own error


def _reads_docs(model: Any) -> bool:
    return any(str(forward_of(layer).__module__).startswith("spacy") for layer in model.walk())


def _docs(model: Any, texts: list[str], seed: int, inferred: dict[str, str]) -> list[Any]:
    import spacy

    docs = as_docs(spacy.blank("en"), texts)
    give_vectors(model, docs, seed, inferred)
    return docs


def _candidates(model: Any, seed: int, inferred: dict[str, str]) -> Iterator[tuple[str, Any]]:
    text = synthetic.docs(DOCS)
    if _reads_docs(model):
        yield repr(text), given_inputs(model, text, seed, inferred)
    owners = (layer for layer in model.walk(order="dfs_pre") if layer.param_names)
    first = next(owners, model)
    if first.has_dim("nV"):
        column = first.attrs.get("column") or 0
        recipes = [
            synthetic.labels(ROWS, *width, classes=first.get_dim("nV"))
            for width in [(column + 1,), (), (WIDTH,)]
        ]
    else:
        width = model.maybe_get_dim("nI") or first.maybe_get_dim("nI") or WIDTH
        recipes = [
            synthetic.normal(ROWS, width),
            synthetic.normal(ROWS, first.maybe_get_dim("nO") or WIDTH),
        ]
    of_sequences = any(map(_is_for_sequences, model.walk()))
    for recipe in recipes:
        rows = drawn(recipe, seed, "inputs")
        sequences = np.split(rows, np.cumsum(LENGTHS)[:-1])
        forms = [
            (f"{recipe!r} as a list of {len(LENGTHS)} sequences", sequences),
            (f"{recipe!r} as a Ragged", Ragged(rows, np.array(LENGTHS, np.int32))),
        ]
        forms.insert(len(forms) if of_sequences else 0, (repr(recipe), rows))
        yield from forms
    sentences = drawn(text, seed, "inputs")
    yield f"{text!r} as lists of words", [sentence.split() for sentence in sentences]
    yield f"{text!r} as strings", sentences
    if find_spec("spacy"):  # a layer of the user's may read Docs too
        yield repr(text), _docs(model, sentences, seed, inferred)


def _is_for_sequences(layer: Any) -> bool:
    return (stock_module(layer) or "").startswith(("with_array", "with_padded", "list2", "reduce"))
