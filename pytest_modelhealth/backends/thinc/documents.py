"""spaCy documents with made-up annotations of every kind that a stock component learns."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from pytest_modelhealth.backends.thinc.paths import stock_module
from pytest_modelhealth.errors import ModelHealthError

VECTOR_WIDTH = 32
_LABELS = ("A", "B", "C")
_PARTS_OF_SPEECH = ("NOUN", "VERB", "ADJ")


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
