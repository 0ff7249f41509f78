"""The `model_health` mark."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypedDict

import pytest

from pytest_modelhealth.errors import ArgumentError
from pytest_modelhealth.spec.options import NAMES, validated

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from pytest_modelhealth.checks import Allow
    from pytest_modelhealth.spec.comparisons import Comparison

_P = ParamSpec("_P")
_NO_POSITIONS = (
    "model_health takes keyword arguments only. "
    "Write @model_health(model=...), or @model_health() with none."
)


class MarkOptions(TypedDict, total=False):
    model: Any
    overrides: Mapping[str, Any] | Iterable[str] | str
    user_dir: str | os.PathLike[str] | None
    component: str | None
    inputs: Any
    targets: Any
    loss: Callable[..., Any] | Mapping[str, Any] | None
    compute_loss: Callable[..., Any] | None
    output: str | int | None
    optimizer: Callable[..., Any] | Mapping[str, Any] | None
    scheduler: Callable[..., Any] | Mapping[str, Any] | None
    clip_norm: float | None
    accumulate: int
    precision: Literal["fp32", "bf16", "fp16"] | None
    dropout: float | None
    train: Callable[..., Any] | Sequence[str | os.PathLike[str]] | None
    steps: int
    seed: int
    device: Any
    checks: Iterable[str] | None
    allow: Allow | Iterable[Allow]
    watch: Any
    compare: Comparison | Iterable[Comparison]
    causal: bool
    padding_mask: str | int | None
    batch_dim: int | None
    keep: Any
    tolerance: float | Mapping[str, float] | None


def _explaining_positions(
    function: Callable[_P, pytest.MarkDecorator],
) -> Callable[_P, pytest.MarkDecorator]:
    @functools.wraps(function)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> pytest.MarkDecorator:
        if args:
            raise ArgumentError(_NO_POSITIONS)
        return function(*args, **kwargs)

    return checked


@_explaining_positions
def model_health(**options: Unpack[MarkOptions]) -> pytest.MarkDecorator:
    """Train the model for a few steps, and fail the test on any finding.

    It marks a function, a class, a module or a `pytest.param`; the innermost mark wins, key by
    key. The options are those of `examine`.
    """
    # An unknown name is refused here. A bad value fails only its own test, when that runs.
    validated({name: value for name, value in options.items() if name not in NAMES})
    return pytest.mark.model_health(**options)


def marked_options(item: pytest.Item) -> list[Mapping[str, Any]]:
    """The options of each mark, from the module's to the param's."""
    marks = [
        mark
        for node in item.listchain()
        for mark in node.own_markers
        if mark.name == "model_health"
    ]
    if any(mark.args for mark in marks):
        raise ArgumentError(_NO_POSITIONS)
    return [mark.kwargs for mark in marks]
