"""A dump for other programs: statistics as plain data and CSV, graphs as JSON and Graphviz DOT."""

from __future__ import annotations

import csv
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pytest_modelhealth.dump.records import Header, Node
from pytest_modelhealth.dump.statistics import STATISTICS
from pytest_modelhealth.dump.views import DumpTensor, RankView
from pytest_modelhealth.errors import ArgumentError
from pytest_modelhealth.files import write_atomically

Statistics = dict[int, dict[int, list[dict[str, Any]]]]  # by rank, then by iteration

_TOTALS = ("iterations", "with_nan", "with_inf", "with_overflow", "all_zero")
_Shapes = dict[tuple[str, str], list[list[int]]]  # (owner, role) -> the shape in each slot
_Json = dict[str, Any]


def collect_statistics(tensors: Iterable[DumpTensor]) -> Statistics:
    result: Statistics = {}
    for tensor in tensors:
        entry = {
            "name": tensor.name,
            "slot": tensor.slot,
            "dtype": tensor.dtype,
            "shape": tensor.shape,
            **{name: tensor.stat(name) for name in STATISTICS},
        }
        result.setdefault(tensor.rank, {}).setdefault(tensor.iteration, []).append(entry)
    return result


def write_totals(statistics: Statistics, overflow_value: float, folder: Path) -> Path:
    """One line for each rank and tensor: in how many iterations it showed each sign of trouble."""
    try:
        totals = _total(statistics, overflow_value)
    except (AttributeError, KeyError, TypeError):
        raise ArgumentError(
            "summary_statistics() takes the result of select_tensor_statistics(), "
            "and a number as overflow_value."
        ) from None
    text = io.StringIO()
    table = csv.writer(text, lineterminator="\n")
    table.writerow(["rank", "name", "slot", *_TOTALS])
    table.writerows([*key, *(total[name] for name in _TOTALS)] for key, total in totals.items())
    path = folder / "statistics_summary.csv"
    write_atomically(path, text.getvalue())
    return path


def _total(statistics: Statistics, overflow_value: float) -> dict[tuple[Any, ...], Counter[str]]:
    totals: dict[tuple[Any, ...], Counter[str]] = defaultdict(Counter)
    for rank, iterations in statistics.items():
        for entries in iterations.values():
            for entry in entries:
                totals[rank, entry["name"], entry["slot"]].update(
                    iterations=1,
                    with_nan=int(entry["nan_count"] > 0),
                    with_inf=int(entry["inf_count"] > 0),
                    with_overflow=int(entry["abs_max"] > overflow_value),
                    all_zero=int(entry["zero_fraction"] == 1),
                )
    return totals


def export_graphs(view: RankView, folder: Path) -> None:
    edges, header = view.graph.edges(), view.record.header
    taken: set[str] = set()
    for root, class_name in (header.run.models or {"": "model"}).items():
        graph = _describe(header, edges, root, class_name)
        stem = re.sub(r"[^\w-]+", "_", graph["name"], flags=re.ASCII)[:100]
        while stem.lower() in taken:
            stem += "_"
        taken.add(stem.lower())
        write_atomically(folder / f"{stem}.graph.json", json.dumps(graph, indent=1) + "\n")
        write_atomically(folder / f"{stem}.graph.dot", _dot(graph))


def _describe(header: Header, edges: list[tuple[str, str]], root: str, class_name: str) -> _Json:
    shapes: _Shapes = defaultdict(list)
    for tensor in sorted(header.tensors, key=lambda tensor: tensor.slot):
        shapes[tensor.owner, tensor.role].append(list(tensor.shape))
    nodes = {name: node for name, node in header.nodes.items() if node.model == root}
    return {
        "version": 1,
        "name": root or class_name,
        "class": class_name,
        "nodes": [_describe_node(header, node, shapes) for node in nodes.values()],
        # An edge from another model is kept: it shows where this one's input comes from.
        "edges": [
            {"source": source, "target": target, "shapes": shapes[source, "output"]}
            for source, target in edges
            if target in nodes
        ],
    }


def _describe_node(header: Header, node: Node, shapes: _Shapes) -> _Json:
    parameters = (header.parameters[name] for name in node.parameters if name in header.parameters)
    return {
        "name": node.name,
        "kind": "call" if node.is_call else "module" if node.is_leaf else "container",
        "class": node.class_name,
        "input_shapes": shapes[node.name, "input"],
        "output_shapes": shapes[node.name, "output"],
        "parameters": {parameter.name: parameter.shape for parameter in parameters},
        "location": node.location,
        "source": header.sources.get(node.location or ""),
        "definition": node.definition,
    }


def _dot(graph: _Json) -> str:
    linked = {edge[end] for edge in graph["edges"] for end in ("source", "target")}
    lines = [f"digraph {_quoted(graph['name'])} {{", "  node [shape=box];"]
    for node in graph["nodes"]:
        if node["kind"] == "module" or node["name"] in linked:
            title = f"{node['name'] or '(root)'} ({node['class']})"
            parts = [title, _shapes(node["output_shapes"]), node["location"], node["source"]]
            lines.append(f"  {_quoted(node['name'])} [label={_quoted(*filter(None, parts))}];")
    for edge in graph["edges"]:
        source, target = _quoted(edge["source"]), _quoted(edge["target"])
        lines.append(f"  {source} -> {target} [label={_quoted(_shapes(edge['shapes']))}];")
    return "\n".join([*lines, "}\n"])


def _shapes(shapes: list[list[int]]) -> str:
    return ", ".join(map(str, shapes))


def _quoted(*lines: str) -> str:
    """A DOT string. Graphviz expands backslash escapes and HTML entities, so both are escaped."""
    escaped = (
        re.sub(r"[\x00-\x1f]", " ", line)
        .replace("\\", "\\\\")
        .replace('"', '\\"')
        .replace("&", "&amp;")
        for line in lines
    )
    return '"' + "\\n".join(escaped) + '"'
