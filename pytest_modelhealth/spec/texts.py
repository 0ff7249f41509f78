"""Plain English sentences, and their ids by the user's tokenizer, which is never changed."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from itertools import cycle, islice
from typing import Any

import numpy as np
from numpy.random import Generator

from pytest_modelhealth.errors import ModelHealthError, first_line, import_extra
from pytest_modelhealth.spec.fields import Fields

_MOST_DISTINCT = 10_000

_PHRASES = {
    "who": (
        "the baker",
        "my neighbour",
        "a tired nurse",
        "Amara",
        "the ferry captain",
        "our youngest cousin",
        "Mr Okafor",
        "a student from Lisbon",
        "the old gardener",
        "her brother",
        "the museum guard",
        "Ingrid",
    ),
    "did": (
        "found",
        "repaired",
        "borrowed",
        "painted",
        "sold",
        "carried",
        "photographed",
        "forgot",
        "ordered",
        "hid",
    ),
    "what": (
        "a wooden ladder",
        "two blue bicycles",
        "the spare key",
        "an antique clock",
        "14 boxes of apples",
        "the wrong suitcase",
        "a map of Peru",
        "three chairs",
        "the broken radio",
        "a small violin",
    ),
    "where": (
        "behind the station",
        "at the market",
        "near the river",
        "in Nairobi",
        "on the second floor",
        "outside the library",
        "across the square",
    ),
    "when": (
        "on Tuesday",
        "last winter",
        "before breakfast",
        "in 1998",
        "after the storm",
        "at half past six",
    ),
    "why": (
        "nobody else had the time",
        "the shop was about to close",
        "it had rained all week",
        "the guests were arriving early",
        "the price had fallen again",
    ),
}

_FORMS = (
    "{who} {did} {what}.",
    "{who} {did} {what} {where} {when}.",
    "{when}, {who} {did} {what}, because {why}.",
    "who {did} {what} {where}?",
    "although {why}, {who} never {did} {what} {where}.",
    "is it true that {who} {did} {what} {when}?",
    "{why}, so {who} {did} {what} and waited {where} until dark.",
    "look, {who} finally {did} {what}!",
)


def sentences(rng: Generator, count: int) -> list[str]:
    """Distinct sentences. The forms take turns, so even a small batch has unequal lengths."""
    forms = cycle(rng.permutation(len(_FORMS)))
    found: dict[str, None] = {}
    while len(found) < min(count, _MOST_DISTINCT):
        found[_sentence(rng, _FORMS[next(forms)])] = None
    return list(islice(cycle(found), count))


def _sentence(rng: Generator, form: str) -> str:
    chosen = {slot: phrases[rng.integers(len(phrases))] for slot, phrases in _PHRASES.items()}
    text = form.format(**chosen)
    return text[0].upper() + text[1:]


def tokenized(texts: list[str], tokenizer: Any, max_length: int | None) -> tuple[Fields, int]:
    """The padded batch, and the id that pads it."""
    if isinstance(tokenizer, str):
        tokenizer = _pretrained(tokenizer)
    encoded = _encode(texts, tokenizer)
    try:
        columns = {
            key: [np.asarray(row).astype(np.int64, casting="safe")[:max_length] for row in rows]
            for key, rows in encoded.items()
        }
        columns.setdefault("attention_mask", [np.ones_like(row) for row in columns["input_ids"]])
    except (TypeError, ValueError, IndexError, KeyError):
        raise ModelHealthError(
            "synthetic.docs: the tokenizer must give a row of integer ids for each sentence, or a "
            f"mapping with such rows under 'input_ids'. It gave {encoded!r:.120}."
        ) from None
    pad_id = _pad_id(tokenizer)
    left = getattr(tokenizer, "padding_side", "right") == "left"
    fields = Fields(input_ids=_stack(columns.pop("input_ids"), pad_id, left))
    fields["attention_mask"] = _stack(columns.pop("attention_mask"), 0, left)
    fields.update({key: _stack(rows, 0, left) for key, rows in columns.items()})
    return fields, pad_id


@lru_cache(maxsize=4)
def _pretrained(name: str) -> Any:
    transformers = import_extra("transformers", "transformers")
    try:
        return transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ModelHealthError(
            f"synthetic.docs: the tokenizer {name!r} does not load: {first_line(error)} "
            "Check the name, or pass a tokenizer object or a local folder."
        ) from None


def _encode(texts: list[str], tokenizer: Any) -> dict[str, Any]:
    if not callable(tokenizer):
        return _one_by_one(texts, tokenizer.encode)
    try:
        encoded = tokenizer(texts)
    except (TypeError, AttributeError):  # it takes one sentence at a time
        return _one_by_one(texts, tokenizer)
    return dict(encoded) if isinstance(encoded, Mapping) else {"input_ids": encoded}


def _one_by_one(texts: list[str], encode: Any) -> dict[str, Any]:
    rows = [encode(text) for text in texts]
    if isinstance(rows[0], Mapping):
        return {key: [row[key] for row in rows] for key in rows[0]}
    return {"input_ids": [getattr(row, "ids", row) for row in rows]}


def _pad_id(tokenizer: Any) -> int:
    """The mask hides padding, so any valid id will do where there is no pad token."""
    ids = (getattr(tokenizer, name, None) for name in ("pad_token_id", "eos_token_id"))
    return next((one for one in ids if isinstance(one, int)), 0)


def _stack(rows: list[Any], fill: int, left: bool) -> Any:
    width = max(map(len, rows))
    gaps = [(width - len(row), 0) if left else (0, width - len(row)) for row in rows]
    return np.stack(
        [np.pad(row, gap, constant_values=fill) for row, gap in zip(rows, gaps, strict=True)]
    )
