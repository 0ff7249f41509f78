"""Hides keys and passwords in text that goes into errors, reports and dumps."""

from __future__ import annotations

import os
import re

HIDDEN = "***"

_CREDENTIAL = (
    r"pass(?:word|wd|phrase)|secret|credentials?|authorization|webhook(?:[_-]?url)?"
    r"|(?:api|access|private|secret)[ _-]?(?:key|token)"
)
# Models have keys and tokens too, so under these names the value must look the part.
_AMBIGUOUS = r"token|key|auth|(?<![a-z])(?:pass|pat|dsn|sig|signature)"
_NAME = rf"(?:(?P<credential>{_CREDENTIAL})|{_AMBIGUOUS})"
_VALUE = r"""(?:(?:bearer|basic)[ ])?(?P<value>"[^"\n]*"|'[^'\n]*'|[^\s"',;&]+)"""
_VARIABLE = re.compile(rf"{_NAME}(?:_|$)", re.IGNORECASE)
_LABELLED = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""{_NAME}["']?\]?(?:[ ]*[=:]|[ ]is)[ ]*{_VALUE}""",
        rf"""(?<![\w-])--?[\w.-]{{0,80}}?{_NAME}(?:["'],)?[ ]+(?!-){_VALUE}""",
        r"""\b(?:bearer|token|key)[ ](?P<value>[\w.~+/=-]{16,})""",
        r"""://[^\s/:@]*:(?P<credential>)(?P<value>[^\s/]+)@""",
    )
]
_ISSUED = re.compile(
    r"(?<![A-Za-z0-9])(?:(?:hf|gh[pousr]|github_pat|wandb_v1|[sr]k_live)_|(?:sk|glpat|xox.|pypi)-)"
    r"(?=[a-z_-]*[A-Z0-9]|[a-z]{20})[\w-]{16,}"
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\bAIza[\w-]{30,}|\beyJ[\w-]{8,}\.[\w.-]{8,}"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]*-----|\Z)"
)
_LONG_WORD = re.compile(r"(?<![\w/+.-])[A-Za-z0-9/+]{40}(?![\w/+.-])|[A-Za-z0-9]{24,}")
_CODE = re.compile(r"[(\[{$]|^[A-Za-z_]\w*\.[a-z_.]+\)*$")


def redact(text: str, context: str = "") -> str:
    """A secret is known by its name or its form. One named in `context` is hidden here too."""
    known = {*_in_environment(), *_labelled(context), *_labelled(text)}
    for secret in sorted(known, key=len, reverse=True):
        pattern = re.escape(secret)
        text = re.sub(pattern if len(secret) >= 8 else rf"(?<!\w){pattern}(?!\w)", HIDDEN, text)
    text = _ISSUED.sub(HIDDEN, text)
    return _LONG_WORD.sub(lambda word: HIDDEN if _is_random(word[0]) else word[0], text)


def _in_environment() -> list[str]:
    return [
        value
        for name, value in os.environ.items()
        if (match := _VARIABLE.search(name))
        and len(value) >= (6 if match["credential"] else 8)
        and not os.path.exists(value)
    ]


def _labelled(text: str) -> list[str]:
    found = []
    for match in (match for pattern in _LABELLED for match in pattern.finditer(text)):
        value = match["value"].strip("\"'")
        if value == match["value"]:
            value = "" if _CODE.search(value) else value.rstrip(".)]}")
        if match.groupdict().get("credential") is not None:
            is_secret = len(value) >= 4 and value.lower() not in ("none", "true", "false", "null")
        else:
            is_secret = _may_be_key(value)
        if is_secret:
            found.append(value)
    return found


def _may_be_key(value: str) -> bool:
    """Not a number, a word, a special token or the path of a layer."""
    if re.fullmatch(r"\d*|[A-Za-z_]{,15}|<.*>|\[.*\]|\w{,24}(\.\w{,24})+", value):
        return False
    return len(value) >= (8 if re.search(r"\d", value) else 16)


def _is_random(word: str) -> bool:
    """Long names, such as Wav2Vec2ForSequenceClassification, are mostly syllables."""
    in_syllables = sum(map(len, re.findall(r"[a-z]{4,}", word)))
    has_both = re.search(r"\d", word) and re.search(r"[A-Za-z]", word)
    return bool(has_both) and in_syllables < 0.4 * len(word)
