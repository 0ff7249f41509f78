"""Hypothesis strategies that vary a config or a batch, and shrink towards the smallest."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase
from hypothesis import strategies as st

from pytest_modelhealth.errors import ArgumentError, did_you_mean
from pytest_modelhealth.spec.config.varied import VariedConfig
from pytest_modelhealth.spec.recipes import EDGES, Recipe, map_recipes, possible_edges, recipes_in

# Each example trains a model, so there are few, none is timed, and CI sees the same ones each time.
settings = hypothesis.settings(
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    print_blob=False,
    report_multiple_bugs=False,
    phases=[Phase.explicit, Phase.generate, Phase.shrink],
    suppress_health_check=[HealthCheck.too_slow],
)

_VARIATIONS = ("batch", "length", *EDGES)
_WITH_LENGTH = ("tokens", "series", "graphs")  # a graph's length is its number of nodes
_MOST_EDGES = 2  # more would hide one another: nothing is large in a batch of zeros


def configs(
    base: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any]
) -> st.SearchStrategy[Mapping[str, Any]]:
    """`base`, a config path or mapping, with dotted keys overridden. Pass each to `examine`.

    A value of `overrides` is a strategy, or a constant that holds in every example.
    """
    if not isinstance(base, str | os.PathLike | Mapping):
        raise ArgumentError(
            f"strategies.configs varies a config path or mapping, not {base!r:.80}. For a class, "
            'write a mapping: {"_target_": Model, "layers": 2}.'
        )
    if not isinstance(overrides, Mapping) or not all(isinstance(key, str) for key in overrides):
        raise ArgumentError(
            "strategies.configs needs a mapping from dotted keys to strategies, such as "
            f'{{"model.layers": st.integers(1, 24)}}, not {overrides!r:.80}.'
        )
    return _configs(base, overrides)


def batches(recipe: Any, *, without: str | Iterable[str] = ()) -> st.SearchStrategy[Any]:
    """The recipe with fewer rows, shorter rows and extreme values. Pass each as `inputs`.

    In a tuple or mapping of recipes, sizes that were equal stay equal. `without` names what must
    not vary: "batch", "length", or an edge such as "large".
    """
    if not recipes_in(recipe):
        raise ArgumentError(
            "strategies.batches varies a recipe such as synthetic.tokens(4, 16, vocab=100), "
            f"or a tuple or mapping of recipes, not {recipe!r:.80}."
        )
    fixed = {without} if isinstance(without, str) else set(without)
    for name in fixed.difference(_VARIATIONS):
        raise ArgumentError(
            f"strategies.batches varies no {name!r}.{did_you_mean(name, _VARIATIONS)} "
            f"It varies: {', '.join(_VARIATIONS)}."
        )
    return _batches(recipe, fixed)


@st.composite
def _configs(draw: st.DrawFn, base: Any, overrides: Mapping[str, Any]) -> VariedConfig:
    drawn = {
        key: draw(value) if isinstance(value, st.SearchStrategy) else value
        for key, value in overrides.items()
    }
    return VariedConfig(base, drawn)


@st.composite
def _batches(draw: st.DrawFn, inputs: Any, fixed: set[str]) -> Any:
    recipes = recipes_in(inputs)
    rows = recipes[0].sizes[:1]
    length = next((one.sizes[1:2] for one in recipes if one.name in _WITH_LENGTH), ())
    # Never above the given sizes, which may be the most that the model takes.
    new_rows, new_length = (
        size if name in fixed or not size else (draw(st.integers(1, size[0])),)
        for name, size in (("batch", rows), ("length", length))
    )
    possible = {edge for one in recipes for edge in possible_edges(one)} - fixed
    edges = [edge for edge in EDGES if edge in possible]
    if edges:
        edges = draw(st.lists(st.sampled_from(edges), max_size=_MOST_EDGES, unique=True))

    def varied(recipe: Recipe, keys: str) -> Recipe:
        first, second, rest = recipe.sizes[:1], recipe.sizes[1:2], recipe.sizes[2:]
        first = new_rows if first == rows else first
        if second == length and recipe.name in (*_WITH_LENGTH, "labels"):
            second = new_length
        resized = replace(recipe, sizes=(*first, *second, *rest))
        return resized.at_edge(*(edge for edge in possible_edges(resized) if edge in edges))

    return map_recipes(varied, inputs)
