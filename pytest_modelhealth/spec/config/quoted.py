"""Text that spells a number or a boolean, given where nothing says whether text is meant."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from pytest_modelhealth.errors import ArgumentError
from pytest_modelhealth.spec.config.arguments import declared_kinds, parameters_of
from pytest_modelhealth.spec.config.tree import key_path, leaves

_VALUE = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?|true|false", re.IGNORECASE)


@contextmanager
def minding_quotes(
    target: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any], where: str
) -> Iterator[None]:
    """Around the call. Such text stays text, as in Hydra, but the user is told."""
    doubts = " ".join(_doubts(target, args, keywords, where))
    advice = "If text is not meant, remove the quotes. If it is, annotate the parameter as str."
    try:
        yield
    except TypeError as error:
        if doubts:
            raise ArgumentError(f"{doubts} {advice}") from error
        raise
    if doubts:
        warnings.warn(f"{doubts} {advice}", stacklevel=1)


def _doubts(
    target: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any], where: str
) -> Iterator[str]:
    parameters = parameters_of(target)
    by_position = dict(enumerate(parameters.values()))
    given = [(f"_args_.{i}", value, by_position.get(i)) for i, value in enumerate(args)]
    given += [(key, value, parameters.get(key)) for key, value in keywords.items()]
    for key, value, parameter in given:
        texts = [one for one in leaves(value) if isinstance(one, str) and _VALUE.fullmatch(one)]
        if texts and not declared_kinds(parameter) & {"str", "Literal"}:
            yield f"{key_path(where, key)} holds {texts[0]!r}, which is passed as text."
