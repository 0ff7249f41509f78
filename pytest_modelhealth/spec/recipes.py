"""Recipes: data that is described when tests are collected, and drawn when a run starts."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pytest_modelhealth.errors import ArgumentError, did_you_mean
from pytest_modelhealth.spec.fields import Fields

EDGES = ("padded-row", "zeros", "repeated-rows", "large", "last-id", "no-edges")

Convert = Callable[[Any], Any]  # from a numpy array to a framework's tensor


@dataclass(frozen=True, repr=False)
class Recipe:
    """A description of synthetic data. Its repr is the call that makes it."""

    name: str
    sizes: tuple[int, ...]  # the positional arguments; the first counts the rows
    settings: tuple[tuple[str, Any], ...]
    edges: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        arguments = [*map(str, self.sizes)] + [
            f"{name}={_spelled(value)}"
            for name, value in self.settings
            if name not in self.defaults or self.defaults[name] != value
        ]
        edges = f".at_edge({', '.join(map(repr, self.edges))})" if self.edges else ""
        return f"synthetic.{self.name}({', '.join(arguments)}){edges}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis and IPython would otherwise list the fields."""
        printer.text(repr(self))

    def draw(self, seed: int = 0) -> Any:
        """The batch, as torch tensors, of a run with this seed and this recipe as its `inputs`."""
        import torch

        return draw_all(self, seed, "inputs", torch.from_numpy)

    def at_edge(self, *edges: str) -> Recipe:
        """This recipe with its values pushed to where models break, such as "zeros"."""
        possible = possible_edges(self)
        for edge in edges:
            if edge not in possible:
                raise ArgumentError(
                    f"{self!r} has no edge {edge!r}.{did_you_mean(edge, possible)} "
                    f"Its edges are: {', '.join(possible) or 'none'}."
                )
        return replace(self, edges=tuple(dict.fromkeys((*self.edges, *edges))))


def possible_edges(recipe: Recipe) -> tuple[str, ...]:
    """The edges that make sense for this recipe."""
    settings = dict(recipe.settings)
    if recipe.name == "graphs":
        return ("zeros", "large", "no-edges")
    if recipe.name in ("tokens", "labels"):
        edges = ["zeros", "last-id"]
    else:
        edges = [] if recipe.name == "docs" else ["zeros", "large"]
    if recipe.sizes and recipe.sizes[0] > 1:
        edges.append("repeated-rows")
        # One row stays whole, or no loss could be computed.
        if settings.get("padding") or settings.get("tokenizer") is not None:
            edges.append("padded-row")
    return tuple(edges)


def map_recipes(fn: Callable[[Recipe, str], Any], value: Any, keys: str = "") -> Any:
    """`value` with `fn(recipe, the mapping keys that lead to it)` in place of each recipe."""
    if isinstance(value, Recipe):
        return fn(value, keys)
    if isinstance(value, Mapping):
        items = {key: map_recipes(fn, item, f"{keys}.{key}") for key, item in value.items()}
        return value if all(items[key] is item for key, item in value.items()) else items
    if isinstance(value, tuple | list):
        mapped = [map_recipes(fn, item, keys) for item in value]
        if all(new is old for new, old in zip(mapped, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(mapped)
    return value


def recipes_in(value: Any) -> list[Recipe]:
    found: list[Recipe] = []
    map_recipes(lambda recipe, _: found.append(recipe), value)
    return found


def draw_all(value: Any, seed: int, stream: str, convert: Convert = lambda array: array) -> Any:
    """`value` with each recipe drawn, as numpy arrays unless `convert` makes tensors of them.

    Each recipe has a generator of its own, seeded by what it is and not by its position, so adding
    another leaves it as it was. `stream` keeps equal recipes in inputs and targets apart.
    """
    from pytest_modelhealth.spec.samplers import sample

    seen: Counter[str] = Counter()

    def draw(recipe: Recipe, keys: str) -> Any:
        identity = f"{keys}:{recipe.name}{recipe.sizes}"
        seen[identity] += 1
        entropy = [seed, zlib.crc32(identity.encode()), seen[identity]]
        drawn = sample(recipe.name, recipe.sizes, dict(recipe.settings), recipe.edges, entropy)
        return _converted(drawn, convert)

    return map_recipes(draw, value, stream)


def _converted(value: Any, convert: Convert) -> Any:
    if isinstance(value, Fields):
        result = Fields({key: convert(item) for key, item in value.items()})
        result.targets = _converted(value.targets, convert)
        return result
    return convert(value) if hasattr(value, "__array__") else value


def _spelled(value: Any) -> str:
    if value is None or isinstance(value, str | int | float | tuple):
        return repr(value)
    name = getattr(value, "name_or_path", None)  # a Hugging Face tokenizer
    return repr(name) if name else str(getattr(value, "__name__", "tokenizer"))
