"""Dotted paths for Thinc's layers, whose own names are long and not unique.

A layer goes by the reference that a model above has to it, such as `tok2vec`, and else
by its kind, numbered where siblings share one. `chain` and the `with_*` adapters only pass data
along, so they add no segment.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from pytest_modelhealth.dump.names import join

_JOINING = {"chain": ">>", "concatenate": "|", "add": "+"}
_ADAPTERS = re.compile(r"(with_\w+|resizable)\(")


def stock_module(model: Any) -> str | None:
    """The last part of the module name of a forward function that is Thinc's or spaCy's."""
    module = str(getattr(model._func, "__module__", ""))
    is_stock = module.partition(".")[0] in ("thinc", "spacy", "spacy_legacy")
    return module.rpartition(".")[2] if is_stock else None


def kind_of(model: Any) -> str:
    """`maxout`, `residual`, `chain`: the name without the children's that Thinc writes into it."""
    stock = stock_module(model)
    if stock in _JOINING:
        first = model.layers[0].name if model.layers else ""
        if _JOINING[stock] in model.name or model.name == first:
            return stock
    return _segment(model.name.partition("(")[0])


def named_layers(model: Any) -> Iterator[tuple[str, Any]]:
    """Each layer that has a path, parents first. A shared one comes once for each of its paths."""
    return _below(model, "", {})


def _below(model: Any, path: str, references: dict[int, str]) -> Iterator[tuple[str, Any]]:
    yield path, model
    children = list(_children(model, references))
    totals = Counter(name for name, *_ in children)
    taken = {name for name, total in totals.items() if total == 1}
    for name, child, known in children:
        if totals[name] > 1:
            name = next(n for i in range(len(children)) if (n := f"{name}_{i}") not in taken)
            taken.add(name)
        yield from _below(child, join(path, name), known)


def _children(model: Any, references: dict[int, str]) -> Iterator[tuple[str, Any, dict[int, str]]]:
    own = {id(model.maybe_get_ref(name)): _segment(name) for name in reversed(model.ref_names)}
    # An outer model's name for a layer is the one that its config uses.
    references = own | references
    for child in model.layers:
        if id(child) not in references and _only_passes_data(child):
            yield from _children(child, references)
        else:
            yield references.get(id(child)) or kind_of(child), child, references


def _only_passes_data(model: Any) -> bool:
    if stock_module(model) is None or model.param_names:
        return False
    return kind_of(model) == "chain" or _ADAPTERS.match(model.name) is not None


def _segment(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_") or "layer"
