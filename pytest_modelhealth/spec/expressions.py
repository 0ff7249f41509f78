"""An option's value written as in the marker, where only text can be given."""

from __future__ import annotations

import ast
from functools import reduce
from importlib import import_module
from typing import Any

from pytest_modelhealth.errors import ArgumentError

EXAMPLES = {
    "inputs": "synthetic.tokens(4, 16, vocab=100)",
    "targets": "synthetic.labels(4, classes=10)",
    "allow": 'Allow("no-gradient", "pooler", reason="unused")',
    "watch": 'TensorOverflowWatchpoint("**:output")',
    "compare": "parity.cached()",
}


def value_of(text: str, option: str, where: str) -> Any:
    try:
        return _evaluated(ast.parse(text.strip(), mode="eval").body)
    except ArgumentError:
        raise
    except (SyntaxError, ValueError, TypeError, AttributeError) as error:
        raise ArgumentError(
            f"{where} {text!r:.80} is not valid ({getattr(error, 'msg', error)}). "
            f"Write it with literals and this plugin's names, as in {EXAMPLES[option]}."
        ) from None


def _evaluated(node: ast.expr) -> Any:
    """Literals, and calls of this package's public names."""
    match node:
        case ast.Call(func, args, keywords):
            path = ast.unparse(func).split(".")
            package = import_module("pytest_modelhealth")
            if path[0] not in package.__all__ or any(part.startswith("_") for part in path):
                raise ValueError(f"{ast.unparse(func)} is not one of the plugin's public names")
            function: Any = reduce(getattr, path, package)
            named = {str(keyword.arg): _evaluated(keyword.value) for keyword in keywords}
            return function(*map(_evaluated, args), **named)
        case ast.Tuple(elements):
            return tuple(map(_evaluated, elements))
        case ast.Dict(keys, values):
            pairs = zip(keys, values, strict=True)
            return {_evaluated(key): _evaluated(value) for key, value in pairs if key}
        case ast.Name(word):
            raise ValueError(f"{word} is neither a call nor a quoted string")
    return ast.literal_eval(node)
