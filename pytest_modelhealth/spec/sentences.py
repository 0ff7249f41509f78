"""Plain English sentences of varied length and form."""

from __future__ import annotations

from itertools import cycle, islice

from numpy.random import Generator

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
