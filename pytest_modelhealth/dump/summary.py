"""The statistics of all tensors as plain data, and their totals as CSV."""

from __future__ import annotations

import csv
import io
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pytest_modelhealth.dump.statistics import STATISTICS
from pytest_modelhealth.dump.views import DumpTensor
from pytest_modelhealth.errors import ArgumentError
from pytest_modelhealth.files import write_atomically

Statistics = dict[int, dict[int, list[dict[str, Any]]]]  # by rank, then by iteration

_TOTALS = ("iterations", "with_nan", "with_inf", "with_overflow", "all_zero")


def collect(tensors: Iterable[DumpTensor]) -> Statistics:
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
