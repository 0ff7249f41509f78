"""A `*.modelhealth.*` file as a test."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pytest

_SUFFIXES = tuple(f".modelhealth.{extension}" for extension in ("toml", "yaml", "yml", "json"))


def is_marked(item: pytest.Item) -> bool:
    return item.get_closest_marker("model_health") is not None


def will_be_marked(collector: pytest.Collector, function: object) -> bool:
    """Whether some test that pytest is about to make of this function carries the mark."""
    own = getattr(getattr(function, "__func__", function), "pytestmark", [])
    return _holds_mark([*collector.iter_markers(), *(own if isinstance(own, list) else [own])])


def _holds_mark(marks: Iterable[Any]) -> bool:
    return any(
        mark.name == "model_health" or (mark.name == "parametrize" and _holds_mark(_of_cases(mark)))
        for mark in marks
    )


def _of_cases(parametrize: pytest.Mark) -> list[Any]:
    cases = (
        parametrize.args[1] if len(parametrize.args) > 1 else parametrize.kwargs.get("argvalues")
    )
    if not isinstance(cases, list | tuple):  # a generator can be read only once
        return []
    param = type(pytest.param())
    return [mark for case in cases if isinstance(case, param) for mark in case.marks]


def is_config_test(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


class ConfigFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        item = ConfigTest.from_parent(self, name="model_health")
        item.add_marker(pytest.mark.model_health(model=self.path))
        yield item


class ConfigTest(pytest.Item):
    def runtest(self) -> None:
        """There is no body: the mark brings the run and the checks."""

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.path.name
