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
    values = {
        key: value if isinstance(value, st.SearchStrategy) else st.just(value)
        for key, value in overrides.items()
    }
    return st.tuples(*values.values()).map(
        lambda drawn: VariedConfig(base, dict(zip(values, drawn, strict=True)))
    )


def batches(recipe: Any, *, without: str | Iterable[str] = ()) -> st.SearchStrategy[Any]:
    """The recipe with fewer rows, shorter rows and extreme values. Pass each as `inputs`.

    In a tuple or mapping of recipes, sizes that were equal stay equal. `without` names what must
    not vary: "batch", "length", or an edge such as "large".
    """
    recipes = recipes_in(recipe)
    if not recipes:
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
    rows = recipes[0].sizes[:1]
    length = next((one.sizes[1:2] for one in recipes if one.name in _WITH_LENGTH), ())
    edges = [edge for edge in EDGES if any(edge in possible_edges(one) for one in recipes)]
    edges = [edge for edge in edges if edge not in fixed]

    def vary(drawn: tuple[tuple[int, ...], tuple[int, ...], list[str]]) -> Any:
        new_rows, new_length, chosen = drawn

        def varied(one: Recipe, keys: str) -> Recipe:
            first, second = one.sizes[:1], one.sizes[1:2]
            if second == length and one.name in (*_WITH_LENGTH, "labels"):
                second = new_length
            one = replace(
                one, sizes=(*(new_rows if first == rows else first), *second, *one.sizes[2:])
            )
            return one.at_edge(*(edge for edge in possible_edges(one) if edge in chosen))

        return map_recipes(varied, recipe)

    some_edges = (
        st.lists(st.sampled_from(edges), max_size=_MOST_EDGES, unique=True)
        if edges
        else st.just([])
    )
    return st.tuples(
        _up_to(rows, "batch" in fixed), _up_to(length, "length" in fixed), some_edges
    ).map(vary)


def _up_to(size: tuple[int, ...], is_fixed: bool) -> st.SearchStrategy[tuple[int, ...]]:
    """Never above the given size, which may be the most that the model takes."""
    return st.just(size) if is_fixed or not size else st.tuples(st.integers(1, size[0]))
